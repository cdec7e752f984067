"""A quick sample of docs/accuracy.md, against public measurements. The page itself leaves more out of each fit."""

import csv
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import DATA

from fleetfit import calibrate, validate
from fleetfit.calibration.formats import read_measurements
from fleetfit.hardware import fitted_constants
from fleetfit.hardware.gpus import read_catalogue

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from accuracy_data import Row
from annotate_tables import annotated
from refit_constants import prepared

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public measurements are absent")


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def dump_rows(**wanted):
    rows = (row for row in read(DATA / "sweeps.csv") if wanted.items() <= row.items())
    return [annotated(row) for row in rows if row["source"] == "aiconfigurator-dump"]


def errors(result):
    return tuple(result.scores[name].median_absolute_percent for name in ("tpot.mean", "ttft.mean"))


@pytest.mark.parametrize(("group", "tpot_target", "ttft_target"), [("dense", 10, 18), ("moe", 12, 22)])
def test_uncalibrated(tmp_path, group, tpot_target, ttft_target):
    tpot, ttft = errors(validate(write(tmp_path / "rows.csv", dump_rows(group=group)[::9])))
    assert tpot < tpot_target
    assert ttft < ttft_target


def test_the_page_predicts_as_validate_does(tmp_path):
    rows = [*read(DATA / "sweeps.csv")[::310], *read(DATA / "sweeps_more.csv")[:900:180]]
    for number, row in enumerate(row for row in rows if row["gpu"]):
        (load,) = read_measurements(path := write(tmp_path / f"{number}.csv", [annotated(row)]))
        predicted_ms = {c.metric: c.predicted_ms for c in validate(path).comparisons if c.range_ms}
        assert list(Row(load, "", 0).predict(fitted_constants)[:2]) == [predicted_ms["tpot"], predicted_ms["ttft"]]


def test_the_refit_starts_from_what_validate_predicts(tmp_path):
    path = write(tmp_path / "rows.csv", dump_rows(group="dense")[::100])
    fit = prepared([Row(load, "", 0) for load in read_measurements(path)], read_catalogue("cost"))
    compared = validate(path).comparisons
    predicted_ms = [c.predicted_ms for c in compared if (c.metric, c.statistic) == ("tpot", "mean")]
    assert np.exp(fit.surrogate.log_ms(fitted_constants)[::3]) == pytest.approx(predicted_ms)


def test_calibrated_on_every_fourth_row(tmp_path):
    rows = dump_rows(group="dense", gpu="h100", tp="4")
    calibrate(write(tmp_path / "fit.csv", rows[::4]), output=tmp_path / "p.json")
    del rows[::4]
    tpot, ttft = errors(validate(write(tmp_path / "rest.csv", rows), profile=tmp_path / "p.json"))
    assert tpot < 4
    assert ttft < 10


def test_the_first_half_of_a_run_predicts_the_second(tmp_path):
    rows = read(DATA / "runs" / "rtxpro6000_llama8b.csv")
    blank = [row | {"ttft_ms": "", "e2e_ms": ""} for row in rows]
    server = {"engine": "vllm-0.19", "max_num_seqs": 128, "max_num_batched_tokens": 2_048}
    early = write(tmp_path / "early.csv", rows[:150] + blank[150:])
    calibrate(early, output=tmp_path / "p.json", model="llama-3.1-8b", gpu="rtx-pro-6000", **server)
    result = validate(write(tmp_path / "late.csv", blank[:150] + rows[150:]), profile=tmp_path / "p.json")
    assert len(result.scores) == 9
    assert all(score.median_absolute_percent < 3 for score in result.scores.values())
