"""Writes small logs for the tests of reading."""

import csv
import io
import json

from fleetfit.scenario.settings import TraceReading
from fleetfit.workload import read_trace

HEADER = "arrival_s,prompt_tokens,output_tokens"
S = 1_000_000_000


def reader_in(folder):
    def read(content, name="log", **settings):
        path = folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, TraceReading(**settings))

    return read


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
