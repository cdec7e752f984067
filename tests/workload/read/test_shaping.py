"""Filters, stretches of time and new arrivals; and what `inspect` says of a log."""

import numpy as np
import pytest

from fleetfit.errors import InputError
from workload.read.log_files import HEADER, S, rows

# One request an hour from 09:00, and three more between 11:30 and 11:32.
TIMES = [*(f"{hour:02}:00" for hour in range(9, 15)), "11:30", "11:31", "11:32"]
LOG = "timestamp,input_tokens,output_tokens,tenant,region\n" + "".join(
    f"2024-05-10T{time}:00Z,{number},1,{'abc'[number % 3]},eu\n" for number, time in enumerate(TIMES, start=1)
)


@pytest.mark.parametrize(
    ("settings", "prompts"),
    [
        ({"filter": ("tenant=a",)}, [3, 9, 6]),
        ({"filter": ("tenant=a", "Tenant=b", "region=eu")}, [1, 3, 7, 9, 4, 6]),
        ({"filter": ("tenant!=a,b",)}, [2, 8, 5]),
        ({"since": "2024-05-10 12:00"}, [4, 5, 6]),
        ({"since": "2024-05-10T12:00+02:00", "until": "2024-05-10T11:30"}, [2, 3]),
        ({"since": "2024-05-10T15:00", "time_zone": "Europe/Berlin"}, [5, 6]),
        ({"since": "1h", "until": "150m"}, [2, 3]),
        ({"busiest": "1h"}, [3, 7, 8, 9]),
        ({"busiest": "10m"}, [7, 8, 9]),
    ],
)
def test_choosing_rows(read, settings, prompts):
    trace = read(LOG, **settings)
    assert (trace.prompt_tokens.tolist(), trace.arrival_ns[0]) == (prompts, 0)
    assert sum(trace.reading.left_out.values()) == len(TIMES) - len(prompts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filter": ("tenant=z",)}, "unknown tenant 'z'. Choose from: b, c, a"),
        ({"filter": ("zone=eu",)}, "unknown column 'zone'"),
        ({"since": "2025-01-01"}, "runs from 2024-05-10 09:00:00 UTC to 2024-05-10 14:00:00 UTC"),
        ({"arrival_rate": 5}, "has arrivals"),
    ],
)
def test_a_choice_of_nothing_is_refused(read, settings, message):
    with pytest.raises(InputError, match=message):
        read(LOG, **settings)


def test_spreading_keeps_each_request_in_its_second_and_its_order(read):
    content = f"{HEADER}\n" + "".join(f"{row // 100},{row + 1},1\n" for row in range(2_000))
    trace = read(content, spread="1s")
    assert (trace.arrival_ns // S == np.arange(2_000) // 100).all()
    assert (trace.prompt_tokens == np.arange(1, 2_001)).all()
    gaps_ns = np.diff(trace.arrival_ns)
    assert gaps_ns.std() / gaps_ns.mean() == pytest.approx(1, abs=0.1)
    assert rows(read(content, spread="1s")) == rows(trace) != rows(read(content, spread="1s", arrival_seed=1))


def test_lengths_get_arrivals(cli, tmp_path):
    path = tmp_path / "lengths.csv"
    path.write_text("isl,osl\n" + "100,2\n" * 2_000)
    assert "--arrival-rate" in cli("inspect", path).err
    traffic = cli("inspect", path, "--rate 20 --json").json
    assert traffic["mean_rate_per_s"] == pytest.approx(20, rel=0.07)
    assert traffic["burstiness_cv"] == pytest.approx(1, abs=0.1)
    points = cli("sweep", path, "--step-time 1ms --vary rate=10,20 --json").json["points"]
    assert points[0]["result"]["duration_s"] == pytest.approx(2 * points[1]["result"]["duration_s"], rel=0.01)


def test_a_sweep_varies_a_filter(cli, tmp_path):
    (tmp_path / "log").write_text(LOG)
    points = cli("sweep", tmp_path / "log", "--step-time 1ms --vary filter=tenant=a,region=eu --json").json["points"]
    assert [point["result"]["requests"]["completed"] for point in points] == [3, 9]


def test_inspect_says_how_it_read_and_what_is_suspect(cli, tmp_path):
    lines = [
        f"{1_715_000_000_000 + row // 2 + 9_000_000 * (row > 97)};{100 + row // 2};{min(row // 2 + 1, 40)};50"
        for row in range(100)
    ]
    (tmp_path / "log").write_text("\n".join(["Created;Input Tokens;Output Tokens;Cached Tokens", *lines]))
    shown = cli("inspect", tmp_path / "log").out
    for words in (
        "CSV with semicolons",
        "Created        Unix time in milliseconds",
        "from 2024-05-06 12:53:20 UTC",
        f"reuse: {50 / 124.5:.1%}",
        "Nothing arrives for 2.5 h",
        "22.0% of the outputs have exactly the greatest length, 40",
        "50.0% of the requests repeat",
    ):
        assert words in shown
