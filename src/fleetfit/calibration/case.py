"""A case is one measurement beside the scenario that should reproduce it.

The two are compared on figures, such as the mean TTFT of a load. `Case.predict` simulates each figure on a fleet.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
from msgspec import structs

from fleetfit.analysis.run_log import RunLog
from fleetfit.calibration.measurements import LoadPoint, Measurement, RequestRun, statistic_of
from fleetfit.calibration.results import METRICS, Comparison
from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import CostConstants, EngineDefaults, Gpu, Profile, front_end_delay, step_cost
from fleetfit.hardware.roofline import compile_delay_s
from fleetfit.scenario.settings import Scenario, Slo
from fleetfit.simulation.finite import first_measured
from fleetfit.simulation.fleet import Fleet
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import MS_PER_S, NS_PER_MS, NS_PER_S
from fleetfit.workload.trace import Floats, Integers

# A summary does not say which lengths were drawn, so a short load is averaged over several random draws.
_ENOUGH_REQUESTS, _MAX_DRAWS = 320, 6
# A closed loop that is cut short keeps at least this many requests per client.
_MIN_REQUESTS_PER_CLIENT = 4
_RAISED_MEMORY_SHARE = 0.95
# Outputs that vary by this share either way soon put clients out of step.
_DRIFT_SHARE = 0.1
# Repeats of a benchmark report slightly different mean lengths and rates.
_REPEAT_TOLERANCE = 0.02
# One request's latency is noisy, because where it arrives within a step is chance. The mean of a few is not.
_GROUP_REQUESTS = 4
_MAX_PERIODS, _MAX_LENGTH_BINS = 15, 3
# Metrics tell requests apart only by time, and a mean over a few of their periods is what can be predicted.
_GROUP_PERIODS, _MAX_METRICS_GROUPS = 4, 3

ConstantsFor = Callable[[Gpu, EngineDefaults], CostConstants]

_step_cost = lru_cache(maxsize=1_024)(step_cost)


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One measured statistic of one metric."""

    # The name of the load, the run or the group of a run's requests.
    point: str
    metric: str
    statistic: str
    measured_ms: float
    # Whether it stands for its metric at this point, which the mean does, or else the median.
    is_primary: bool
    # The requests that it covers, if it comes from a run.
    rows: Integers | None = None
    # The figures of one period of a run share a queue, so they are left out of a fit together.
    period: int = 0

    @property
    def requests(self) -> Integers | slice:
        """An index that picks its requests from an array with one value per request."""
        return slice(None) if self.rows is None else self.rows

    def compare(self, predicted_ms: float, range_ms: tuple[float, float] | None = None) -> Comparison:
        return Comparison(
            point=self.point,
            metric=self.metric,
            statistic=self.statistic,
            measured_ms=self.measured_ms,
            predicted_ms=float(predicted_ms),
            error_percent=100 * (float(predicted_ms) / self.measured_ms - 1),
            range_ms=range_ms,
        )


class Assumptions(NamedTuple):
    """What is guessed of a benchmark's closed loop."""

    # The opening requests wait this long for kernels to compile.
    compile_s: float = 0
    # The clients may or may not have stayed in step, so the prediction lies halfway between the two.
    may_drift: bool = False

    def notes(self) -> Iterator[str]:
        if self.compile_s:
            yield (
                "A load that names its source is taken to have had a fresh server, so the opening requests wait "
                "while it compiles kernels. If it had been warmed up, give --warmup 0s."
            )
        if self.may_drift:
            yield (
                "With nominal lengths and no token budget, clients may or may not stay in step, and the prediction "
                "lies between the two. Give the real lengths, or max_num_batched_tokens."
            )


_NOTHING = Assumptions()


