"""Reading and writing the native layout and the public traces, against hand-made files."""

import random
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pytest
from paths import DATA

from fleetfit.errors import InputError
from fleetfit.workload import Labels, read_trace, write_trace
from workload.read.log_files import HEADER, rows, texts

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"
MOONCAKE = '{"timestamp": 0, "input_length": 10, "output_length": 2, "hash_ids": [0]}\n'


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}\n0.5,10000,2\n1.25,3,4\n",
        f"\ufeff{HEADER}\r\n0.5,10000,2\r\n1.25,3,4",
        f"{HEADER}\r0.5,10000,2\r1.25,3,4\r",
        f"\n,,\n{HEADER}\n\n0.5,10000,2\n  \n,,\n1.25,3,4\n\n",
        " Arrival_S , Prompt Tokens,OUTPUT_TOKENS\n 0.5, 10000 ,2\n1.25, 3, 4\n",
        f'{HEADER}\n"5e-1","10000.0",2\n1.250,3,4\n',
        "ttft_ms,output_tokens,arrival_s,prompt_tokens,e2e_ms\n,2,0.5,10000,\n9,4,1.25,3,9\n",
    ],
)
def test_spellings_of_one_native_trace(read, content):
    trace = read(content)
    assert rows(trace) == [(500_000_000, 10_000, 2), (1_250_000_000, 3, 4)]
    assert (trace.notes, trace.input_row) == ((), None)


@pytest.mark.parametrize(
    ("header", "first", "second", "gap_ns"),
    [
        (HEADER, "1700000000.000000001", "1700000001.000000004", 1_000_000_003),
        (HEADER, "-2.5", "1", 3_500_000_000),
        (HEADER, "2024-02-28T23:59:59Z", "2024-03-01T00:00:00.5Z", 86_401_500_000_000),
        (AZURE, "2023-11-16 18:15:46.6805900", "2023-11-16 18:15:50.9951691", 4_314_579_100),
        (AZURE, "2024-05-10 00:00:00.009930+00:00", "2024-05-10 00:00:01+00:00", 990_070_000),
        (AZURE, "2024-05-10 05:30:00+05:30", "2024-05-09 23:00:02-01:00", 2_000_000_000),
    ],
)
def test_clock_times_start_at_zero(read, header, first, second, gap_ns):
    assert read(f"{header}\n{first},1,1\n{second},1,1\n").arrival_ns.tolist() == [0, gap_ns]


def test_mooncake_is_in_milliseconds(read):
    trace = read(MOONCAKE + '\n{"timestamp": 1500.25, "input_length": 7, "output_length": 1}')
    assert rows(trace) == [(0, 10, 2), (1_500_250_000, 7, 1)]
    assert "milliseconds" in trace.notes[0]


@pytest.mark.parametrize("last", [2, 300_000_000])
def test_unsorted_rows_are_sorted_stably(read, last):
    trace = read(f"{HEADER}\n" + "".join(f"{last if row % 2 else 1},{row + 1},1\n" for row in range(100)))
    assert trace.input_row.tolist() == [*range(0, 100, 2), *range(1, 100, 2)]
    assert (trace.prompt_tokens == trace.input_row + 1).all()


def test_optional_columns(read):
    trace = read(f'{HEADER},class,tenant,priority\n0,1,1,,007,-3\n1,1,1,chat,"a, b",\n2,1,1,default, "c",1\n')
    assert texts(trace, "class") == ["default", "chat", "default"]
    assert trace.labels["class"].names == ("default", "chat")
    assert texts(trace, "tenant") == ["007", "a, b", "c"]
    assert trace.priority.tolist() == [-3, 0, 1]
    assert "blank priority" in trace.notes[0]


def test_glob_characters_are_literal(read):
    read(f"{HEADER}\n0,1,1\n", name="a1.csv")
    assert rows(read(f"{HEADER}\n0,2,2\n", name="a[1]*.csv")) == [(0, 2, 2)]


