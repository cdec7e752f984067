"""Replicas that come and go."""

from typing import Annotated

from msgspec import Struct

from fleetfit.errors import InputError
from fleetfit.scenario.languages.scaling_rules import parse_failure, parse_scaling_target, parse_schedule
from fleetfit.scenario.settings.about import REPLICAS, about, each, positive_duration
from fleetfit.units import NS_PER_S, parse_duration_ns


def _period(text: str) -> None:
    if parse_duration_ns(text) < NS_PER_S:
        raise InputError(f"{text!r} is too short. Use 1s or more.")


class Scaling(Struct, frozen=True, kw_only=True):
    """Times count from 0 on the trace's clock. The fleet's replica counts are those that it starts with."""

    by: Annotated[
        str | None,
        about("TIME", "Have `plan` size the fleet anew for each period of this length.", check=positive_duration),
    ] = None
    schedule: Annotated[
        str | None, about("ORDERS", "Resize the last pool at set times: 1h=4,2h=2.", check=parse_schedule)
    ] = None
    prefill_schedule: Annotated[
        str | None, about("ORDERS", "--schedule of the prefill pool.", check=parse_schedule)
    ] = None
    autoscale: Annotated[
        str | None,
        about(
            "METRIC=N",
            "Track a target for each replica: queue=4, concurrency=40 or kv-use=0.6.",
            check=parse_scaling_target,
        ),
    ] = None
    prefill_autoscale: Annotated[
        str | None, about("METRIC=N", "--autoscale of the prefill pool, where it differs.", check=parse_scaling_target)
    ] = None
    autoscale_period: Annotated[str, about("TIME", "How often the autoscaler looks.", check=_period)] = "15s"
    cooldown: Annotated[
        str, about("TIME", "How long the need must stay low before it shrinks a pool.", check=parse_duration_ns)
    ] = "5m"
    min_replicas: Annotated[int, about("N", "The fewest that it keeps in a pool.", check=REPLICAS)] = 1
    max_replicas: Annotated[
        int | None, about("N", "The most. Default: 64, or four times the first count if more.", check=REPLICAS)
    ] = None
    cold_start: Annotated[str, about("TIME", "From ordering a replica until it serves.", check=parse_duration_ns)] = (
        "3m"
    )
    fail: Annotated[
        tuple[str, ...],
        about(
            "WHEN",
            "A replica dies: 10m, or 10m:2 or 10m:prefill:2 to say which. Repeatable.",
            check=each(parse_failure),
        ),
    ] = ()
    replace_failed: Annotated[bool, about("", "Order a new replica at once for each that dies.")] = False
