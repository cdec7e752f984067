"""The small languages of schedules, autoscaling targets, failures and hourly rates."""

import math
from itertools import pairwise
from typing import NamedTuple

from fleetfit.errors import InputError, unknown_name
from fleetfit.limits import MAX_REPLICAS
from fleetfit.units import NS_PER_S, parse_duration_ns

SCALING_METRICS = ("queue", "concurrency", "kv-use")
_POOLS = ("prefill", "decode")
_MAX_HOURS = 24 * 366
_MAX_RATE = 10**7


class Failure(NamedTuple):
    time_ns: int
    # None is the last pool.
    pool: str | None
    replica: int


def parse_schedule(text: str) -> tuple[tuple[int, int], ...]:
    """Read `1h=4,2h=2` into (time, replicas)."""
    orders = []
    for part in text.split(","):
        time, _, count = part.partition("=")
        replicas = _whole(count)
        if not replicas:
            raise InputError(f"{part!r} is not an order. Write a time and 1 to {MAX_REPLICAS:,} replicas, as in 1h=4.")
        orders.append((parse_duration_ns(time.strip()), replicas))
    if any(later[0] <= earlier[0] for earlier, later in pairwise(orders)):
        raise InputError(f"the times of {text!r} do not rise. Put them in order, each once.")
    return tuple(orders)


def format_schedule(orders: list[tuple[int, int]]) -> str | None:
    return ",".join(f"{format_time(time_ns)}={replicas}" for time_ns, replicas in orders) or None


def format_time(time_ns: int) -> str:
    """Exactly, in the largest whole unit."""
    units = (("h", 3_600 * NS_PER_S), ("m", 60 * NS_PER_S), ("s", NS_PER_S), ("ms", 10**6), ("ns", 1))
    return next(f"{time_ns // size}{unit}" for unit, size in units if time_ns % size == 0)


def parse_scaling_target(text: str) -> tuple[str, float]:
    """Read `concurrency=40` or `kv-use=0.6`."""
    metric, _, number = (part.strip() for part in text.partition("="))
    if metric not in SCALING_METRICS:
        raise unknown_name("metric", metric, SCALING_METRICS)
    most = 1 if metric == "kv-use" else 10**6
    if not 0.001 <= (target := _number(number)) <= most:
        raise InputError(f"{text!r} needs a target for each replica, from 0.001 to {most:,}, as in {metric}=0.5.")
    return metric, target


def parse_failure(text: str) -> Failure:
    """Read `10m`, `10m:2` or `10m:prefill:2`."""
    time, *rest = (part.strip() for part in text.split(":"))
    pool = rest.pop(0) if rest and rest[0] in _POOLS else None
    replica = _whole(rest[0]) if rest else 0
    if len(rest) > 1 or replica is None:
        raise InputError(f"{text!r} is not a failure. Write its time, then any pool and replica: 10m or 10m:prefill:2.")
    return Failure(parse_duration_ns(time), pool, replica)


def parse_hourly_rates(text: str) -> tuple[float, ...]:
    rates = tuple(_number(part) for part in text.replace(",", " ").split())
    if not (
        0 < len(rates) <= _MAX_HOURS
        and all(0 <= rate <= _MAX_RATE for rate in rates)
        and sum(rates) / len(rates) >= 1e-4
    ):
        raise InputError(
            f"{text[:60]!r} is not a list of rates. Give requests a second for each hour, "
            "up to a year and not all 0, as in 2,1.5,8."
        )
    return rates


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _whole(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 9 and int(text) <= MAX_REPLICAS else None
