"""Refits the cost model's constants to the public vLLM measurements, and measures the error that is left.

python benchmarks/refit_constants.py [DATA]
"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from accuracy_data import DEFAULT_DATA, Row, read_rows
from msgspec import structs

from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.case import load_figures
from fleetfit.calibration.solver import Objective, descend, measure_slopes
from fleetfit.hardware import CostConstants, ErrorRange, ModelError
from fleetfit.hardware.bias import Correction

CONSTANTS_FILE = Path(__file__).parents[1] / "src" / "fleetfit" / "hardware" / "data" / "cost.toml"
FITTED_GROUPS = ("dense", "moe")
STATED_COVERAGE = 0.87

# None of the fitted rows has PCIe links, several nodes, data-parallel ranks or pipeline stages.
_UNMEASURED = (
    *("pcie_latency_s", "network_latency_s", "network_bytes_per_s", "stage_hop_s"),
    *("all_to_all_s", "all_to_all_efficiency", "rank_sync_s", "expert_popularity_spread"),
    "dispatched_matmul_efficiency",
)
_NAMES = [name for name in CostConstants.__struct_fields__ if name not in _UNMEASURED]
_START = np.array([getattr(CostConstants(), name) for name in _NAMES])
# Nothing beats its datasheet, even if that would explain a setting that a row leaves unstated.
_CEILINGS = {name: 1.0 for name in _NAMES if name.endswith(("efficiency", "diversity"))} | {
    "memory_efficiency": 0.95,
    "kv_read_efficiency": 0.95,
}
_FLOORS = {"expert_imbalance": 1.0, "knee_sharpness": 1.0}
NOISE = {"tpot": 0.06, "ttft": 0.12}
# The rows of one deployment err together, so however many there are, they count as about this many.
ROWS_A_DEPLOYMENT = 4
_MOVES = 4


class Refit:
    """Every fit starts from the defaults with slopes taken there, so rows left out have no say at all."""

    def __init__(self, rows: Sequence[Row]) -> None:
        start = CostConstants()
        self._rows = [row for row in rows if row.group in FITTED_GROUPS and np.isfinite(row.predict(start)).all()]
        self._slopes = measure_slopes(lambda point: _residuals(self._rows, point, sketch=True), np.zeros(len(_NAMES)))

    def constants(self, without: tuple[int, str] | None = None) -> CostConstants:
        """`without` is a model and GPU pair."""
        rows = [row for row in self._rows if row.pair != without]
        kept = [row.pair != without for row in self._rows for _ in leading(row)]
        sizes = Counter(row.deployment for row in rows)
        objective = Objective(
            noise=np.array([NOISE[metric] for row in rows for metric in leading(row)]),
            weights=np.array([min(1, ROWS_A_DEPLOYMENT / sizes[row.deployment]) for row in rows for _ in leading(row)]),
            prior_deviations=np.array([0.5 if name.endswith(("_s", "logit")) else 0.2 for name in _NAMES]),
            lowest=np.log([_FLOORS.get(name, 1e-12) for name in _NAMES] / _START),
            highest=np.log([_CEILINGS.get(name, 1e12) for name in _NAMES] / _START),
        )
        start = np.zeros(len(_NAMES))
        return _constants(descend(objective, lambda point: _residuals(rows, point), self._slopes[kept], start, _MOVES))

    def left_out(self, rows: Sequence[Row]) -> dict[Row, CostConstants]:
        """For each row, constants fitted without its model and GPU pair."""
        fitted_pairs = {row.pair for row in self._rows}
        keys = {row: row.pair if row.pair in fitted_pairs else None for row in rows}
        fits = {key: self.constants(key) for key in set(keys.values())}
        return {row: fits[key] for row, key in keys.items()}


def leading(row: Row) -> dict[str, int]:
    """Where the figures that stand for TTFT and TPOT are."""
    figures = enumerate(load_figures(row.load))
    return {figure.metric: index for index, figure in figures if figure.is_primary and figure.metric in NOISE}


def log_errors(
    row: Row, constants: CostConstants, *, correction: Correction | None = None, sketch: bool = False
) -> Floats:
    predicted_ms, figures = row.predict(constants, correction=correction, sketch=sketch), load_figures(row.load)
    return np.array([math.log(predicted_ms[index] / figures[index].measured_ms) for index in leading(row).values()])


def model_error(left_out: dict[Row, CostConstants]) -> ModelError:
    return central_range({row: log_errors(row, constants) for row, constants in left_out.items()})


def central_range(errors_by_row: dict[Row, Floats], coverage: float = STATED_COVERAGE) -> ModelError:
    """The central share of measured over predicted. Rows that cannot be simulated count against its coverage."""
    ranges = {}
    for metric in NOISE:
        errors = [
            error
            for row, row_errors in errors_by_row.items()
            for name, error in zip(leading(row), row_errors, strict=True)
            if name == metric
        ]
        tail = max(0.0, 1 - coverage / np.isfinite(errors).mean()) / 2
        low, high = np.exp(-np.nanquantile(errors, [1 - tail, tail]))
        ranges[metric] = ErrorRange(min(1.0, round(float(low), 2)), max(1.0, round(float(high), 2)))
    return ModelError(**ranges)


def _residuals(rows: Sequence[Row], point: Floats, *, sketch: bool = False) -> Floats:
    constants = _constants(point)
    return np.concatenate([log_errors(row, constants, sketch=sketch) for row in rows])


def _constants(point: Floats) -> CostConstants:
    values = (float(f"{value:.3g}") for value in _START * np.exp(point))
    return structs.replace(CostConstants(), **dict(zip(_NAMES, values, strict=True)))


def write_constants(constants: CostConstants, left_out: dict[Row, CostConstants]) -> None:
    lines = ["# Written by benchmarks/refit_constants.py. hardware/roofline.py explains each.", "", "[constants]"]
    lines += [f"{name} = {getattr(constants, name)!r}" for name in _NAMES]
    lines += ["", "# Measured over predicted, with each model and GPU pair left out of the fit in turn.", "[error]"]
    for group in FITTED_GROUPS:
        error = model_error({row: fit for row, fit in left_out.items() if row.group == group})
        for metric, ends in structs.asdict(error).items():
            lines.append(f"{group}.{metric} = {{ low = {ends.low}, high = {ends.high} }}")
    CONSTANTS_FILE.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=DEFAULT_DATA, help="the folder with sweeps.csv")
    rows = [row for row in read_rows(parser.parse_args().data) if row.group in FITTED_GROUPS]
    refit = Refit(rows)
    write_constants(refit.constants(), refit.left_out(rows))
    print(CONSTANTS_FILE.read_text())


if __name__ == "__main__":
    main()
