"""Fits the factors by which whole servers differ from their kernels, and writes hardware/data/cost.toml.

    python benchmarks/refit_constants.py [DATA]

A row's constants are its GPU's own times the factors of several tables: of all servers, of its engine, of its family of
GPUs, and of those two together. A narrower table has a tighter prior, so it takes only what the wider ones cannot.
"""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy_data import DEFAULT_DATA, Row, read_rows
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve
from step_sketch import Sketch, Steps, sketch

from fleetfit.calibration.case import ConstantsFor
from fleetfit.hardware import CostConstants, Deployment, EngineDefaults, Gpu, front_end_delay, step_cost
from fleetfit.hardware.constants import GROUPS, factor_tables, fitted_constants, with_factors, within_peaks
from fleetfit.hardware.gpus import read_catalogue
from fleetfit.hardware.roofline import compile_delay_s
from fleetfit.workload.trace import Floats

FACTORS_FILE = Path(__file__).parents[1] / "src" / "fleetfit" / "hardware" / "data" / "cost.toml"
Tables = dict[str, dict[str, float]]
NAMES = CostConstants.__struct_fields__
_SLOPE_STEP = 0.05


@dataclass(frozen=True)
class Simulated:
    """One row, as it was simulated under some constants."""

    deployments: tuple[Deployment, Deployment]
    is_disaggregated: bool
    sketch: Sketch
    predicted_ms: Floats


def simulate(row: Row, constants: ConstantsFor) -> Simulated | None:
    predicted_ms = row.predict(constants)
    if not row.resolved or np.isnan(predicted_ms).all():
        return None
    (case, fleet), spec = row.resolved, row.spec(constants)
    first, last = fleet.prefill_pool.deployment, fleet.decode_pool.deployment
    assert first and last
    return Simulated(
        (first, last),
        fleet.is_disaggregated,
        sketch(spec, case.run(spec), case.assumptions(fleet, constants).compile_s),
        predicted_ms,
    )


class Surrogate:
    """Predicts the rows under other constants from their sketches. At those that were simulated, it is exact."""

    def __init__(self, rows: Sequence[Simulated], constants: ConstantsFor) -> None:
        self.rows = rows
        parts: dict[Deployment, list[tuple[Steps, np.ndarray]]] = defaultdict(list)
        self._front_ends, same = [], {}
        starts = np.cumsum([0, *(row.sketch.shares.shape[1] for row in rows)])
        for row, start, end in zip(rows, starts, starts[1:], strict=False):
            parts[row.deployments[0]].append((row.sketch.prefill, np.arange(start, end - 3)))
            parts[row.deployments[1]].append((row.sketch.decode, np.array([end - 3])))
            self._front_ends.append(
                (
                    same.setdefault(row.deployments[0], row.deployments[0]),
                    row.is_disaggregated,
                    row.sketch.prompt_tokens,
                    end - 2,
                )
            )
        self._steps = [
            (deployment, Steps.joined([steps for steps, _ in own]), np.concatenate([places for _, places in own]))
            for deployment, own in parts.items()
        ]
        self._size = starts[-1]
        shares = sparse.block_diag([row.sketch.shares for row in rows], format="csr")
        self._weights = shares @ sparse.diags(1 / self._times_s(constants))
        self._simulated = np.log(np.concatenate([row.predicted_ms for row in rows]))

    def log_ms(self, constants: ConstantsFor) -> Floats:
        """The logarithms of each row's TPOT and TTFT, one row after another."""
        return self._simulated + np.log(self._weights @ self._times_s(constants))

    def slopes(self, constants: ConstantsFor, names: Sequence[str]) -> Floats:
        """The change of `log_ms` with the logarithm of each constant."""
        here = self.log_ms(constants)

        def nudged(name: str, gpu: Gpu, engine: EngineDefaults) -> CostConstants:
            return within_peaks(constants(gpu, engine).times({name: math.exp(_SLOPE_STEP)}))

        moves = [self.log_ms(partial(nudged, name)) - here for name in names]
        return np.nan_to_num(np.column_stack(moves) / _SLOPE_STEP)

    def _times_s(self, constants: ConstantsFor) -> Floats:
        constants, times_s = cache(constants), np.empty(self._size)
        for deployment, steps, places in self._steps:
            times_s[places] = steps.times_s(step_cost(deployment, constants(deployment.gpu, deployment.engine)))
        delays = {}
        for deployment, is_disaggregated, prompt_tokens, place in self._front_ends:
            if (key := (id(deployment), is_disaggregated)) not in delays:
                own = constants(deployment.gpu, deployment.engine)
                delays[key] = front_end_delay(own, is_disaggregated=is_disaggregated), compile_delay_s(deployment, own)
            link, compile_s = delays[key]
            times_s[place] = link.latency_ns / 1e9 + prompt_tokens * link.token_ps / 1e12
            times_s[place + 1] = compile_s or 1
        return times_s


