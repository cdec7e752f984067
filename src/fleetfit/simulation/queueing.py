"""Queueing theory for a prefill pool, beside what the simulation found.

The formulas are for c servers behind one first-come queue with Poisson arrivals. A `load` is in erlangs.
"""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from fleetfit.analysis.run_log import Measurement
from fleetfit.engine import UNLIMITED, FleetSpec, PoolSpec
from fleetfit.scenario.settings import Workload
from fleetfit.simulation.run import run_alone, with_free_decode
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_MS, PS_PER_NS
from fleetfit.workload import Trace

_MAX_LENGTHS_TIMED = 20_000
_STAFFING_LOADS = (2, 4, 10)


class PrefillQueue(Struct, frozen=True, kw_only=True):
    """A formula whose assumptions fail is None, and `withheld` says why."""

    simulated_wait_probability: float
    simulated_mean_wait_ms: float
    withheld: str | None = None
    service_ms: float | None = None
    # The squared coefficient of variation: 0 for constant service times, 1 for exponential ones.
    service_scv: float | None = None
    load_erlangs: float | None = None
    utilization: float | None = None
    capacity_per_s: float | None = None
    erlang_c_wait_probability: float | None = None
    erlang_c_mean_wait_ms: float | None = None
    corrected_mean_wait_ms: float | None = None
    beta: float | None = None
    halfin_whitt_wait_probability: float | None = None
    # For each multiple of the load, these replicas keep this beta.
    staffing: dict[str, int] | None = None


def prefill_queue(spec: FleetSpec, traffic: Traffic, measurement: Measurement) -> PrefillQueue | None:
    """Return None for a colocated fleet, or when nothing was served."""
    served = ~measurement.rejected
    if not spec.is_disaggregated or not served.any():
        return None
    log, pool = measurement.log, spec.prefill_pool
    prompts = log.trace.prompt_tokens[measurement.rows][served]
    front_end_ns = spec.front_end.latency_ns + prompts.astype(np.int64) * spec.front_end.token_ps // PS_PER_NS
    waits_ns = log.latency_ns("queue", measurement.rows)[served] - front_end_ns
    figures = PrefillQueue(
        simulated_wait_probability=float((waits_ns > 0).mean()),
        simulated_mean_wait_ms=float(waits_ns.mean()) / NS_PER_MS,
    )
    if pool.max_num_seqs * pool.dp > 1:
        return structs.replace(figures, withheld="a replica batches several prompts, so it is not one server")
    if log.trace.tells_of_reuse:
        return structs.replace(figures, withheld="a prefill's time depends on what is cached")
    if traffic.has_calls or spec.gateway or spec.retry.timeout_ns or pool.scaling:
        return structs.replace(figures, withheld="arrivals or replicas depend on how the fleet does")
    offered_per_s = traffic.rate_per_s
    if offered_per_s is None:
        return structs.replace(figures, withheld="there is no arrival rate")
    service_ms, scv = _service_time(pool, prompts)
    load = offered_per_s * float(served.mean()) * service_ms / 1e3
    figures = structs.replace(
        figures,
        service_ms=service_ms,
        service_scv=scv,
        load_erlangs=load,
        utilization=load / pool.replicas,
        capacity_per_s=pool.replicas / service_ms * 1e3,
        withheld=_broken_assumption(spec, traffic.workload, load, int(prompts.max())),
    )
    if figures.withheld:
        return figures
    beta = spare_beta(pool.replicas, load)
    return structs.replace(
        figures,
        erlang_c_wait_probability=erlang_c(pool.replicas, load),
        erlang_c_mean_wait_ms=mean_wait(pool.replicas, load, service_ms),
        corrected_mean_wait_ms=mean_wait(pool.replicas, load, service_ms, scv),
        beta=beta,
        halfin_whitt_wait_probability=halfin_whitt(beta),
        staffing={str(times): square_root_staffing(times * load, beta) for times in _STAFFING_LOADS},
    )


def _service_time(pool: PoolSpec, prompts: NDArray[np.int32]) -> tuple[float, float]:
    """Return the mean in ms and the squared coefficient of variation, from running each distinct length alone."""
    lengths, counts = np.unique(prompts, return_counts=True)
    if len(lengths) > _MAX_LENGTHS_TIMED:
        ranks = (np.arange(_MAX_LENGTHS_TIMED) + 0.5) * len(prompts) / _MAX_LENGTHS_TIMED
        lengths, counts = lengths[np.searchsorted(np.cumsum(counts), ranks)], np.ones(_MAX_LENGTHS_TIMED, np.int64)
    trace = Trace(
        arrival_ns=np.zeros(len(lengths), np.int64), prompt_tokens=lengths, output_tokens=np.ones_like(lengths)
    )
    times_ms = run_alone(with_free_decode(replace(pool, scheduler="fcfs")), trace).latency_ns("ttft") / NS_PER_MS
    mean_ms = float(np.average(times_ms, weights=counts))
    return mean_ms, float(np.average((times_ms / mean_ms - 1) ** 2, weights=counts))


def _broken_assumption(spec: FleetSpec, workload: Workload, load: float, longest_prompt: int) -> str | None:
    pool = spec.prefill_pool
    if load >= pool.replicas:
        return "the load is at or over capacity, so there is no steady state"
    if workload.trace or workload.arrival != "poisson" or workload.concurrency:
        return "arrivals are not known to be Poisson"
    if pool.replicas > 1 and pool.router != "shared-queue":
        return "each replica has its own queue; the formulas need --router shared-queue"
    if pool.scheduler != "fcfs":
        return "the queue is not first come, first served"
    if pool.blocks < UNLIMITED and pool.blocks * pool.block_size < 2 * longest_prompt:
        return "a prompt waiting for its transfer can keep the next one out of memory"
    return None


def erlang_c(servers: int, load: float) -> float:
    """Return the chance of waiting in M/M/c. The load must be below the number of servers."""
    blocking = 1.0
    # This is Erlang B's recurrence, which has no factorials to overflow.
    for count in range(1, servers + 1):
        blocking = load * blocking / (count + load * blocking)
    return blocking / (1 - load / servers * (1 - blocking))


def mean_wait(servers: int, load: float, service_time: float, service_scv: float = 1.0) -> float:
    """Return M/M/c's mean wait, scaled for the service time's squared coefficient of variation (Allen-Cunneen).

    It is exact for one server or exponential service, and in the unit of `service_time`.
    """
    return erlang_c(servers, load) * service_time / (servers - load) * (1 + service_scv) / 2


def spare_beta(servers: int, load: float) -> float:
    """Return the spare servers, in units of the load's square root."""
    return (servers - load) / math.sqrt(load)


def halfin_whitt(beta: float) -> float:
    """Return the chance of waiting that large pools with this beta tend to."""
    normal = NormalDist()
    return normal.pdf(beta) / (normal.pdf(beta) + beta * normal.cdf(beta))


def square_root_staffing(load: float, beta: float) -> int:
    return math.ceil(load + beta * math.sqrt(load) - 1e-9)
