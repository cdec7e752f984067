"""Measures the bias of each kind and trait of fleet under the built-in constants. Run it after refit_constants.py.

python benchmarks/refit_bias.py [DATA] [--keep-kinds]
"""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy_data import DEFAULT_DATA, Row, read_more_rows, read_rows, read_undoubted_rows
from msgspec import convert, structs
from refit_constants import CONSTANTS_FILE, NOISE, ROWS_A_DEPLOYMENT, central_range, leading, log_errors

from fleetfit import InputError
from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.solver import Objective, descend, measure_slopes
from fleetfit.hardware import ErrorRange, ModelError, fitted_constants, gpu_names
from fleetfit.hardware.bias import FAMILY_NAMES, Bias, Correction, FleetKind, Trait, measured_bias, traits_of
from fleetfit.hardware.catalogue import read_catalogue
from fleetfit.simulation.fleet import Fleet

BIAS_FILE = CONSTANTS_FILE.with_name("bias.toml")
KINDS = [FleetKind(*fields) for fields in product(FAMILY_NAMES, (False, True), (False, True))]

# The constants were fitted to colocated vLLM on these.
_FITTED_FAMILIES = ("hopper", "blackwell")
_FITTED_ROWS = 6
_MOVES = 3
# The ends of the range of fewer rows would be single rows.
_FEWEST_RANGE_ROWS = 15
# Of normal draws, the standard deviation over the median distance from their centre.
_DEVIATIONS_PER_MAD = 1.4826


class Estimate(NamedTuple):
    """One deployment's own log factors on decode and prefill work. `row` is any of its rows."""

    row: Row
    weight: float
    log_factors: Floats


class BiasFit:
    """A group's bias is the median of its deployments', drawn towards its parent's as if that were one more pair.

    The deployments of a model and GPU pair err together, so it is pairs that count as evidence.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        deployments = defaultdict(list)
        for row in filter(_is_evidence, rows):
            deployments[row.deployment].append(row)
        self.rows = [row for members in deployments.values() for row in members]
        self._estimates = [estimate for members in deployments.values() if (estimate := _estimate(members))]
        self._corrections: dict[tuple[FleetKind, tuple[int, str] | None], Correction] = {}

    def correction(self, kind: FleetKind, without: tuple[int, str] | None = None) -> Correction:
        """`without` is a model and GPU pair."""
        if (kind, without) not in self._corrections:
            factors = np.exp(_log_factors(kind, [e for e in self._estimates if e.row.pair != without]))
            self._corrections[kind, without] = Correction(*factors.round(2).tolist())
        return self._corrections[kind, without]

    def left_out(self, row: Row) -> Correction:
        return self.correction(row.kind, row.pair)

    def bias(self, kind: FleetKind) -> Bias:
        counts: dict[str, float] = defaultdict(float)
        for row, weight, _ in self._estimates:
            if row.kind == kind and row.load.tags["engine"] == "vllm" and row.pair[1] in gpu_names():
                counts[row.pair[1]] += weight
        deployments = {name: int(count) for name, count in sorted(counts.items()) if count >= 1}
        return Bias(correction=self.correction(kind), error=self._error(kind), deployments=deployments)

    def _error(self, kind: FleetKind) -> ModelError:
        """Never narrower than its parent's range, and then widened by the standard error of its own bias."""
        error = convert(read_catalogue("cost")["error"]["moe" if kind.has_experts else "dense"], ModelError)
        if _is_fitted(kind):
            return error
        predictable = [row for row in self.rows if not _is_fitted(row.kind) and _is_predictable(row)]
        own = [row for row in predictable if row.kind == kind]
        if kind.is_disaggregated:
            error = self._error(structs.replace(kind, is_disaggregated=False))
        if len(own) >= _FEWEST_RANGE_ROWS:
            error = error.widened(central_range({row: _errors(row, self.left_out(row)) for row in own}))
        elif not kind.is_disaggregated:
            # It may be as far off as other families were before they were corrected.
            others = (row for row in predictable if row.kind.family not in _FITTED_FAMILIES)
            errors = {row: _errors(row, Correction()) for row in others if row.kind.has_experts == kind.has_experts}
            return error.widened(central_range(errors))
        decode, prefill = np.exp(_standard_error(self._estimates, len({row.pair for row in own})))
        return ModelError(tpot=_stretched(error.tpot, decode), ttft=_stretched(error.ttft, prefill))


def _is_fitted(kind: FleetKind) -> bool:
    return kind.family in _FITTED_FAMILIES and not kind.is_disaggregated


def _is_evidence(row: Row) -> bool:
    """Other engines count only where vLLM's rows are few."""
    return "hardware.gpu" in row.load.settings and (row.load.tags["engine"] == "vllm" or not _is_fitted(row.kind))


def _errors(row: Row, correction: Correction, *, sketch: bool = False) -> Floats:
    return log_errors(row, fitted_constants(), correction=correction, sketch=sketch)


def _is_predictable(row: Row, *, sketch: bool = False) -> bool:
    return bool(np.isfinite(_errors(row, Correction(), sketch=sketch)).all())


def _estimate(members: Sequence[Row]) -> Estimate | None:
    spread = (members[index] for index in sorted(set(np.linspace(0, len(members) - 1, _FITTED_ROWS, dtype=int))))
    rows = [row for row in spread if _is_predictable(row, sketch=True)]
    if not rows:
        return None

    def residuals(point: Floats) -> Floats:
        return np.concatenate([_errors(row, Correction(*np.exp(point)), sketch=True) for row in rows])

    noise = np.array([NOISE[metric] for row in rows for metric in leading(row)])
    objective = Objective(
        noise=noise,
        weights=np.ones_like(noise),
        prior_deviations=np.ones(2),
        lowest=np.full(2, -2.0),
        highest=np.full(2, 2.0),
    )
    start = np.zeros(2)
    point = descend(objective, residuals, measure_slopes(residuals, start), start, _MOVES)
    return Estimate(rows[0], min(1, len(members) / ROWS_A_DEPLOYMENT), point)


