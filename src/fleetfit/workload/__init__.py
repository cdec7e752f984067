"""Traffic as columns: read from a file or generated, then cut and scaled."""

from fleetfit.workload.generate import TrafficGenerator
from fleetfit.workload.scale import scale_trace
from fleetfit.workload.sources import base_trace, finite_trace, read_trace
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
