"""Writes small logs for the tests of reading."""

import csv
import io
import json

import polars as pl
import xlsxwriter

HEADER = "arrival_s,prompt_tokens,output_tokens"
S = 1_000_000_000


def rows(trace):
    columns = (trace.arrival_ns, trace.prompt_tokens, trace.output_tokens)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def texts(trace, name):
    return [trace.labels[name].names[code] for code in trace.labels[name].codes]


def lists(ragged):
    return [ragged.values[start:end].tolist() for start, end in zip(ragged.offsets, ragged.offsets[1:], strict=False)]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records, **dialect):
    """Objects go into their cells as JSON, as a database exports them."""
    out = io.StringIO()
    writer = csv.DictWriter(out, list({key: None for record in records for key in record}), **dialect)
    writer.writeheader()
    for record in records:
        writer.writerow(
            {key: json.dumps(cell) if isinstance(cell, dict | list) else cell for key, cell in record.items()}
        )
    return out.getvalue()


def workbook(records, *, sheets=("log",)):
    out = io.BytesIO()
    with xlsxwriter.Workbook(out, {"default_date_format": "yyyy-mm-dd hh:mm:ss", "remove_timezone": True}) as book:
        book.add_worksheet("about").write(0, 0, "Exported for planning")
        for sheet in map(book.add_worksheet, sheets):
            sheet.write(1, 1, "Requests")
            for row, cells in enumerate([list(records[0]), *(record.values() for record in records)]):
                sheet.write_row(3 + row, 1, cells)
    return out.getvalue()


def parquet(records):
    out = io.BytesIO()
    pl.DataFrame(records).write_parquet(out)
    return out.getvalue()
