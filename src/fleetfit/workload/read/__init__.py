"""From people's logs to a trace. Most modules here import Polars, so others import them late.

files -> bytes (`inputs`) -> batches of rows (`containers`) -> fields (`layouts`, `mapping`)
      -> checked values (`rows`) -> one trace (`gathering`, `shaping`)
"""
