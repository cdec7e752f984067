"""One measurement, and what the simulator predicts for it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fleetfit.analysis.intervals import Floats
from fleetfit.analysis.run_log import RunLog
from fleetfit.calibration.measurements import LoadPoint, Measured, RequestRun
from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import CostConstants, Profile, front_end_delay, step_cost
from fleetfit.scenario.settings import Scenario, Slo
from fleetfit.simulation.finite import first_measured
from fleetfit.simulation.pools import PoolSetup
from fleetfit.simulation.resolve import FleetSetup, set_up_fleet
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_MS, NS_PER_S

METRICS = ("ttft", "tpot", "e2e")
_RUN_STATISTICS = ("mean", "p50", "p99")
# Single requests are noisy: where an arrival falls within a step is chance. Means of a few are not.
_GROUP_REQUESTS = 4
_MAX_PERIODS, _MAX_LENGTH_BINS = 15, 3


@dataclass(frozen=True, kw_only=True)
class Figure:
    # The load, or the group of a run's requests, that it is a figure of.
    point: str
    metric: str
    statistic: str
    measured_ms: float
    # The requests that it covers, in a run.
    rows: NDArray[np.int64] | None = None
    # Figures of one period share their queue, so they are left out of a fit together.
    period: int = 0
    # Whether it stands for its metric at this point: the mean, or else the median.
    leads: bool = True


def statistic_of(values: Floats, statistic: str) -> float:
    """NaN values have no say. With none left, it is NaN too."""
    values = values[~np.isnan(values)]
    if not len(values):
        return float("nan")
    return float(values.mean() if statistic == "mean" else np.percentile(values, float(statistic[1:])))


def load_figures(load: LoadPoint) -> list[Figure]:
    """Mean ITL differs from mean TPOT only in its weights, so it stands in. Its percentiles do not."""
    latencies_ms = dict(load.latencies_ms)
    if ("itl", "mean") in latencies_ms:
        latencies_ms.setdefault(("tpot", "mean"), latencies_ms["itl", "mean"])
    return [
        Figure(
            point=load.origin,
            metric=metric,
            statistic=statistic,
            measured_ms=value_ms,
            leads=statistic == ("mean" if (metric, "mean") in latencies_ms else "p50"),
        )
        for (metric, statistic), value_ms in latencies_ms.items()
        if metric in METRICS
    ]


def run_figures(run: RequestRun, first_row: int) -> list[Figure]:
    """Of all the measured requests."""
    rows = np.arange(first_row, len(run.trace))
    return [figure for statistic in _RUN_STATISTICS for figure in _of_rows(run, rows, run.origin, statistic, 0)]


def group_figures(run: RequestRun, first_row: int) -> list[Figure]:
    """Means over requests of like arrival time and prompt length, which is what tells the costs apart."""
    rows = first_row + np.flatnonzero(~(np.isnan(run.ttft_ms) & np.isnan(run.e2e_ms))[first_row:])
    groups = max(1, len(rows) // _GROUP_REQUESTS)
    bins = min(_MAX_LENGTH_BINS, max(1, groups // 4))
    figures = []
    for period, together in enumerate(np.array_split(rows, min(_MAX_PERIODS, groups // bins)) if len(rows) else ()):
        start_s, end_s = run.trace.arrival_ns[together[[0, -1]]] / NS_PER_S
        by_length = together[np.argsort(run.trace.prompt_tokens[together], kind="stable")]
        for group in np.array_split(by_length, bins):
            shortest, longest = run.trace.prompt_tokens[group[[0, -1]]]
            point = f"{run.origin}, {start_s:.4g} to {end_s:.4g} s, prompts of {shortest:,} to {longest:,}"
            figures += _of_rows(run, group, point, "mean", period)
    return figures


def _of_rows(run: RequestRun, rows: NDArray[np.int64], point: str, statistic: str, period: int) -> list[Figure]:
    gaps = run.trace.output_tokens[rows] - 1
    ttft_ms, e2e_ms = run.ttft_ms[rows], run.e2e_ms[rows]
    tpot_ms = np.where(gaps > 0, (e2e_ms - ttft_ms) / np.maximum(gaps, 1), np.nan)
    return [
        Figure(
            point=point,
            metric=metric,
            statistic=statistic,
            measured_ms=value_ms,
            rows=rows[~np.isnan(values_ms)],
            period=period,
            leads=statistic == "mean",
        )
        for metric, values_ms in zip(METRICS, (ttft_ms, tpot_ms, e2e_ms), strict=True)
        if (value_ms := statistic_of(values_ms, statistic)) > 0
    ]


# A summary does not say which lengths were drawn, so short runs are averaged over several draws.
_ENOUGH_REQUESTS, _MAX_DRAWS = 320, 6
# A sketch of a closed loop keeps at least this many requests a client.
_SKETCH_ROUNDS = 4
_RAISED_MEMORY_SHARE = 0.95

_step_cost = lru_cache(maxsize=1_024)(step_cost)


class Case:
    def __init__(self, measured: Measured, scenario: Scenario, *, in_groups: bool = False) -> None:
        """`in_groups` compares a run group by group, in place of as a whole."""
        self.measured = measured
        self.scenario = scenario
        self.figures: list[Figure]
        if isinstance(measured, LoadPoint):
            self.traffic = Traffic(scenario.workload)
            self.figures = load_figures(measured)
        else:
            self.traffic = Traffic(scenario.workload, measured.trace)
            first_row = first_measured(measured.trace.arrival_ns, self.traffic)
            self.figures = (group_figures if in_groups else run_figures)(measured, first_row)
        if not self.figures:
            raise InputError("there is no TTFT, TPOT or end-to-end time to compare with. Add one.")
        self.measured_ms = np.array([figure.measured_ms for figure in self.figures])
        self.notes: list[str] = []
        self._setups: dict[object, FleetSetup] = {}
        self._predictions: dict[tuple[FleetSpec, Traffic | None], Floats] = {}
        self._sketches: dict[int, Traffic] = {}

    @property
    def is_in_lockstep(self) -> bool:
        """A mean becomes the two nearest lengths. Clients that send only once really do start together."""
        traffic = self.traffic
        is_looping = traffic.closed_loop and 1 < (traffic.clients or 0) < len(traffic.trace)
        return is_looping and bool(np.ptp(traffic.trace.output_tokens) <= 1)

    def setup(self, profile: Profile | None) -> FleetSetup:
        """The requests were served. So if the default share of memory could not hold one, the real share was more."""
        with suppress(DoesNotFitError):
            setup = set_up_fleet(self.scenario, self.traffic, profile, has_run=True)
            if not any(self._is_too_small(pool) for pool in setup.pools):
                return setup
        server = self.scenario.server
        if server.gpu_memory_utilization is None and server.kv_tokens is None:
            server = structs.replace(server, gpu_memory_utilization=_RAISED_MEMORY_SHARE)
            self.notes = [
                f"The requests do not fit at the default --gpu-memory-utilization, so it is {_RAISED_MEMORY_SHARE}."
            ]
        return set_up_fleet(structs.replace(self.scenario, server=server), self.traffic, profile, has_run=True)

    def _is_too_small(self, pool: PoolSetup) -> bool:
        return pool.length_lowered and pool.spec.max_model_len < self.traffic.longest_request_tokens

    def fleet(self, profile: Profile | None, constants: CostConstants) -> FleetSpec:
        """As `setup` gives it, with other constants. This is much quicker."""
        key = profile and (profile.hardware, profile.server)
        if key not in self._setups:
            self._setups[key] = self.setup(profile)
        setup = self._setups[key]
        pools = tuple(
            replace(pool.spec, cost=_step_cost(pool.deployment, constants)) if pool.deployment else pool.spec
            for pool in setup.pools
        )
        is_given = self.scenario.hardware.front_end is not None
        return replace(
            setup.spec, pools=pools, front_end=setup.spec.front_end if is_given else front_end_delay(constants)
        )

    def predict(self, fleet: FleetSpec, sketch_requests: int | None = None) -> Floats:
        """Each figure, in ms. Raises `InputError` if this fleet would refuse requests that the real one served.

        A sketch cuts a long load short, at about that many requests.
        """
        sketch = None if sketch_requests is None else self._sketch(sketch_requests)
        if (fleet, sketch) not in self._predictions:
            draws = self._draws if sketch is None else [sketch]
            values_ms = [self._figures_ms(self.run(fleet, traffic), traffic) for traffic in draws]
            self._predictions[fleet, sketch] = np.mean(values_ms, axis=0)
        return self._predictions[fleet, sketch]

    def run(self, fleet: FleetSpec, traffic: Traffic | None = None) -> RunLog:
        traffic = traffic or self.traffic
        if traffic.endless:
            simulator = Simulator.of(structs.replace(self.scenario, slo=Slo()), traffic=traffic)
            return simulator.run(fleet).measurement.log
        return run_trace(traffic.drive(fleet), traffic.trace)

    @cached_property
    def _draws(self) -> list[Traffic]:
        workload, trace = self.scenario.workload, self.traffic.trace
        is_random = np.ptp(trace.prompt_tokens) or np.ptp(trace.output_tokens) or np.ptp(trace.arrival_ns)
        draws = min(_MAX_DRAWS, -(-_ENOUGH_REQUESTS // len(trace))) if is_random and not workload.trace else 1
        others = (structs.replace(workload, seed=(workload.seed + draw) % 2**63) for draw in range(1, draws))
        return [self.traffic, *map(Traffic, others)]

    def _sketch(self, requests: int) -> Traffic | None:
        workload = self.scenario.workload
        count = max(requests, _SKETCH_ROUNDS * (workload.concurrency or 0))
        if workload.trace or workload.warmup or self.traffic.endless or len(self.traffic.trace) <= count:
            return None
        if count not in self._sketches:
            self._sketches[count] = Traffic(structs.replace(workload, count=count, duration=None))
        return self._sketches[count]

    def _figures_ms(self, log: RunLog, traffic: Traffic) -> Floats:
        if cut := np.count_nonzero(log.generated_tokens < log.trace.output_tokens):
            raise InputError(
                f"{cut:,} requests would be refused or cut short, being longer than --max-model-len or the KV cache. "
                "Give the server's own --max-model-len, --kv-tokens or --gpu-memory-utilization."
            )
        measured = slice(first_measured(log.arrival_ns, traffic) if traffic.warmup_ns else 0, None)
        latencies_ms = {metric: log.latency_ns(metric) / NS_PER_MS for metric in {f.metric for f in self.figures}}
        values_ms = np.array(
            [
                statistic_of(latencies_ms[f.metric][measured if f.rows is None else f.rows], f.statistic)
                for f in self.figures
            ]
        )
        if not (values_ms > 0).all():
            raise InputError("it gives a TPOT, which outputs of one token do not have. Correct output_tokens.")
        return values_ms


MAX_FITTED_CASES = 48
# Repeats of a benchmark report slightly different mean lengths and rates.
_REPEAT_TOLERANCE = 0.02


class _Load(NamedTuple):
    setting: object
    # The mixes as written; None for a run.
    mixes: object
    rate_per_s: float
    mean_tokens: tuple[float, ...]


def load_numbers(cases: Sequence[Case]) -> list[int]:
    """For each case, the index of the first with the same load. Predicting a repeat is no test of a fit."""
    firsts: dict[int, _Load] = {}
    numbers = []
    for index, load in enumerate(map(_load, cases)):
        number = next((number for number, first in firsts.items() if _repeats(load, first)), index)
        firsts.setdefault(number, load)
        numbers.append(number)
    return numbers


def split_for_fit(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Those to fit, from the lightest load to the heaviest; and those at other loads, to test on."""
    if len(cases) <= MAX_FITTED_CASES:
        return list(cases), []
    numbers, indexes = load_numbers(cases), range(len(cases))
    order = sorted(indexes, key=lambda index: (_weight(cases[numbers[index]]), numbers[index]))
    chosen = {order[round(place)] for place in np.linspace(0, len(order) - 1, MAX_FITTED_CASES - 1)}
    # Or the fit could infer a cache too small for it.
    chosen.add(max(indexes, key=lambda index: cases[index].traffic.longest_request_tokens))
    fitted_loads = {numbers[index] for index in chosen}
    return [cases[i] for i in sorted(chosen)], [cases[i] for i in indexes if numbers[i] not in fitted_loads]


def _load(case: Case) -> _Load:
    scenario, traffic = case.scenario, case.traffic
    workload, trace = scenario.workload, traffic.trace
    return _Load(
        setting=(traffic.clients, workload.arrival, workload.burstiness, scenario.fleet, scenario.server),
        mixes=None if workload.trace else (workload.prompt_tokens, workload.output_tokens, workload.classes),
        rate_per_s=traffic.rate_per_s or 0.0,
        mean_tokens=(float(trace.prompt_tokens.mean()), float(trace.output_tokens.mean())),
    )


def _repeats(load: _Load, first: _Load) -> bool:
    if load.setting != first.setting or not _is_near(load.rate_per_s, first.rate_per_s):
        return False
    is_same_mix = load.mixes is not None and load.mixes == first.mixes
    return is_same_mix or all(map(_is_near, load.mean_tokens, first.mean_tokens))


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_REPEAT_TOLERANCE)


def _weight(case: Case) -> tuple[float, ...]:
    load = _load(case)
    return load.rate_per_s, case.traffic.clients or 0, *load.mean_tokens
