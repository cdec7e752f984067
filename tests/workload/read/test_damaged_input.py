"""Damaged and oversized input gets one line of error, and nothing is changed in silence.

FUZZ_ROUNDS=100 makes the runs a hundred times as long.
"""

import gzip
import io
import json
import os
import random
import re
import zipfile
from fractions import Fraction

import pytest
import zstandard

from fleetfit.analysis.traffic import describe
from fleetfit.calibration.formats import read_measurements
from fleetfit.errors import InputError
from fleetfit.scenario.loading import example_path, load_scenario
from fleetfit.scenario.parsing import parse_lengths, parse_limit
from fleetfit.scenario.variations import read_variation
from fleetfit.units import parse_duration_ns
from workload.read.log_files import HEADER, S, json_lines, parquet, rows, table, workbook
from workload.read.samples import CALLS, SPEND_LOGS, hashed, span, weka_session

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
PIECES = [
    *b',;\t"\n\r{}[]:-+.e 019'.decode(),
    *(
        "\0",
        "\ufeff",
        "é",
        "\\",
        "null",
        "true",
        "NaN",
        "1e999",
        "9" * 30,
        "\\ud800",
        "2024-02-30",
        "٣",
        "{}",
        "[]",
        '""',
    ),
]
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    1e308,
    10**30,
    float("nan"),
    "",
    "x",
    "1,234",
    "2024-05-10",
    [],
    [1],
    [{}],
    {},
    {"a": 1},
]
RECORDS = [
    {"timestamp": f"1{row}/05/2024 10:0{row}", "isl": 1_000 * row + 1, "osl": 2, "class": "a"} for row in range(5)
]
USAGE = {"usage.input_tokens": 100, "usage.output_tokens": 10}
EVENTS = [{"event_type": kind, "timestamp": "2026-06-01T05:40:20Z"} for kind in ("user_message", "text")]
DOCUMENTS = {
    "litellm": SPEND_LOGS,
    "weka": [weka_session("a")],
    "otlp": [{"resourceSpans": [{"scopeSpans": [{"spans": [span(1, USAGE), span(2, USAGE)]}]}]}],
    "tracelab": [{"session_id": "s", "input_tokens_total": 9, "output_tokens": 3, "timing_events": EVENTS}] * 2,
    "langfuse": [{"startTime": 1.7e9, "usageDetails": {"input": 5, "output": 2}, "type": "GENERATION"}] * 2,
    "page": [{"data": RECORDS}],
}
LOGS = {
    "native": f"{CALLS[:-1]},prefix,priority\n0.5,9,1,a,0,,0,1:4,1\n1.5,9,1,a,1,0,2,1:4 2:8,\n".encode(),
    "azure": b"TIMESTAMP,ContextTokens,GeneratedTokens\n" + b"2024-05-10 00:00:00.009930+00:00,2162,5\n" * 3,
    "local": table(RECORDS, delimiter=";").encode("utf-16"),
    "litellm": table(SPEND_LOGS).encode(),
    "mooncake": hashed([(600, [1, 2]), (1_100, [1, 3, 4])]).encode(),
    "array": json.dumps(RECORDS, indent=1).encode(),
    "gzip": gzip.compress(json_lines(RECORDS).encode(), mtime=0),
    "zstd": zstandard.compress(table(RECORDS).encode()),
    "parquet": parquet(RECORDS),
    "xlsx": workbook(RECORDS),
}


