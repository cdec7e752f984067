"""Traffic as columns. From a workload's settings, a finite trace is read or generated, then cut and scaled."""

import numpy as np
from msgspec.structs import replace

from fleetfit.errors import MAX_REQUESTS, InputError
from fleetfit.scenario.objects import TraceSource, trace_name
from fleetfit.scenario.settings import TraceReading, Workload
from fleetfit.units import NS_PER_S, parse_duration_ns
from fleetfit.workload.generate import ArrivalClock, TrafficGenerator
from fleetfit.workload.scale import scale_trace, scaled_count
from fleetfit.workload.trace import Labels, Trace, concatenate
from fleetfit.workload.write import write_trace

__all__ = [
    "Labels",
    "Trace",
    "TrafficGenerator",
    "base_trace",
    "concatenate",
    "finite_trace",
    "read_trace",
    "scale_trace",
    "write_trace",
]

_SYNTHETIC_ONLY = ("rate", "arrival", "burstiness", "prompt_tokens", "output_tokens", "long_fraction", "classes")
_ARRIVALS_PER_CHUNK = 16_384


def read_trace(source: TraceSource, settings: TraceReading | None = None) -> Trace:
    """Read a log or metrics. A log's row is a request, is counted in `Trace.reading`, or raises `InputError`."""
    # The reader imports Polars, which synthetic traffic does not need.
    from fleetfit.workload.metrics import read_traffic

    return read_traffic(trace_name(source), settings or TraceReading())


def finite_trace(workload: Workload) -> Trace:
    """Return the workload's file, cut and scaled, or its synthetic stream up to `count` or `duration`."""
    if workload.trace is not None:
        return scale_trace(base_trace(workload), workload)
    return TrafficGenerator(workload).take(_synthetic_count(workload), exact_shares=workload.exact_shares)


def base_trace(workload: Workload) -> Trace:
    """Return the traffic before scaling. A file is cut by `count`, and by `duration` from its first arrival."""
    if workload.trace is None:
        return finite_trace(replace(workload, load_scale=1.0, time_scale=1.0))
    trace = read_trace(workload.trace, workload)
    count = min(len(trace), workload.count or len(trace))
    if workload.duration is not None:
        end_ns = trace.arrival_ns[0] + parse_duration_ns(workload.duration)
        count = min(count, int(np.searchsorted(trace.arrival_ns, end_ns)))
    if count < len(trace):
        trace = trace.take(slice(count)).noting(f"Cut to the first {count:,} of {len(trace):,} requests.")
    defaults = Workload()
    if unused := [name for name in _SYNTHETIC_ONLY if getattr(workload, name) != getattr(defaults, name)]:
        trace = trace.noting(f"These settings do not apply to a recorded trace: {', '.join(unused)}.")
    return trace


def _synthetic_count(workload: Workload) -> int:
    """Return how many sessions to generate."""
    if workload.duration is None:
        if workload.count is None:
            raise InputError("synthetic traffic needs an end. Give --count, or --rate and --duration.")
        return workload.count if workload.rate is None else scaled_count(workload.count, workload.load_scale)
    if workload.rate is None:
        raise InputError("--duration needs arrival times. Give --rate or a trace, or use --count instead.")

    duration_ns = parse_duration_ns(workload.duration)
    too_many = InputError(
        f"--duration {workload.duration} at this rate makes over {MAX_REQUESTS:,} requests. "
        "Shorten it, or lower --rate."
    )
    limit = MAX_REQUESTS + 1
    if workload.count is not None:
        limit = min(limit, max(1, round(workload.count * workload.load_scale)))
    if min(limit, workload.rate * workload.load_scale * duration_ns / NS_PER_S) > MAX_REQUESTS:
        raise too_many
    # They are counted before time is compressed, so that rounding cannot move a request across the end.
    clock, count, in_time = ArrivalClock(replace(workload, time_scale=1.0)), 0, _ARRIVALS_PER_CHUNK
    while count < limit and in_time == _ARRIVALS_PER_CHUNK:
        in_time = int(np.searchsorted(clock.take_ns(_ARRIVALS_PER_CHUNK), duration_ns))
        count = min(count + in_time, limit)
    if count > MAX_REQUESTS:
        raise too_many
    if count == 0:
        raise InputError(f"no request arrives within --duration {workload.duration}. Raise it or --rate.")
    return count