@pytest.mark.parametrize("value", ["", "1.5", "1.000", "many", "NaN", "-5", "0", "10000001", "9" * 40])
def test_a_bad_length_names_its_true_line(read, value):
    with pytest.raises(InputError, match=r"log, line 6, column prompt_tokens: ") as error:
        read(f'\n{HEADER},class\n0,1,1,"two\nlines"\n\n1,{value},1,a\n')
    assert (value or "blank") in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        (HEADER, "no requests"),
        ("arrival_s,prompt_tokens\n0,1\n", "line 1: no column output_tokens"),
        (f"{HEADER},Arrival_s\n0,1,1,2\n", "2 columns are named arrival_s"),
        (f"{HEADER}\n0,1,1\n1,1,200,1\n", "line 3: '1,1,200,1' has 4 fields"),
        (f"{HEADER}\n1,1,200,1\n0,1,1\n", "line 2: '1,1,200,1' has 4 fields"),
        (f"{HEADER},class\n1,1,1\n0,1,1,a\n", "line 2: '1,1,1' has 3 fields"),
        (f"{HEADER},class\n0,1,1,a\n1,1,1\n", "line 3: '1,1,1' has 3 fields"),
        (f'{HEADER},class\n0,1,1,"a,b"\n1,1,1\n', "line 3: '1,1,1' has 3 fields"),
        (f'{HEADER},class\n0,1,1,"a\n1,1,1,b\n', "line 2: not valid CSV"),
        (f"{HEADER}\n0,1,1\nnan,1,1\n", "line 3, column arrival_s: 'nan'"),
        (f"{HEADER}\n1700000000000,1,1\n", "too large for a time in seconds"),
        (f"{HEADER}\n1700000000,1,1\n0,1,1\n1700000001,1,1\n", "line 3, .* ten years"),
        (f"{AZURE}\n2023-02-30 00:00:00,1,1\n", "line 2, column TIMESTAMP"),
        (f"{AZURE}\n2023-01-01 00:00:00.5,1,1\n2023-01-01 00:00:01.,1,1\n", "line 3, column TIMESTAMP"),
        (f"{AZURE}\n9999-01-01 00:00:00,1,1\n", "line 2, column TIMESTAMP"),
        (f"{AZURE}\n2023-01-01 00:00:00,1,1\n2023-01-01 00:00:001,1,1\n", "line 3, column TIMESTAMP"),
        (f"{AZURE}\n2023-01-01 00:00:00,1,1\n2023-01-01 00:00:01Z,1,1\n", "line 3, .* time zone"),
        (MOONCAKE + '\n{"timestamp": 1,', "line 3: .* not a JSON object"),
        (MOONCAKE + "[1]", "line 2: .* not a JSON object"),
        (MOONCAKE + '{"timestamp": 1, "input_length": 5}', "line 2, column output_length: .* blank"),
        (MOONCAKE + MOONCAKE.replace("10", "true"), "line 2, column input_length: 'true'"),
        (MOONCAKE.replace(": 0", ": 1700000000"), "Unix time in seconds"),
        (b"\x1f\x8b\x08\x00\xff", "gzip data is damaged"),
        (b"\x7fELF\x02\x01\x01\x00\x00", "not text"),
        pytest.param(
            f"{HEADER},class\n" + "".join(f"0,1,1,c{n}\n" for n in range(1_001)),
            "line 1002, column class",
            id="too many classes",
        ),
    ],
)
def test_bad_files_get_one_line(read, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(content, name="trace.txt")
    assert "trace.txt" in str(error.value)
    assert "\n" not in str(error.value)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_trace(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="has no files"):
        read_trace(tmp_path)


@pytest.mark.skipif(not DATA.is_dir(), reason="the published traces are not beside this checkout")
def test_published_traces():
    azure = read_trace(DATA / "traces/azure_conv_2023.csv")
    assert (len(azure), azure.notes) == (19_366, ())
    mooncake = read_trace(DATA / "traces/mooncake_conversation.jsonl")
    assert (len(mooncake), mooncake.prompt_tokens.max()) == (12_031, 126_195)
    assert mooncake.reading.spread_s == 3


def test_writing_restores_input_order_and_keeps_labels_text(read, tmp_path):
    trace = read(f"{HEADER},tenant\n300000000.000000001,1,2,=1+1\n1e-9,3,4,''=x\n2,5,6,\n")
    path = tmp_path / "out.csv"
    extra = {
        "status": Labels(np.array([0, 1, 0], dtype=np.int32), ("completed", "rejected")),
        "ttft_ms": np.array([0.1 + 0.2, np.nan, 1e-6]),
    }
    write_trace(trace, path, extra)
    assert path.read_text().splitlines() == [
        f"{HEADER},tenant,status,ttft_ms",
        "300000000.000000001,1,2,'=1+1,completed,0.000001",
        "0.000000001,3,4,''=x,completed,0.3",
        "2.000000000,5,6,,rejected,",
    ]
    again = read_trace(path)
    assert rows(again) == rows(trace)
    assert texts(again, "tenant") == ["'=x", "", "=1+1"]


def test_synthetic_traffic_does_not_load_polars():
    script = "import sys, fleetfit.workload; assert 'polars' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("header", [HEADER, AZURE])
def test_times_with_any_number_of_decimals_are_exact(read, header):
    rng = random.Random(header)
    times_ns = sorted(rng.randrange(10**15) // 10**digits * 10**digits for digits in range(10) for _ in range(5)) * 2
    times = [
        f"{time_ns // 10**9 if header == HEADER else datetime(2024, 2, 25) + timedelta(seconds=time_ns // 10**9)}"
        + f".{time_ns % 10**9:09}".rstrip("0").rstrip(".")
        for time_ns in sorted(times_ns)
    ]
    content = "\r\n".join([header, *(f"{time},{rng.randint(1, 10**6)},{rng.randint(1, 9)}" for time in times)])
    assert np.diff(read(content).arrival_ns).tolist() == np.diff(sorted(times_ns)).tolist()