def damaged(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end = rng.choices([start, start + 1, start + rng.randrange(20), len(content)], [4, 4, 2, 1])[0]
        piece = rng.choice(
            [b"", rng.randbytes(1), rng.choice(PIECES).encode(), content[rng.randrange(start + 1) : start][:40]]
        )
        content = content[:start] + piece + content[end:]
    return content


def with_one_value_changed(value, rng):
    if not value or not isinstance(value, list | tuple | dict) or rng.random() < 0.1:
        return rng.choice(VALUES)
    changed = dict(value) if isinstance(value, dict) else list(value)
    key = rng.choice(list(changed) if isinstance(changed, dict) else range(len(changed)))
    changed[key] = with_one_value_changed(changed[key], rng)
    return changed


def or_refused(action, *arguments, **keywords):
    try:
        return action(*arguments, **keywords)
    except InputError as error:
        assert "\n" not in str(error) and len(str(error)) < 2_000
        return None


def assert_sound_or_refused(read, content, rng):
    trace = or_refused(read, content, all_models=True, skip_bad_rows=rng.random() < 0.5)
    if trace is not None:
        assert len(trace) == trace.reading.requests > 0
        assert trace.arrival_ns.tolist() == sorted(trace.arrival_ns) and trace.arrival_ns[0] >= 0
        assert min(trace.prompt_tokens.min(), trace.output_tokens.min()) >= 1
        assert trace.calls is None or (trace.calls.think_ns.min() >= 0 and "" not in trace.labels["session"].names)
        assert describe(trace).requests == len(trace)


@pytest.mark.parametrize("name", LOGS)
def test_damaged_bytes(read, name):
    rng = random.Random(name)
    for _ in range(15 * ROUNDS):
        assert_sound_or_refused(read, damaged(LOGS[name], rng), rng)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_values_of_the_wrong_kind(read, name):
    rng = random.Random(name)
    for _ in range(15 * ROUNDS):
        records = [with_one_value_changed(record, rng) for record in DOCUMENTS[name]]
        assert_sound_or_refused(read, rng.choice([json_lines, json.dumps])(records), rng)


def test_a_damaged_row_changes_no_other_and_is_not_lost(read):
    rng = random.Random(0)
    for _ in range(60 * ROUNDS):
        good = [(second * S, 100 + second, 7) for second in range(8)]
        lines = [f"{time_ns // S}.0,{prompt},{output}" for time_ns, prompt, output in good]
        row = rng.randrange(8)
        lines[row] = damaged(lines[row].encode(), rng).decode("cp1252", "ignore").replace("\n", "").replace("\r", "")
        trace = read("\n".join([HEADER, *lines]), skip_bad_rows=True)
        # A negative time shifts them all.
        shifts_ns = {time_ns - good[prompt - 100][0] for time_ns, prompt, _ in rows(trace) if 100 <= prompt < 108}
        others = set(good) - {good[row]}
        assert any(others <= {(time_ns - shift, *rest) for time_ns, *rest in rows(trace)} for shift in shifts_ns)
        assert trace.reading.rows == 8 or not lines[row].strip(' ,"\t')
        if (
            match := re.fullmatch(r"(\d{1,7}\.\d{1,9}),([1-9]\d{0,5}),([1-9]\d{0,5})", lines[row], re.ASCII)
        ) is not None:
            assert (Fraction(match[1]) * S, int(match[2]), int(match[3])) in rows(trace)


def test_damaged_scenarios_and_measurements(tmp_path):
    rng, path = random.Random(0), tmp_path / "file"
    scenario = example_path("split-sizing").read_bytes()
    loads = b"concurrency;prompt_tokens;ttft_mean_ms\n4;1.024;9,5\n8;512;1.250,5\n"
    requests = f"{HEADER},ttft_ms,e2e_ms\n0,5,2,1.5,3\n1,5,2,1.5,3\n".encode()
    for _ in range(40 * ROUNDS):
        path.write_bytes(damaged(scenario, rng))
        or_refused(load_scenario, config=path)
        path.write_bytes(damaged(rng.choice([loads, requests]), rng))
        assert or_refused(read_measurements, path) != []


def test_parsers_give_the_exact_value_or_refuse():
    rng = random.Random(0)
    units_ns = {"ns": 1, "us": 10**3, "ms": 10**6, "s": S, "m": 60 * S, "h": 3_600 * S}
    for _ in range(500 * ROUNDS):
        number, unit = f"{rng.randrange(1, 10**4)}.{rng.randrange(1_000):03}", rng.choice(list(units_ns))
        low, high = sorted(rng.sample(range(1, 10**6), 2))
        exact_ns = int(Fraction(number) * units_ns[unit])
        assert parse_duration_ns(number + unit) == parse_limit(f"a:ttft.p99.9 <= {number} {unit}").limit_ns == exact_ns
        assert parse_lengths(f"{low}..{high}:3,{high + 1}:1") == ((low, high, 0.75), (high + 1, high + 1, 0.25))

        duration, limit, mix, values = (
            damaged(text.encode(), rng).decode(errors="replace")
            for text in (number + unit, f"a:ttft.p99<={number}{unit}", f"{low}..{high}:0.9,2048:0.1", "20:120:10,5")
        )
        assert 0 <= (or_refused(parse_duration_ns, duration) or 0) <= 10 * 365 * 86_400 * S
        if read_limit := or_refused(parse_limit, limit):
            assert read_limit.limit_ns > 0 and 0 < (read_limit.percentile or 50) <= 100
        if ranges := or_refused(parse_lengths, mix):
            assert sum(part.share for part in ranges) == pytest.approx(1) and all(1 <= a <= b for a, b, _ in ranges)
        if variation := or_refused(read_variation, "rate", values):
            assert min(variation.values) > 0


def sparse_workbook():
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook(RECORDS))) as source, zipfile.ZipFile(out, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b'r="E9"', b'r="XFD1048576"'))
    return out.getvalue()


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("read.assemble.MAX_ROWS", HEADER + "\n0, 1, 1" * 1_001, "over 1,000 rows"),
        ("inputs.MAX_LINES", HEADER + "\n" * 1_001, "lines, the limit"),
        ("inputs.MAX_LINE_BYTES", f"{HEADER}\n0,1,1\n0,1,{'1' * 2_000}", "line 3: the row is over"),
        ("read.csv_table.MAX_LINE_BYTES", f'{HEADER}\n0,1,"1' + "\n0,1,1" * 500, "line 2: the row is over"),
        ("read.json_table.MAX_JSON_VALUE_BYTES", '[{"a": "' + "x" * 2_000, "one JSON value is over"),
        ("read.json_table.MAX_JSON_BRACKETS", json.dumps({"a": [[]] * 2_000}), "objects and arrays, the limit"),
        ("inputs.MAX_HELD_BYTES", zstandard.compress(HEADER.encode() + b"\n" * 500_000), "when decompressed"),
        ("read.formats.MAX_HELD_BYTES", workbook(RECORDS), "unpacks to over"),
        (None, sparse_workbook(), "spans over 25,000,000 cells"),
        (None, json_lines(RECORDS) + '{"a":' * 101 + "1" + "}" * 101, "line 6: the row is nested over 100 deep"),
        (None, "[" * 100_000, "nested over 100 deep"),
        (None, ",".join(map(str, range(20_000))), "over 16,384 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_limits(read, monkeypatch, limit, content, message):
    monkeypatch.setattr("fleetfit.workload.inputs.CHUNK_BYTES", 256)
    if limit:
        monkeypatch.setattr(f"fleetfit.workload.{limit}", 1_000)
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("values", [range(1, 10**12), ",".join(["1:9999:1"] * 5_000)], ids=["range", "text"])
def test_too_many_points_are_refused_before_they_are_made(values):
    with pytest.raises(InputError, match="over 10,000 values"):
        read_variation("rate", values)
