"""From people's logs to a trace. Most modules here import Polars, so the rest of fleetfit imports them late.

inputs                            files, folders and pipes as bytes and text
formats, csv_table, json_table    each format as a `table.Table`, which gives batches of rows
layouts, columns                  which columns give which field of a request, found by `names`
rows                              a batch as checked values, by `cells` and `times`; `refusals` stops misleading logs
logs                              one trace in order of arrival, with its `links` and what the user is told
"""