# Every table may move these constants and groups of them. Each has the deviation of its logarithm before the fit.
KNOBS = {
    "memory_efficiency": 0.06,
    "kv_read_efficiency": 0.1,
    **dict.fromkeys(("matmul_efficiency", "expert_memory_efficiency"), 0.15),
    **dict.fromkeys(("expert_matmul_efficiency", "attention_efficiency", "link_efficiency"), 0.2),
    "kernels": 0.25,
    **dict.fromkeys(("expert_kernels", "link_latency", "rank_latency"), 0.3),
    **dict.fromkeys(
        ("launches", "expert_launches", "prefill_layer_s", "host", "front_end_s", "front_end_token_s"), 0.5
    ),
    **dict.fromkeys(("handover_s", "compiling"), 0.7),
}
# A knob's deviation in each kind of table, as a multiple of the above. No kernel was timed on AMD.
SPREADS = {"engine": 1.0, "family": 0.6, "both": 0.4, "amd": 2.0, "pcie": 1.0, "geforce": 1.0, "series": 0.35}
# The runs of one series share settings that nobody stated. So each series has these knobs too, which are thrown away.
_SERIES_KNOBS = ("kernels", "matmul_efficiency", "expert_memory_efficiency", "launches", "front_end_s")
# Too few rows cross a network or have stages to say anything of these.
_UNFITTED = ("network_bytes_per_s", "network_latency_s", "stage_hop_s")
# For each of `METRICS`: the residual that is put down to chance, and the weight.
_NOISE, _WEIGHTS = np.array([0.06, 0.15, 0.15]), np.array([0.25, 0.25, 0.25])
# The rows of a series err together, so beyond this many they count only as the square root of their number.
_SERIES_ROWS = 20
# A residual of this many times the noise has half the pull of a small one.
_OUTLIER, _TAIL = 2.0, 2.0
_MAX_MOVE, _MOVES, _ROUNDS = 0.5, 5, 3
_FEW_REFUSALS, _LEAST_FACTOR = 3, 0.02


def _own_deviation(name: str) -> float:
    if name in ("routing_diversity", "memory_efficiency", "kv_read_efficiency"):
        return 0.06
    if name.startswith(("eager", "host", "front_end", "handover", "prefill", "compile", "recurrent_efficiency")):
        return 0.7
    return (
        0.5
        if name.endswith(("_s", "logit", "bytes", "spread", "routing_factor", "reads_factor")) or "sparse" in name
        else 0.2
    )


def _spread(table: str) -> float:
    kind = "engine" if table in ("vllm", "sglang", "trtllm") else "both" if "-" in table else "family"
    return SPREADS.get(table, SPREADS[kind])


class Observed(NamedTuple):
    """What the fit needs to know of a row."""

    pair: Hashable
    series: Hashable
    measured_ms: Floats
    weights: Floats
    # Above 0, only the end-to-end time counts, in the place of TPOT. This is the number of TPOTs in it.
    gaps: float


def observed(row: Row, misrecorded: set[Hashable], constants: ConstantsFor) -> Observed:
    assert row.resolved
    case, fleet = row.resolved
    weights = (
        _WEIGHTS
        * (not row.is_doubted and row.series not in misrecorded)
        * (0.3 if fleet.decode_pool.assumes_acceptance else 1)
    )
    weights[1:] *= 0.5 if fleet.is_disaggregated else 1
    # Whether clients stayed in step decides how their time is split between TTFT and TPOT, so only the sum is sure.
    gaps = case.mean_tokens[1] - 1 if case.assumptions(fleet, constants).may_drift else 0
    weights[1:] *= not gaps
    return Observed(row.pair, row.series, row.measured_ms, weights * np.isfinite(row.measured_ms), gaps)