def _log_factors(kind: FleetKind, estimates: Sequence[Estimate]) -> Floats:
    """A bias within its standard error is left alone, and so is one that would make the fleet faster."""
    if _is_fitted(kind):
        # What is left here differs by model, not by GPU. A bias that they all shared would be the constants' to take.
        return np.zeros(2)
    if kind.is_disaggregated:
        # These rows are so few that all share one excess over their colocated kinds.
        members = [
            estimate._replace(log_factors=estimate.log_factors - _colocated(estimate.row.kind, estimates))
            for estimate in estimates
            if estimate.row.kind.is_disaggregated
        ]
        base, bias = _colocated(kind, estimates), _shrunk(members, np.zeros(2))
    else:
        members = [e for e in estimates if e.row.kind.family == kind.family and not e.row.kind.is_disaggregated]
        own = [estimate for estimate in members if estimate.row.kind == kind]
        base, bias = np.zeros(2), _shrunk(own, _shrunk(members, np.zeros(2)))
    return base + np.where(bias > _standard_error(estimates, _pairs(members)), bias, 0)


def _colocated(kind: FleetKind, estimates: Sequence[Estimate]) -> Floats:
    return _log_factors(structs.replace(kind, is_disaggregated=False), estimates)


def _shrunk(members: Sequence[Estimate], parent: Floats) -> Floats:
    pairs = _pairs(members)
    return (pairs * _median(members) + parent) / (pairs + 1) if members else parent


def _median(members: Sequence[Estimate]) -> Floats:
    factors, weights = [member.log_factors for member in members], [member.weight for member in members]
    return np.quantile(factors, 0.5, axis=0, weights=weights, method="inverted_cdf")


def _pairs(members: Sequence[Estimate]) -> int:
    return len({member.row.pair for member in members})


def _standard_error(estimates: Sequence[Estimate], pairs: int) -> Floats:
    """Of a bias that so many pairs and a parent give, from how far deployments lie from the median of their kind."""
    centres = {kind: _median([e for e in estimates if e.row.kind == kind]) for kind in {e.row.kind for e in estimates}}
    distances = [e._replace(log_factors=abs(e.log_factors - centres[e.row.kind])) for e in estimates]
    return _DEVIATIONS_PER_MAD * _median(distances) / math.sqrt(pairs + 1)


def _stretched(ends: ErrorRange, factor: float) -> ErrorRange:
    return ErrorRange(round(float(ends.low / factor), 2), round(float(ends.high * factor), 2))


def measure_traits(rows: Sequence[Row], biases: Mapping[FleetKind, Bias]) -> dict[str, Trait]:
    """Each trait's range is that of its rows, as they are predicted with the correction of their kind."""
    members: dict[str, dict[Row, Fleet]] = defaultdict(dict)
    for row in rows:
        if row.case is None or not row.case.scenario.hardware.gpu:
            continue
        with suppress(InputError):
            fleet, _ = row.case.resolve(None)
            has_ranks = any(pool.parallelism.dp > 1 for pool in fleet.pools)
            deployment = fleet.pools[-1].deployment
            for name in traits_of(deployment, is_disaggregated=fleet.is_disaggregated, has_ranks=has_ranks)[:1]:
                members[name][row] = fleet
    traits = {}
    for name, fleets in sorted(members.items()):
        errors = {row: _errors(row, biases[row.kind].correction) for row in fleets}
        # The range of a few rows holds them all.
        error = central_range(errors) if len(errors) >= _FEWEST_RANGE_ROWS else central_range(errors, coverage=1)
        distinct = {(*row.deployment, *(pool.parallelism for pool in fleets[row].pools)): row for row in fleets}
        traits[name] = Trait(error=error, deployments=Counter(sorted(row.pair[1] for row in distinct.values())))
    return traits


def write_bias(biases: Mapping[FleetKind, Bias], traits: Mapping[str, Trait]) -> None:
    lines = ["# Written by benchmarks/refit_bias.py. hardware/bias.py explains each field."]
    for kind, bias in biases.items():
        lines += ["", f"[{kind.key}]", f"correction = {_inline(structs.asdict(bias.correction))}", *_measured(bias)]
    for name, trait in traits.items():
        lines += ["", f"[traits.{name}]", *_measured(trait)]
    BIAS_FILE.write_text("\n".join(lines) + "\n")


def _measured(found: Bias | Trait) -> list[str]:
    errors = (f"error.{metric} = {_inline(structs.asdict(found.error.of(metric)))}" for metric in NOISE)
    return [*errors, f"deployments = {_inline(found.deployments)}"]


def _inline(table: dict[str, float]) -> str:
    return "{ " + ", ".join(f"{name} = {value}" for name, value in table.items()) + " }" if table else "{}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=DEFAULT_DATA, help="the folder with both sweeps tables")
    parser.add_argument("--keep-kinds", action="store_true", help="measure only the traits, which is much quicker")
    options = parser.parse_args()
    rows = read_rows(options.data)
    bias_of = measured_bias if options.keep_kinds else BiasFit([*rows, *read_more_rows(options.data)]).bias
    biases = {kind: bias_of(kind) for kind in KINDS}
    write_bias(biases, measure_traits([*rows, *read_undoubted_rows(options.data)], biases))
    print(BIAS_FILE.read_text())


if __name__ == "__main__":
    main()
