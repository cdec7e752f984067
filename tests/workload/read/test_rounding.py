"""Times that a log shows to be rounded are spread, and no others."""

from datetime import UTC, datetime

import numpy as np
import pytest

from fleetfit.workload import read_trace
from workload.read.log_files import HEADER, S, rows

T = 1_740_823_200
SPELLINGS = {
    "arrival_s": str,
    "created_ms": lambda time_s: round((T + time_s) * 1_000),
    "timestamp": lambda time_s: datetime.fromtimestamp(T + time_s, UTC).isoformat(),
}


def log(times_s, column="arrival_s"):
    lines = (f"{SPELLINGS[column](float(time_s))},{row + 1},1\n" for row, time_s in enumerate(times_s))
    return f"{column},prompt_tokens,output_tokens\n" + "".join(lines)


def rounded(step_s, steps=30, requests=900):
    return np.sort(np.random.default_rng(1).integers(0, steps, requests)) * step_s


@pytest.mark.parametrize("column", SPELLINGS)
@pytest.mark.parametrize("step_s", [0.1, 1, 10, 60, 300, 3_600])
def test_any_grid_is_spread_in_the_files_order(read, step_s, column):
    times_s = rounded(step_s)
    trace = read(log(times_s, column))
    late = (trace.arrival_ns / S - times_s) / step_s
    assert late.min() >= 0 and late.max() < 1 and late.mean() == pytest.approx(0.5, abs=0.04)
    assert trace.prompt_tokens.tolist() == list(range(1, 901))
    assert trace.reading.spread_s == pytest.approx(step_s) and "--spread 0s" in trace.notes[0]
    as_written = read(log(times_s, column), spread="0s")
    assert (as_written.arrival_ns / S).tolist() == pytest.approx(times_s) and as_written.notes == ()


def test_a_grid_may_have_holes_jitter_and_a_stray_row(read):
    times_s = rounded(3.0, steps=60)
    times_s = np.sort([*(times_s + 300 * (times_s > 90) - 0.001 * (times_s % 15 == 6)), 10.4])
    assert read(log(times_s)).reading.spread_s == 3


def test_a_stretch_is_spread_as_its_whole_log_shows(read):
    trace = read(log(rounded(60)), busiest="2m")
    assert len(set(trace.arrival_ns.tolist())) == len(trace) and 100 * S < trace.arrival_ns[-1] < 120 * S


def test_a_few_dates_on_whole_minutes_are_enough(read):
    assert read(log(rounded(900, steps=4), "timestamp")).reading.spread_s == 900


@pytest.mark.parametrize(
    "times_s",
    [
        pytest.param(rounded(1, requests=60), id="small"),
        pytest.param(np.zeros(500), id="one time"),
        pytest.param(rounded(60, steps=3), id="three waves"),
        pytest.param(rounded(1, steps=5_000), id="seldom shared"),
        pytest.param(rounded(0.001, steps=300), id="fine grid"),
        pytest.param(np.repeat(np.cumsum(np.arange(41, 71)), 20), id="uneven bursts"),
        pytest.param(np.sort([*rounded(60), *np.arange(100) * 17.123]), id="even bursts among exact times"),
    ],
)
def test_other_times_are_replayed_as_written(read, times_s):
    assert read(log(times_s)).arrival_ns.tolist() == np.rint(times_s * S).tolist()


def test_calls_that_wait_keep_their_times(read):
    lines = "".join(f"{row // 10},5,5,s{row % 10},2\n" for row in range(300))
    assert read(f"{HEADER},session,think_s\n{lines}").arrival_ns.tolist() == [row // 10 * S for row in range(300)]


def test_waves_that_fleetfit_wrote_read_back_the_same(cli, tmp_path):
    path = tmp_path / "requests.csv"
    cli("replay --concurrency 10 --count 200 --prompt-tokens 8 --output-tokens 10 --step-time 100ms --requests", path)
    assert rows(read_trace(path)) == [(row // 10 * S, 8, 10) for row in range(200)]


def test_rows_logged_twice_are_still_doubted(cli, trace_file):
    path = trace_file([(row // 4, 100 + row // 2, 5) for row in range(200)])
    assert "50.0% of the requests repeat" in cli("inspect", path).out


@pytest.mark.parametrize("rows_a_file", [900, 60])
@pytest.mark.parametrize("other_step_s", [1e-6, 1])
def test_each_file_is_spread_by_its_own_grid(tmp_path, other_step_s, rows_a_file):
    """Files of 60 rows are too small to show a grid, but for the others like them."""
    minutes_s = rounded(60)
    other_s = np.round(600 + rounded(other_step_s, steps=round(200 / other_step_s)), 6)
    for name, times_s, output in (("a", minutes_s, 1), ("b", other_s, 2)):
        for first in range(0, 900, rows_a_file):
            lines = (f"{times_s[row]},{row + 1},{output}\n" for row in range(first, first + rows_a_file))
            (tmp_path / f"{name}{first:03}.csv").write_text(f"{HEADER}\n{''.join(lines)}")
    trace = read_trace(tmp_path)
    assert (np.diff(trace.arrival_ns) >= 0).all()
    for output, times_s, step_s in ((1, minutes_s, 60), (2, other_s, int(other_step_s))):
        own = trace.take(np.flatnonzero(trace.output_tokens == output))
        late_s = own.arrival_ns / S - times_s
        assert own.prompt_tokens.tolist() == list(range(1, 901))
        assert late_s.min() > -1e-9 and late_s.max() < step_s + 1e-9
        assert late_s.mean() == pytest.approx(step_s / 2, rel=0.1, abs=1e-9)
    assert any("a000.csv" in note and "rounded to 60 s" in note for note in trace.notes)


def test_shards_share_their_times_only_with_one_another(tmp_path):
    for shard in range(5):
        (tmp_path / f"{shard}.csv").write_text(log(range(40)))
    assert read_trace(tmp_path).reading.spread_s == 1