class Fit:
    """Robust least squares in the logarithms of the factors, by Gauss and Newton's method on the surrogate."""

    def __init__(self, rows: Sequence[Observed], surrogate: Surrogate) -> None:
        self.rows, self.surrogate = rows, surrogate
        sizes = Counter(row.series for row in rows if row.weights.any())
        shares = (min(1, math.sqrt(_SERIES_ROWS / max(1, sizes[row.series]))) for row in rows)
        self._weights = np.concatenate([row.weights * share for row, share in zip(rows, shares, strict=True)])
        self._noise = np.tile(_NOISE, len(rows))
        members = defaultdict(list)
        for index, (row, simulated) in enumerate(zip(rows, surrogate.rows, strict=True)):
            decoding = simulated.deployments[1]
            for table in (*factor_tables(decoding.gpu, decoding.engine), row.series):
                members[table].append(index)
        # Each parameter is a knob of one table or series, which applies to these rows.
        self._parameters: list[tuple[Hashable, str, list[int]]] = []
        deviations = []
        for table, indexes in members.items():
            if table == "all":
                knobs = {name: _own_deviation(name) for name in NAMES if name not in _UNFITTED}
                knobs |= {name: KNOBS[name] for name in ("kernels", "launches")}
            elif isinstance(table, str):
                knobs = {name: deviation * _spread(table) for name, deviation in KNOBS.items()}
                knobs = {name: each for name, each in knobs.items() if table != "pcie" or name.startswith("link")}
            else:
                knobs = {name: KNOBS[name] * SPREADS["series"] for name in _SERIES_KNOBS}
            self._parameters += [(table, name, indexes) for name in knobs]
            deviations += knobs.values()
        self._deviations = np.array(deviations)
        self._is_kept = np.array([isinstance(table, str) for table, _, _ in self._parameters])
        self.point = np.zeros(len(self._parameters))

    def tables(self, point: Floats) -> Tables:
        tables: Tables = defaultdict(dict)
        for (table, knob, _), value in zip(self._parameters, point, strict=True):
            if isinstance(table, str):
                tables[table][knob] = math.exp(value)
        return tables

    def constants(self, point: Floats) -> ConstantsFor:
        return cache(partial(with_factors, tables=self.tables(point)))

    def linearize(self, slopes: Floats | None = None) -> None:
        constants = self.constants(self.point)
        self.slopes = self.surrogate.slopes(constants, NAMES) if slopes is None else slopes
        slopes = self.slopes.reshape(len(self.rows), len(_NOISE), -1).copy()
        predicted_ms = np.exp(self.surrogate.log_ms(constants)).reshape(len(self.rows), -1)
        residuals = np.log(predicted_ms / [row.measured_ms for row in self.rows])
        for index, row in enumerate(self.rows):
            if row.gaps:
                parts_ms = predicted_ms[index, :2] * [row.gaps, 1]
                slopes[index, 0] = parts_ms / parts_ms.sum() @ slopes[index, :2]
                residuals[index, 0] = math.log(parts_ms.sum() / (row.measured_ms[:2] @ [row.gaps, 1]))
        self._jacobian = sparse.diags(1 / self._noise) @ self.by_parameter(slopes)
        self._jacobian.eliminate_zeros()
        self._weights = self._weights * np.isfinite(residuals.ravel())
        self._offset = np.nan_to_num(residuals.ravel()) / self._noise - self._jacobian @ (self.point * self._is_kept)
        # A few series are far from all the others, so the prior of a series has long tails too.
        self._precision = 1 / (self._deviations**2 + ~self._is_kept * self.point**2 / _TAIL)
        self._hessian = self._information(self._weights > 0) + np.diag(self._precision)

    def by_parameter(self, slopes: Floats) -> sparse.csr_matrix:
        """Turns slopes by row, metric and constant into slopes by figure and parameter."""
        values, figures = [], []
        for _, knob, indexes in self._parameters:
            values.append(
                slopes[:, :, [NAMES.index(name) for name in GROUPS.get(knob, (knob,))]][indexes].sum(axis=2).ravel()
            )
            figures.append(np.add.outer(len(_NOISE) * np.array(indexes), np.arange(len(_NOISE))).ravel())
        columns = np.repeat(np.arange(len(values)), [len(each) for each in values])
        shape = len(self._noise), len(values)
        return sparse.csr_matrix((np.concatenate(values), (np.concatenate(figures), columns)), shape=shape)

    def solve(self, without: Hashable = None) -> Floats:
        """The best point near this one, with the rows of a model and GPU pair left out if one is given."""
        is_out = np.repeat([row.pair == without for row in self.rows], len(_NOISE))
        jacobian, point = self._jacobian, self.point
        factored = cho_factor(self._hessian - self._information(is_out), check_finite=False)
        for _ in range(_MOVES):
            residuals = self._offset + jacobian @ point
            gradient = jacobian.T @ (self._pulls(residuals) * ~is_out * residuals) + self._precision * point
            point = point - cho_solve(factored, gradient, check_finite=False)
        return point

    def _pulls(self, residuals: Floats) -> Floats:
        """These are the weights of Cauchy's loss, under which a row that nothing explains has little pull."""
        return self._weights / (1 + (residuals / _OUTLIER) ** 2)

    def _information(self, figures: np.ndarray) -> Floats:
        pulls = self._pulls(self._offset + self._jacobian @ self.point)[figures]
        scaled = sparse.diags(np.sqrt(pulls)) @ self._jacobian[figures]
        return (scaled.T @ scaled).toarray()

    def improve(self, moves: int = 3) -> None:
        """Measures the slopes once, and follows them for several moves."""
        for move in range(moves):
            self.linearize(self.slopes if move else None)
            self.point = self.point + np.clip(self.solve() - self.point, -_MAX_MOVE, _MAX_MOVE)
        self.linearize(self.slopes)


