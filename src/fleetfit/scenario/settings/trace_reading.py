"""Which trace to read, and how."""

from typing import Annotated

from msgspec import Struct

from fleetfit.limits import MAX_REQUESTS
from fleetfit.scenario.settings.about import about, between, positive_duration


class TraceReading(Struct, frozen=True, kw_only=True):
    """The part of a workload that decides what is read. Two workloads that agree on it share one trace."""

    trace: Annotated[str | None, about("TRACE", "A traffic log: native CSV, Azure CSV or Mooncake JSONL.")] = None
    count: Annotated[int | None, about("N", "Stop after this many requests.", check=between(1, MAX_REQUESTS))] = None
    duration: Annotated[str | None, about("TIME", "Stop arrivals after this long.", check=positive_duration)] = None
