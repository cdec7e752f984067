"""Predicts every public measurement without having been fitted to it."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from accuracy_data import Row
from refit_bias import KINDS, BiasFit
from refit_constants import FITTED_GROUPS, model_error

from fleetfit import InputError
from fleetfit.calibration.calibrate import calibrate_measurements
from fleetfit.calibration.case import Figure, load_figures
from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.measurements import RequestRun
from fleetfit.calibration.validate import validate_measurements
from fleetfit.hardware import CostConstants, ModelError, fitted_constants
from fleetfit.hardware.bias import Correction, FleetKind, measured_bias
from fleetfit.scenario.loading import load_scenario
from fleetfit.scenario.settings import Scenario

FEWEST_ROWS, FITTED_ROW_STRIDE, FITTED_REQUESTS = 8, 4, 150
# As the runs' notes state them. One of the 2,588 blocks is vLLM's placeholder.
_RUN_SETTINGS = {"model": "llama-3.1-8b", "engine": "vllm-0.19", "max_num_batched_tokens": 2_048, "front_end": "0ms"}
RUNS = {
    "rtx4090_llama8b": {"gpu": "rtx-4090", "max_num_seqs": 256, "kv_tokens": 2_587 * 16},
    "rtxpro6000_llama8b": {"gpu": "rtx-pro-6000", "max_num_seqs": 128},
}


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A row that could not be predicted has NaN, and counts as an infinite error."""

    row: Row
    figure: Figure
    predicted_ms: float
    in_range: bool = False
    # Whether it is within a range that was set without its model and GPU pair.
    in_others_range: bool = False

    @property
    def error(self) -> float:
        return math.inf if math.isnan(self.predicted_ms) else self.predicted_ms / self.figure.measured_ms - 1


def uncalibrated(rows: Sequence[Row], left_out: dict[Row, CostConstants], bias: BiasFit) -> list[Scored]:
    others_error = {
        (group, pair): model_error(
            {row: fit for row, fit in left_out.items() if row.group == group and row.pair != pair}
        )
        for group, pair in {(row.group, row.pair) for row in rows if row.group in FITTED_GROUPS}
    }
    scored = []
    for row in rows:
        constants, correction = left_out[row], bias.left_out(row)
        errors = measured_bias(row.kind).error, others_error.get((row.group, row.pair))
        for index, figure in enumerate(load_figures(row.load)):
            stated, others = (_is_within(row, constants, correction, error, figure, index) for error in errors)
            predicted_ms = float(row.predict(constants, correction=correction)[index])
            scored.append(
                Scored(row=row, figure=figure, predicted_ms=predicted_ms, in_range=stated, in_others_range=others)
            )
    return scored


def by_kind(left_out: dict[Row, CostConstants], bias: BiasFit) -> dict[FleetKind, tuple[list[Scored], list[Scored]]]:
    """The rows of each kind of fleet, before and after its correction."""

    def scored(row: Row, correction: Correction) -> list[Scored]:
        figures = zip(load_figures(row.load), row.predict(left_out[row], correction=correction), strict=True)
        return [Scored(row=row, figure=figure, predicted_ms=float(predicted_ms)) for figure, predicted_ms in figures]

    found: dict[FleetKind, tuple[list[Scored], list[Scored]]] = {kind: ([], []) for kind in KINDS}
    for row in bias.rows:
        before, after = found[row.kind]
        before += scored(row, Correction())
        after += scored(row, bias.left_out(row))
    return {kind: scores for kind, scores in found.items() if scores[0]}


def as_validated(rows: Sequence[Row]) -> list[Scored]:
    """As `validate` scores them: means only, with the built-in constants, and without rows that it cannot predict."""
    return [
        Scored(row=row, figure=figure, predicted_ms=float(predicted_ms))
        for row in rows
        if row.group in FITTED_GROUPS
        for figure, predicted_ms in zip(load_figures(row.load), row.predict(fitted_constants()), strict=True)
        if figure.statistic == "mean" and predicted_ms > 0
    ]


def _is_within(
    row: Row, constants: CostConstants, correction: Correction, error: ModelError | None, figure: Figure, index: int
) -> bool:
    if error is None or not figure.is_primary or figure.metric == "e2e":
        return False
    ends = error.of(figure.metric)
    values_ms = [row.predict(constants, factor, correction=correction)[index] for factor in (ends.low, 1, ends.high)]
    return bool(min(values_ms) <= figure.measured_ms <= max(values_ms))


def calibrated(rows: Sequence[Row], left_out: dict[Row, CostConstants]) -> tuple[list[Scored], list[float]]:
    """With the CPU seconds of each calibration. Each starts from constants that never saw its model and GPU pair."""
    deployments = defaultdict(list)
    for row in rows:
        deployments[row.group, row.deployment].append(row)
    scored, seconds = [], []
    for members in deployments.values():
        if len(members) < FEWEST_ROWS:
            continue
        fitted = [row.load for row in members[::FITTED_ROW_STRIDE]]
        rest = [row for index, row in enumerate(members) if index % FITTED_ROW_STRIDE]
        start_s = time.process_time()
        try:
            profile = calibrate_measurements(fitted, Scenario(), constants=left_out[members[0]]).profile
            seconds.append(time.process_time() - start_s)
            comparisons = validate_measurements([row.load for row in rest], Scenario(), profile).comparisons
        except InputError:
            # A fit that is refused predicts nothing.
            comparisons = ()
        found = {(c.point, c.metric, c.statistic): c for c in comparisons}
        for row in rest:
            for figure in load_figures(row.load):
                match = found.get((figure.point, figure.metric, figure.statistic))
                in_range = bool(
                    match and match.range_ms and match.range_ms[0] <= figure.measured_ms <= match.range_ms[1]
                )
                predicted_ms = match.predicted_ms if match else math.nan
                scored.append(Scored(row=row, figure=figure, predicted_ms=predicted_ms, in_range=in_range))
    return scored, seconds


def run_errors(data: Path, name: str) -> tuple[dict[str, float], dict[str, float]]:
    """Percent errors on the later requests, by names such as ttft.p99: uncalibrated, and fitted on the earlier."""
    (run,) = read_measurements(data / "runs" / f"{name}.csv")
    assert isinstance(run, RequestRun)
    given = load_scenario(settings=_RUN_SETTINGS | RUNS[name])
    is_early = np.arange(len(run.trace)) < FITTED_REQUESTS
    early, late = (
        replace(run, ttft_ms=np.where(kept, run.ttft_ms, np.nan), e2e_ms=np.where(kept, run.e2e_ms, np.nan))
        for kept in (is_early, ~is_early)
    )
    before, after = (
        {figure: score.median_percent for figure, score in validate_measurements([late], given, profile).scores.items()}
        for profile in (None, calibrate_measurements([early], given).profile)
    )
    return before, after


def leading_of(scored: Sequence[Scored], metric: str) -> list[Scored]:
    return [item for item in scored if item.figure.is_primary and item.figure.metric == metric]


def median_error(scored: Sequence[Scored]) -> float:
    return float(np.median([abs(item.error) for item in scored]))
