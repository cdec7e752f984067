"""One measurement, and what the simulator predicts for it."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from msgspec import structs

from fleetfit.analysis.intervals import Floats
from fleetfit.analysis.run_log import RunLog
from fleetfit.calibration.figures import Figure, group_figures, load_figures, run_figures, statistic_of
from fleetfit.calibration.formats.measured import LoadPoint, Measured
from fleetfit.engine import FleetSpec
from fleetfit.errors import DoesNotFitError, InputError
from fleetfit.hardware import CostConstants, Profile, front_end_delay, step_cost
from fleetfit.scenario.settings import Scenario, Slo
from fleetfit.simulation.finite import first_measured
from fleetfit.simulation.resolving.fleet_setup import FleetSetup, set_up_fleet
from fleetfit.simulation.resolving.pools import PoolSetup
from fleetfit.simulation.run import run_trace
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_MS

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
