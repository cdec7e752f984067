"""The same requests in every container and spelling, and a message where a spelling has two readings."""

import bz2
import gzip
import io
import json
import lzma
import random
import sys
from datetime import UTC, datetime, timedelta, timezone

import pandas as pd
import polars as pl
import pytest
import zstandard

import fleetfit
from fleetfit.errors import InputError
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import TraceReading
from fleetfit.workload import read_trace
from fleetfit.workload.inputs import Input
from fleetfit.workload.read.formats import open_table
from workload.read.log_files import HEADER, S, json_lines, parquet, rows, table, texts, workbook

START = datetime(2024, 5, 12, 23, 30, tzinfo=UTC)
TENANTS = ["Büro", "a, b", 'say "x"', "007", "€;|"]


def random_requests(rng, count=30):
    """Distinct milliseconds over two days from 0, with lengths and a tenant."""
    times_ms = [0, *sorted(rng.sample(range(1, 2 * 86_400_000), count - 1))]
    return [
        (ms, rng.choice([7, 512, 1_000, 1_234, 1_234_567]), rng.randint(1, 3_000), rng.choice(TENANTS))
        for ms in times_ms
    ]


def assert_is(trace, requests):
    assert rows(trace) == [(ms * 1_000_000, prompt, output) for ms, prompt, output, _ in requests]
    assert texts(trace, "tenant") == [tenant for *_, tenant in requests]


def as_text(records):
    return [{key: cell.isoformat() if isinstance(cell, datetime) else cell for key, cell in r.items()} for r in records]


CONTAINERS = {
    "csv": lambda records: table(records).encode(),
    "tsv": lambda records: table(records, delimiter="\t").encode("utf-16"),
    "lines": lambda records: json_lines(as_text(records)).encode(),
    "array": lambda records: json.dumps(as_text(records)).encode(),
    "indented": lambda records: json.dumps(as_text(records), indent=2).encode("utf-8-sig"),
    "objects": lambda records: "\n".join(json.dumps(record, indent=2) for record in as_text(records)).encode(),
    "page": lambda records: json.dumps({"meta": {"page": 1}, "data": as_text(records)}).encode(),
    "columns": lambda records: pd.DataFrame(as_text(records)).to_json(double_precision=3).encode(),
    "parquet": parquet,
    "xlsx": workbook,
}
ARRIVALS = {
    "arrival_s": lambda ms: ms / 1_000,
    "timestamp": lambda ms: START + timedelta(milliseconds=ms),
    "created": lambda ms: 1_715_000_000_000 + ms,
    "start_time": lambda ms: (1_715_000_000_000 + ms) / 1_000,
}


def records_of(requests, arrival="arrival_s"):
    names = (arrival, "prompt_tokens", "output_tokens", "tenant")
    return [dict(zip(names, (ARRIVALS[arrival](ms), *rest), strict=True)) for ms, *rest in requests]


@pytest.mark.parametrize("arrival", ARRIVALS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_requests(read, container, arrival):
    rng = random.Random(container + arrival)
    requests = random_requests(rng)
    compress = rng.choice([bytes, gzip.compress, zstandard.compress, bz2.compress, lzma.compress])
    assert_is(read(compress(CONTAINERS[container](records_of(requests, arrival)))), requests)


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_frames(arrival):
    requests = random_requests(random.Random(1))
    records = records_of(requests, arrival)
    pandas = pd.DataFrame(records)
    for frame in (
        pl.DataFrame(records),
        pl.LazyFrame(records),
        pandas,
        pandas.set_index(arrival),
        pandas.convert_dtypes(),
    ):
        assert_is(read_trace(frame), requests)
    assert fleetfit.replay(pandas, step_time="1ms", count=3).to_dict()["requests"]["completed"] == 3


def test_files_folders_and_standard_input(tmp_path, cli, monkeypatch):
    requests = random_requests(random.Random(2))
    records = records_of(requests, "timestamp")
    (tmp_path / "logs/day").mkdir(parents=True)
    files = {"logs/b": table(records[::2]).encode(), "logs/day/a": parquet(records[1::2]), "logs/empty": b""}
    for name, content in (files | {"logs/README.md": b"About", "logs/.index": b"x"}).items():
        (tmp_path / name).write_bytes(content)
    paths = [tmp_path / name for name in files]
    assert_is(read_trace(tmp_path / "logs"), requests)
    assert_is(read_trace(paths), requests)
    assert "twice" in cli("inspect", tmp_path / "logs", paths[0]).err

    plan = cli("plan", *paths, "--step-time 1ms --slo ttft.p99<=1s --count 5 --json").json["best"]
    assert cli("replay --json", plan["flags"]).json["e2e_ms"] == plan["result"]["e2e_ms"]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(table(records).encode()))))
    points = cli("sweep - --step-time 1ms --vary count=2,5 --json").json["points"]
    assert [point["result"]["requests"]["completed"] for point in points] == [2, 5]


