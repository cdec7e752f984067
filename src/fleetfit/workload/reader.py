"""Reads a trace from the files that people have. The work is done in `reading`, which is slow to import."""

from fleetfit.scenario.languages.trace_names import TraceSource, trace_name
from fleetfit.scenario.settings import TraceReading
from fleetfit.workload.trace import Trace


def read_trace(source: TraceSource, settings: TraceReading | None = None) -> Trace:
    """Every row is a request, is counted in `Trace.reading`, or raises `InputError`."""
    from fleetfit.workload.reading.small_files import read_small_clean

    name, settings = trace_name(source), settings or TraceReading()
    if (trace := read_small_clean(name, settings)) is not None:
        return trace
    from fleetfit.workload.reading.assembling import Assembly
    from fleetfit.workload.reading.logs import Logs

    return Assembly(Logs(name, settings)).trace()