class Case:
    def __init__(self, measurement: Measurement, scenario: Scenario, *, in_groups: bool = False) -> None:
        """With `in_groups`, a run has figures for each small group of its requests, and none for the whole."""
        self.measurement = measurement
        self.scenario = scenario
        if isinstance(measurement, LoadPoint):
            self.traffic = Traffic(scenario.workload)
            self.figures = load_figures(measurement)
        else:
            self.traffic = Traffic(scenario.workload, measurement.trace)
            first_row = first_measured(measurement.trace.arrival_ns, self.traffic)
            self.figures = (_group_figures if in_groups else _run_figures)(measurement, first_row)
        if not self.figures:
            raise InputError("there is no TTFT, TPOT or end-to-end time to compare with. Add one.")
        self.measured_ms = np.array([figure.measured_ms for figure in self.figures])
        self._fleets: dict[object, Fleet] = {}
        self._predictions: dict[tuple[FleetSpec, Traffic | None, Assumptions], Floats] = {}
        self._short_traffic: dict[int, Traffic] = {}

    def resolve(self, profile: Profile | None) -> tuple[Fleet, list[str]]:
        """Resolve the fleet, and return it with a note if its share of GPU memory had to be raised.

        The real server served these requests. So if the default share cannot hold one, the real share was larger.
        """
        with suppress(DoesNotFitError):
            fleet = resolve_fleet(self.scenario, self.traffic, profile, has_run=True)
            longest_tokens = self.traffic.longest_request_tokens
            if not any(pool.length_lowered and pool.spec.max_model_len < longest_tokens for pool in fleet.pools):
                return fleet, []
        server, notes = self.scenario.server, []
        if server.gpu_memory_utilization is None and server.kv_tokens is None:
            server = structs.replace(server, gpu_memory_utilization=_RAISED_MEMORY_SHARE)
            notes.append(
                f"The requests do not fit at the default --gpu-memory-utilization, so it is {_RAISED_MEMORY_SHARE}."
            )
        return resolve_fleet(structs.replace(self.scenario, server=server), self.traffic, profile, has_run=True), notes

    def fleet_of(self, profile: Profile) -> Fleet:
        """Resolve the fleet only once for profiles that differ only in constants. It has those of the first."""
        if (key := (profile.hardware, profile.server)) not in self._fleets:
            self._fleets[key], _ = self.resolve(profile)
        return self._fleets[key]

    def fleet_spec(self, profile: Profile) -> FleetSpec:
        return self.with_constants(self.fleet_of(profile), profile.constants_for)

    def with_constants(self, fleet: Fleet, constants_for: ConstantsFor) -> FleetSpec:
        """Return what the engine runs, with other step costs and another front end."""
        timed = [(pool.spec, pool.deployment) for pool in fleet.pools if pool.deployment]
        if not timed:
            return fleet.spec
        constants = [constants_for(deployment.gpu, deployment.engine) for _, deployment in timed]
        pools = (replace(spec, cost=_step_cost(each, own)) for (spec, each), own in zip(timed, constants, strict=True))
        front_end = fleet.spec.front_end
        if self.scenario.hardware.front_end is None:
            front_end = front_end_delay(constants[0], is_disaggregated=fleet.is_disaggregated)
        return replace(fleet.spec, pools=tuple(pools), front_end=front_end)

    def assumptions(self, fleet: Fleet, constants_for: ConstantsFor) -> Assumptions:
        """Guess how a benchmark's closed loop went, where it does not say."""
        pool, load = fleet.prefill_pool, self.measurement
        if not isinstance(load, LoadPoint) or not self.traffic.closed_loop or not pool.deployment:
            return _NOTHING
        # Published collections start a server for each load. A user's own benchmark usually finds it warm.
        timed, is_fresh = pool.deployment, load.is_published and self.scenario.workload.warmup is None
        # A small token budget also puts clients out of step, unless decodes wait for every prefill.
        is_open = self.scenario.server.max_num_batched_tokens is None and not pool.spec.prefill_first
        is_nominal = "nominal" in load.tags.get("length_distribution", "").lower()
        return Assumptions(
            compile_s=is_fresh * compile_delay_s(timed, constants_for(timed.gpu, timed.engine)),
            may_drift=is_nominal and is_open and not fleet.profile and self.is_in_lockstep,
        )

    def predict(self, fleet: FleetSpec, max_requests: int | None = None, assumed: Assumptions = _NOTHING) -> Floats:
        """Predict each figure in ms. With `max_requests`, a long load is cut to about that many, which is quicker.

        Raises `InputError` if this fleet would refuse requests that the real one served.
        """
        short = None if max_requests is None else self._shortened(max_requests)
        if (key := (fleet, short, assumed)) not in self._predictions:
            draws = self._draws if short is None else [short]
            figures_ms = np.mean([self._figures_ms(fleet, each, assumed.compile_s) for each in draws], axis=0)
            if assumed.may_drift:
                figures_ms = np.sqrt(figures_ms * self._figures_ms(fleet, self._drifting, assumed.compile_s))
            self._predictions[key] = figures_ms
        return self._predictions[key]

    def predict_under(self, profile: Profile, max_requests: int | None = None) -> Floats:
        return self.predict(self.fleet_spec(profile), max_requests, self.assumed_under(profile))

    def assumed_under(self, profile: Profile) -> Assumptions:
        return self.assumptions(self.fleet_of(profile), profile.constants_for)

    def run(self, fleet: FleetSpec, traffic: Traffic | None = None) -> RunLog:
        traffic = traffic or self.traffic
        if traffic.endless:
            simulator = Simulator.of(structs.replace(self.scenario, slo=Slo()), traffic=traffic)
            return simulator.run(fleet).measurement.log
        return run_trace(traffic.drive(fleet), traffic.trace)

    @property
    def is_in_lockstep(self) -> bool:
        """Whether simulated clients would stay in step, because each sends many requests of one output length.

        A mean length becomes the two nearest whole lengths, so a spread of one token counts as none.
        """
        traffic = self.traffic
        is_looping = traffic.closed_loop and 1 < (traffic.clients or 0) < len(traffic.trace)
        return is_looping and bool(np.ptp(traffic.trace.output_tokens) <= 1)

    @cached_property
    def mean_tokens(self) -> tuple[float, float]:
        """The mean lengths of the prompts and of the outputs."""
        return float(self.traffic.trace.prompt_tokens.mean()), float(self.traffic.trace.output_tokens.mean())

    def repeats(self, other: "Case") -> bool:
        """Whether the two put the same load on the same fleet."""
        is_near = partial(math.isclose, rel_tol=_REPEAT_TOLERANCE)
        if self._setup != other._setup or not is_near(self.traffic.rate_per_s or 0, other.traffic.rate_per_s or 0):
            return False
        mixes = [
            (workload.prompt_tokens, workload.output_tokens, workload.classes)
            for workload in (self.scenario.workload, other.scenario.workload)
            if not workload.trace
        ]
        return (len(mixes) == 2 and mixes[0] == mixes[1]) or all(map(is_near, self.mean_tokens, other.mean_tokens))

    @property
    def _setup(self) -> object:
        workload = self.scenario.workload
        return self.traffic.clients, workload.arrival, workload.burstiness, self.scenario.fleet, self.scenario.server

    @cached_property
    def _draws(self) -> list[Traffic]:
        workload, trace = self.scenario.workload, self.traffic.trace
        is_random = np.ptp(trace.prompt_tokens) or np.ptp(trace.output_tokens) or np.ptp(trace.arrival_ns)
        draws = min(_MAX_DRAWS, math.ceil(_ENOUGH_REQUESTS / len(trace))) if is_random and not workload.trace else 1
        others = (structs.replace(workload, seed=(workload.seed + draw) % 2**63) for draw in range(1, draws))
        return [self.traffic, *map(Traffic, others)]

    @cached_property
    def _drifting(self) -> Traffic:
        """The load with outputs that vary a little about their mean."""
        mean = self.mean_tokens[1]
        spread = f"{math.ceil(mean * (1 - _DRIFT_SHARE))}..{math.floor(mean * (1 + _DRIFT_SHARE))}"
        return Traffic(structs.replace(self.scenario.workload, output_tokens=spread if mean >= 20 else f"{mean:.0f}"))

    def _shortened(self, max_requests: int) -> Traffic | None:
        """Return the load with fewer requests, or None if it is short already or cannot be cut."""
        workload = self.scenario.workload
        count = max(max_requests, _MIN_REQUESTS_PER_CLIENT * (workload.concurrency or 0))
        if workload.trace or workload.warmup or self.traffic.endless or len(self.traffic.trace) <= count:
            return None
        if count not in self._short_traffic:
            self._short_traffic[count] = Traffic(structs.replace(workload, count=count, duration=None))
        return self._short_traffic[count]

    def _figures_ms(self, fleet: FleetSpec, traffic: Traffic, compile_s: float) -> Floats:
        log = self.run(fleet, traffic)
        if cut := np.count_nonzero(log.generated_tokens < log.trace.output_tokens):
            raise InputError(
                f"{cut:,} requests would be refused or cut short, being longer than --max-model-len or the KV cache. "
                "Give the server's own --max-model-len, --kv-tokens or --gpu-memory-utilization."
            )
        measured = slice(first_measured(log.arrival_ns, traffic) if traffic.warmup_ns else 0, None)
        latencies_ms = {metric: log.latency_ns(metric) / NS_PER_MS for metric in {f.metric for f in self.figures}}
        # In a closed loop, a wait at the start only shifts all that follows.
        for metric in latencies_ms.keys() & {"ttft", "e2e"}:
            latencies_ms[metric][: traffic.clients] += compile_s * MS_PER_S
        samples_ms = (latencies_ms[f.metric][measured if f.rows is None else f.rows] for f in self.figures)
        values_ms = np.array([statistic_of(ms, f.statistic) for ms, f in zip(samples_ms, self.figures, strict=True)])
        if not (values_ms > 0).all():
            raise InputError("it gives a TPOT, which outputs of one token do not have. Correct output_tokens.")
        return values_ms


