"""From people's logs to a trace. The modules here import Polars, so the rest of fleetfit imports them late.

formats, csv_table, json_table    each format as a `table.Table`, which gives batches of rows
layouts, columns                  which columns give which field of a request
rows                              a batch as checked values, by `cells` and `times`; `refusals` stops misleading logs
links                             the prefixes that rows share, and the calls that they wait for
assemble                          the rows of all files as one trace
"""
