"""Cells that would be misread if they were taken as they stand, and cells that must not be shown."""

import polars as pl
import pytest

from fleetfit.errors import InputError
from fleetfit.workload import read_trace
from workload.read.log_files import S, json_lines, table, texts

T = 1_740_823_200


def timed(cells, header="timestamp"):
    return f"{header};prompt_tokens;output_tokens\n" + "".join(f"{cell};1;1\n" for cell in cells)


@pytest.mark.parametrize(
    "content",
    [
        timed(["1,74082E+12", "1,74083E+12"]),
        timed(["1.74E+09"], "arrival_s"),
        timed(["1.74082e+018"]),
        timed(["2.02503E+13"]),
        timed(["1.74082E+12", T * 1_000, T * 1_000 + 5]),
        timed([1_740_820_000_000] * 20),
        '{"created": 1.74082E+12, "isl": 1, "osl": 1}',
    ],
)
def test_a_time_that_has_lost_its_digits_is_refused(read, content):
    with pytest.raises(InputError, match=r"line [12], .*lost its last digits.*spreadsheet.*first exported"):
        read(content)


def test_a_32_bit_float_holds_no_unix_time():
    frame = pl.DataFrame({"ts": pl.Series([T, T + 1], dtype=pl.Float32), "isl": 1, "osl": 1})
    with pytest.raises(InputError, match="32-bit float"):
        read_trace(frame)


@pytest.mark.parametrize(
    ("cells", "settings", "last_s"),
    [
        (["1.74082e+12", "1.74082e+12", "1.7408200015e+12"], {}, 1.5),
        (["1.740820000000000000e+09", "1.740820002500000000e+09"], {}, 2.5),
        (["1740819999", "1.74082e+09", "1740820002"], {}, 3),
        (["0", "2e+9"], {"time_unit": "ns"}, 2),
        (["20250228235959", "20250301000001"], {}, 2),
        (["202502282359", "202503010000"], {}, 60),
        (["20250228235959000", "20250301000000500"], {}, 1.5),
        (["20250228235959.5", "20250301000001.0"], {}, 1.5),
        (["20250228-235959", "20250301-000001"], {}, 2),
        (["20250301T1200Z", "20250301T1300+0030"], {}, 1_800),
        (["Fri Feb 28 23:59:59 UTC 2025", "Sat Mar  1 01:00:01 CET 2025"], {}, 2),
        (["Sat Mar  1 12:00:00 2025", "Sat Mar  1 12:00:02 2025"], {}, 2),
        (["Sat Mar 01 2025 12:00:00 GMT+0100 (Central European Time)", "2025-03-01T11:00:02Z"], {}, 2),
        (["2025022823", "2025030100"], {"date_order": "ymd"}, 3_600),
        (["20250228", "20250301"], {"date_order": "ymd"}, 86_400),
    ],
)
def test_times_in_few_or_many_digits(read, cells, settings, last_s):
    assert read(timed(cells), **settings).arrival_ns[-1] == last_s * S


def test_digits_that_may_be_a_date_are_a_number_where_the_unit_says_so(read):
    cells = [20250228235959, 20250301000001]
    for trace in (read(timed(cells, "arrival_ns")), read(timed(cells), time_unit="ns")):
        assert trace.arrival_ns.tolist() == cells
    for cell in ("2025031310", "20250313"):
        with pytest.raises(InputError, match=r"may be a date.*--date-order ymd, or --time-unit"):
            read(timed([cell]))


@pytest.mark.parametrize("cell", ["Mar  1 12:00:05", "03-01 12:00:05"])
def test_the_hour_of_a_date_without_a_year_is_not_its_year(read, cell):
    with pytest.raises(InputError, match=r"is not a (date and )?time"):
        read(timed([cell]), date_order="mdy")


def test_request_time_beside_a_timestamp_is_a_duration(read):
    trace = read(f"request_time_ms,timestamp,isl,osl\n300,{T},1,1\n400,{T + 9},1,1\n")
    assert trace.arrival_ns.tolist() == [0, 9 * S]


def test_a_null_is_not_one_session_and_a_rounded_id_is_doubted(read):
    names = ["NULL", "None", "-", "nan", "NA", "1.23457E+17"]
    trace = read(table([{"ts": T, "isl": 1, "osl": 1, "session_id": name} for name in names]))
    assert texts(trace, "session") == ["", "", "", "", *names[-2:]]
    assert "spreadsheet rounded" in trace.notes[0]


@pytest.mark.parametrize("prompt", ["swordfish", "May", "\u79d8", "pin 1234", "\U0001f511"])
def test_no_message_shows_a_short_prompt(read, prompt):
    header = "ts,prompt,isl,osl\n"
    for content, settings in [
        (f"{T},{prompt},1,2\n", {}),
        (f"2025-03-01 10:00,{prompt}\n", {}),
        (f"{prompt}\n{prompt}\n", {}),
        (f"{header}{T},1,{prompt},2\n", {}),
        (f"{header}{prompt},{T},1,2\n", {}),
        (f"{header}{T},{prompt},1\n", {}),
        (f"ts,prompt,osl\n{T},{prompt},2\n", {"column": ("prompt_tokens=prompt",)}),
        (json_lines([{"ts": T, "input": prompt, "osl": 2}]), {"column": ("prompt_tokens=input",)}),
    ]:
        with pytest.raises(InputError) as error:
            read(content, **settings)
        assert prompt not in str(error.value)


@pytest.mark.parametrize("cell", ["1.2k", "-5", "2025-13-01T10:00:00 CST", "true"])
def test_a_bad_value_beside_prompts_is_still_shown(read, cell):
    with pytest.raises(InputError, match=f"'{cell}' is"):
        read(f"ts,prompt,isl,osl\n{T},hello,{cell},2\n")


def test_a_date_and_a_time_of_day_need_each_other(read):
    content = "date,hour,isl,osl\n" + "".join(f"2025-03-14,09:00:{second:02},1,1\n" for second in range(20))
    for column in ((), ("arrival=hour",)):
        with pytest.raises(InputError, match=r"no (time of day|date).*arrival=DATE\+TIME"):
            read(content, column=column)
    assert read(content, column=("arrival=date+hour",)).arrival_ns[-1] == 19 * S
    assert read(content, spread="1d").arrival_ns[-1] > 43_200 * S


def test_a_web_servers_dashes_are_a_failed_call(read):
    trace = read(f"ts status isl osl\n{T} 200 5 2\n{T} 502 - -\n")
    assert (len(trace), trace.reading.left_out) == (1, {"failed": 1})