def prepared(rows: Sequence[Row], tables: Tables) -> Fit:
    """Simulates the rows under these factors, which need only be roughly right."""
    # Rows behind a router tell of the router, and those of an unknown GPU of no GPU.
    rows = [row for row in rows if row.group not in ("unknown-gpu", "routing")]
    constants = cache(partial(with_factors, tables=tables))
    simulated = {row: simulate(row, constants) for row in rows}
    # Where several rows of a series cannot have run as stated, its layouts were recorded wrongly.
    refused = Counter(row.series for row, result in simulated.items() if result is None)
    misrecorded = {series for series, count in refused.items() if count > _FEW_REFUSALS}
    kept = {row: result for row, result in simulated.items() if result}
    return Fit([observed(row, misrecorded, constants) for row in kept], Surrogate(list(kept.values()), constants))


def refit(rows: Sequence[Row]) -> Fit:
    fit = prepared(rows, read_catalogue("cost"))
    for number in range(1, _ROUNDS + 1):
        print(f"Fitting, round {number} of {_ROUNDS}", flush=True)
        fit.improve()
    return fit


def write_factors(tables: Tables) -> None:
    lines = [
        "# Written by benchmarks/refit_constants.py, from the public measurements that docs/accuracy.md lists.",
        "# Each is a factor on a constant or a group of hardware/constants.py, whose `factor_tables` says where.",
    ]
    for table, factors in sorted(tables.items()):
        if factors:
            lines += ["", f"[{table}]", *(f"{name} = {factor!r}" for name, factor in factors.items())]
    FACTORS_FILE.write_text("\n".join(lines) + "\n")
    # Whatever is scored after this must see the new factors.
    read_catalogue.cache_clear()
    fitted_constants.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, default=DEFAULT_DATA, help="the folder with sweeps.csv")
    fit = refit(read_rows(parser.parse_args().data))
    write_factors(rounded(fit.tables(fit.point)))


def rounded(tables: Tables) -> Tables:
    """Keeps three digits of each factor, and leaves out those that hardly differ from 1."""
    return {
        table: {name: float(f"{factor:.3g}") for name, factor in factors.items() if abs(factor - 1) >= _LEAST_FACTOR}
        for table, factors in tables.items()
    }


if __name__ == "__main__":
    main()