def local(moment, pattern):
    return moment.strftime(pattern).replace("MS", f"{moment.microsecond // 1_000:03}")


DATES = [
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y/%m/%d %H:%M:%S,MS",
    "%d.%m.%Y %H:%M:%S,MS",
    "%d/%m/%Y %H:%M:%S.MS",
    "%m/%d/%Y, %I:%M:%S.MS %p",
    "%m/%d/%y %H:%M:%S.MS",
    "%a, %d %b %Y %H:%M:%S.MS GMT",
    "%B %d, %Y @ %H:%M:%S.MS",
    "%d/%b/%Y:%H:%M:%S.MS +0000",
    "%Y%m%dT%H%M%S.MS",
]


def spelt_at_random(requests, rng):
    separator = rng.choice(",;\t|")
    decimal, thousands = rng.choice([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\u202f"), (".", "'")])

    def number(text):
        return text.translate(str.maketrans({".": decimal, ",": thousands}))

    pattern, scale = rng.choice(DATES), rng.choice([1, 1_000, 1_000_000])
    name, arrival = rng.choice(
        [
            ("arrival_s", lambda ms: number(f"{ms / 1_000:,.3f}")),
            ("arrival_ms", lambda ms: number(f"{ms:,}")),
            ("timestamp", lambda ms: str((1_715_000_000_000 + ms) * scale)),
            ("timestamp", lambda ms: local(START + timedelta(milliseconds=ms), pattern)),
            (
                "timestamp",
                lambda ms: (START + timedelta(milliseconds=ms)).astimezone(
                    timezone(timedelta(hours=rng.randint(-9, 9)))
                ),
            ),
        ]
    )
    style = rng.choice([str, str.upper, lambda name: f" {name.replace('_', ' ').title()} "])
    names = [*map(style, (name, "prompt_tokens", "output_tokens", "tenant")), "prompt"]
    records = [
        dict(zip(names, (arrival(ms), number(f"{p:,}"), number(f"{o:,}"), t, rng.choice(["", "a\nb"])), strict=True))
        for ms, p, o, t in rng.sample(requests, len(requests))
    ]
    records.insert(rng.randrange(len(records)), {})
    ending = rng.choice(["\n", "\r\n"])
    text = rng.choice(["", "Usage, May\n\n", f"Report{separator * 4}\n", f"sep={separator}\n"])
    text += table(records, delimiter=separator, lineterminator=ending) + ending * rng.randrange(3)
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", *["cp1252"] * (thousands < "z")]))


@pytest.mark.parametrize("seed", range(6))
def test_any_spelling_gives_the_clean_result(read, seed, monkeypatch):
    """In blocks so small that rows, quotes and characters are cut by their ends."""
    rng = random.Random(seed)
    for _ in range(10):
        monkeypatch.setattr("fleetfit.workload.inputs.CHUNK_BYTES", rng.choice([701, 1 << 20]))
        requests = random_requests(rng)
        assert_is(read(spelt_at_random(requests, rng)), requests)


@pytest.mark.parametrize(
    ("header", "cells", "flag", "settings", "gap_s"),
    [
        ("timestamp", ("01/02/2024 10:00", "02/02/2024 10:00"), "--date-order", {"date_order": "dmy"}, 86_400),
        ("timestamp", ("01/02/2024 10:00", "02/02/2024 10:00"), "--date-order", {"date_order": "mdy"}, 31 * 86_400),
        ("timestamp", ("500", "2500"), "--time-unit", {"time_unit": "ms"}, 2),
        ("timestamp", ("500", "2500"), "--time-unit", {"column": ("arrival_s=timestamp",)}, 2_000),
        ("timestamp", ("45422.25", "45422.5"), "--time-unit", {"time_unit": "d"}, 21_600),
        ("arrival_s", ("1,250", "3,250"), "--decimal-mark", {"decimal_mark": "comma"}, 2),
        ("arrival_s", ("1.250", "3.250"), "--decimal-mark", {"decimal_mark": "comma"}, 2_000),
        ("arrival_s", ("1715000000000", "1715000002000"), "--time-unit", {"time_unit": "ms"}, 2),
        ("time", ("2024-03-31 01:30:00", "2024-03-31T01:30:00Z"), "--time-zone", {"time_zone": "Europe/Berlin"}, 3_600),
    ],
)
def test_an_ambiguous_reading_names_the_flag_that_settles_it(read, header, cells, flag, settings, gap_s):
    content = f"{header};prompt_tokens;output_tokens\n" + "".join(f"{cell};1;1\n" for cell in cells)
    with pytest.raises(InputError, match=rf"line \d, column {header}: .*{flag}"):
        read(content)
    first_ns, second_ns = read(content, **settings).arrival_ns
    assert second_ns - first_ns == gap_s * S


def test_a_late_row_settles_an_early_one(read, monkeypatch):
    monkeypatch.setattr("fleetfit.workload.inputs.CHUNK_BYTES", 64)
    trace = read("date,time,isl,osl\n" + "11/02/2024,10:00,1,1\n" * 20 + "13/02/2024,10:00,1,1\n")
    assert (trace.arrival_ns[-1], trace.reading.start) == (2 * 86_400 * S, "2024-02-11 10:00:00")


def test_a_workbook_names_its_sheets_and_rows(read):
    records = [
        {"arrival_s": 0, "prompt_tokens": 5, "output_tokens": 1},
        {"arrival_s": 1, "prompt_tokens": "x", "output_tokens": 1},
    ]
    content = workbook(records, sheets=("May", "June"))
    with pytest.raises(InputError, match=r"May, June\. Choose one with --sheet"):
        read(content)
    with pytest.raises(InputError, match="sheet June, row 6, column prompt_tokens: 'x'"):
        read(content, sheet="June")


def test_the_rows_of_a_sheet_keep_columns_of_one_name_apart(tmp_path):
    """GuideLLM's table repeats the names of its first row."""
    (tmp_path / "book").write_bytes(workbook([{"ttft": "mean", "ttft ": "p99"}]))
    sheet = open_table(Input(str(tmp_path / "book")), TraceReading(), lambda names: "ttft" in names)
    assert [cells[-2:] for _, cells in sheet.rows()] == [["mean", "p99"]]


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_appended_files_are_read_and_cut_ones_refused(read, compress):
    content = compress(f"{HEADER}\n0,1,1\n".encode()) + compress(f"{HEADER}\n1,2,2\n".encode())
    assert rows(read(content)) == [(0, 1, 1), (S, 2, 2)]
    with pytest.raises(InputError, match="cut short"):
        read(content[:-3])


@pytest.mark.parametrize("header", ["arrival_s,output_tokens,prompt_tokens", "output_tokens,arrival_s,prompt_tokens"])
def test_an_appended_file_with_its_columns_in_another_order_is_not_a_row_to_skip(cli, tmp_path, header):
    (tmp_path / "joined.csv").write_text(f"{HEADER}\n0,2000,10\n{header}\n2,10,2000\n")
    ran = cli("inspect --skip-bad-rows", tmp_path / "joined.csv")
    assert ran.status == 2
    assert "line 3: a second header has the columns in another order" in ran.err


@pytest.mark.parametrize(
    "content",
    [
        '[workload]\r\nrate = 2.5\r\ncount = 1000\r\narrival = "gamma"\r\n'.encode("utf-16"),
        '# für Jörg\n[Workload]\nRate = "2,5"\nCOUNT = "1,000"\narrival = "Gamma"\n'.encode("cp1252"),
        "[workload]\nrate\u00a0= 2.5\ncount = 1_000\narrival = \u201cgamma\u201d\n".encode(),
    ],
)
def test_scenario_files_as_people_save_them(tmp_path, content):
    (tmp_path / "s.toml").write_bytes(content)
    workload = load_scenario(config=tmp_path / "s.toml").workload
    assert (workload.rate, workload.count, workload.arrival) == (2.5, 1_000, "gamma")


def test_a_scenario_file_lists_files_and_columns(tmp_path):
    for name, time in (("a", 0), ("b", 5)):
        (tmp_path / name).write_text(f"t_s,x,y\n{time},3,4\n")
    scenario = '[workload]\ntrace = ["a", "b"]\n[workload.column]\nprompt_tokens = "x"\noutput_tokens = "x+y"\n'
    (tmp_path / "s.toml").write_text(scenario)
    traffic = fleetfit.inspect(config=tmp_path / "s.toml")
    assert (traffic.duration_s, traffic.prompt_tokens.total, traffic.output_tokens.total) == (5, 6, 14)


@pytest.mark.parametrize("lengths", ["2,048", "8,192", "16,384", "10,000", "100..4,096"])
def test_a_length_with_a_thousands_separator_is_not_read_as_a_mix(lengths):
    with pytest.raises(InputError, match="thousands separator"):
        load_scenario(settings={"prompt_tokens": lengths})
    for mix in ("64,512", "8, 192", "128:1,512:1", "64:0.5,512:0.5"):
        assert load_scenario(settings={"prompt_tokens": mix}).workload.prompt_tokens == mix