def load_numbers(cases: Sequence[Case]) -> list[int]:
    """Give each case the index of the first case with the same load. Predicting a repeat does not test a fit."""
    firsts: dict[int, Case] = {}
    numbers = []
    for index, case in enumerate(cases):
        number = next((number for number, first in firsts.items() if case.repeats(first)), index)
        firsts.setdefault(number, case)
        numbers.append(number)
    return numbers


def lockstep_warnings(origins: Sequence[str]) -> list[str]:
    """Warn of the cases from these places, for which `is_in_lockstep` holds."""
    if not origins:
        return []
    which = origins[0] if len(origins) == 1 else f"{origins[0]} and {len(origins) - 1:,} more"
    return [
        f"{which}: a closed loop with fixed or mean-only lengths. Simulated clients then stay in step, where real ones "
        "drift apart, so TTFT may be far off. If the lengths varied, give the real mix, such as 819..1024, "
        "in a table of loads or as a file of single requests."
    ]


def load_figures(load: LoadPoint) -> list[Figure]:
    """Mean ITL stands in for a missing mean TPOT, from which it differs only in its weights. Its percentiles do not."""
    latencies_ms = dict(load.latencies_ms)
    if ("itl", "mean") in latencies_ms:
        latencies_ms.setdefault(("tpot", "mean"), latencies_ms["itl", "mean"])
    return [
        Figure(
            point=load.origin,
            metric=metric,
            statistic=statistic,
            measured_ms=value_ms,
            is_primary=statistic == ("mean" if (metric, "mean") in latencies_ms else "p50"),
        )
        for (metric, statistic), value_ms in latencies_ms.items()
        if metric in METRICS
    ]


