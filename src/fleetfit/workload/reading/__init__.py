"""From people's logs to a trace. Importing any module here may load Polars.

files -> bytes (`inputs`) -> batches of rows (`containers`) -> fields (`layouts`, `mapping`)
      -> checked values (`rows`) -> one trace (`gathering`, `shaping`)
"""
