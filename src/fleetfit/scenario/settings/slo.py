"""What counts as fast enough."""

from typing import Annotated

from msgspec import Struct

from fleetfit.scenario.languages.slo import parse_limit
from fleetfit.scenario.settings.about import about, between, each, positive_duration


class Slo(Struct, frozen=True, kw_only=True):
    """The latency target."""

    limits: Annotated[
        tuple[str, ...],
        about(
            "LIMIT",
            "A limit such as 'ttft.p99<=500ms' or 'interactive:e2e.mean<=2s', on ttft, tpot, itl, e2e or session. "
            "Repeatable.",
            check=each(parse_limit),
            name="slo",
        ),
    ] = ()
    window: Annotated[
        str | None,
        about(
            "TIME",
            "Hold the limits in every window of this length.",
            check=positive_duration,
            name="slo_window",
        ),
    ] = None
    min_headroom: Annotated[
        float, about("X", "Hold the limits at this multiple of the load too.", check=between(1, 100))
    ] = 1.0
    max_rejected: Annotated[
        float | None,
        about("F", "Allow this share to go unserved, and hold the limits for the rest.", check=between(0, 1)),
    ] = None
    spare: Annotated[
        int, about("N", "Hold the limits with this many replicas of any one pool gone.", check=between(0, 1_000))
    ] = 0