def _run_figures(run: RequestRun, first_row: int) -> list[Figure]:
    rows = np.arange(first_row, len(run.trace))
    statistics = ("mean",) if run.period_ns else ("mean", "p50", "p99")
    return [figure for statistic in statistics for figure in _figures(run, rows, run.origin, statistic)]


def _group_figures(run: RequestRun, first_row: int) -> list[Figure]:
    """Take means over requests of similar arrival time and prompt length, which is what tells the costs apart."""
    if not (rows := first_row + np.flatnonzero(run.is_measured[first_row:])).size:
        return []
    groups = max(1, len(rows) // _GROUP_REQUESTS)
    bins = min(_MAX_LENGTH_BINS, max(1, groups // 4))
    if run.period_ns:
        spanned = int(np.ptp(run.trace.arrival_ns[rows])) // run.period_ns
        groups, bins = max(1, min(groups, spanned // _GROUP_PERIODS, _MAX_METRICS_GROUPS)), 1
    figures = []
    for period, together in enumerate(np.array_split(rows, min(_MAX_PERIODS, groups // bins))):
        start_s, end_s = run.trace.arrival_ns[together[[0, -1]]] / NS_PER_S
        by_length = together[np.argsort(run.trace.prompt_tokens[together], kind="stable")]
        for group in np.array_split(by_length, bins):
            shortest, longest = run.trace.prompt_tokens[group[[0, -1]]]
            point = f"{run.origin}, {start_s:.4g} to {end_s:.4g} s, prompts of {shortest:,} to {longest:,}"
            figures += _figures(run, group, point, "mean", period)
    return figures


def _figures(run: RequestRun, rows: Integers, point: str, statistic: str, period: int = 0) -> list[Figure]:
    """Return one statistic of each metric that was measured for these requests."""
    return [
        Figure(
            point=point,
            metric=metric,
            statistic=statistic,
            measured_ms=value_ms,
            is_primary=statistic == "mean",
            rows=rows[~np.isnan(values_ms)],
            period=period,
        )
        for metric, values_ms in run.by_metric_ms(rows).items()
        if (value_ms := statistic_of(values_ms, statistic)) > 0 and not (run.period_ns and metric == "e2e")
    ]
