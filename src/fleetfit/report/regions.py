"""A regional plan, on one screen."""

import math
from collections.abc import Iterator, Sequence

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.deploy.launch import by_title
from fleetfit.planning.regions.capacity import TRAVELLING
from fleetfit.planning.regions.results import Confirmation, RegionsResult, Route
from fleetfit.report import phrases
from fleetfit.report.launch import show_commands
from fleetfit.report.page import Page, Part, verdict_part
from fleetfit.report.readings import Reading
from fleetfit.units import format_count, format_ms, format_number

REPLAY_HEADER = ("pool", "hour", "replicas", "requests/s", "round trip", "tightest limit")

_BARS = "\N{MIDDLE DOT}" + "".join(chr(0x2581 + height) for height in range(8))
_PLAIN_BARS = " .:-=+*#@"
_MOST_BARS = 24
_LISTED_HOSTS = 4


def show_regions(page: Page, plan: RegionsResult) -> None:
    if not plan.regions:
        page.line(("No plan. ", "bold red"), shortfall(plan))
        for blocker in plan.blockers:
            page.line(f"  {blocker}")
        page.remarks(plan.warnings, plan.notes)
        return
    page.line((headline(plan), "bold green" if plan.verdict == "pass" else "bold red"))
    page.line(against_standalone(plan))
    if error := phrases.model_error(first_replay(plan).result):
        page.line(f"{error}, so ", (error_range(plan), "bold"))
    page.line(plan.reason)
    page.line((context(plan), "dim"))
    page.line()
    header = ["region", "pool", "GPUs", "reserved", "quota", "a month", "alone", "GPUs by hour"]
    page.table(header, _pool_rows(plan, _BARS if page.unicode else _PLAIN_BARS), left=(0, 1, 7))
    page.line()
    hosts = [[origin, served_by(plan.routes, origin)] for origin in dict.fromkeys(r.origin for r in plan.routes)]
    page.table(["users in", "are served in"], hosts, left=(0, 1))
    page.line()
    replays: list[list[Part]] = [
        [region.name, *replay_cells(replay), verdict_part(replay.verdict)]
        for region in plan.regions
        for replay in region.replays
    ]
    page.table(["replayed", *REPLAY_HEADER, ""], replays, left=(0, 1, 2, 6, 7))
    page.line()
    show_commands(page, launches(plan))
    page.remarks(plan.warnings, plan.notes)
    page.line((f"Assumed: {'; '.join(plan.assumptions)}.", "dim"))


def shortfall(plan: RegionsResult) -> str:
    """The reason for no plan, without its blockers."""
    return plan.reason.removesuffix(" ".join(plan.blockers)).strip()


def headline(plan: RegionsResult) -> str:
    used = format_count(sum(1 for region in plan.regions if region.gpus), "region")
    gpus = format_count(plan.peak_gpus or 0, "GPU")
    return (
        f"{phrases.dollars(plan.cost_per_month)} a month, for up to {gpus} in {used}"
        f"{', surviving the loss of any one' if plan.survive_region_loss else ''}"
    )


def against_standalone(plan: RegionsResult) -> str:
    cost, alone = plan.cost_per_month or 0, plan.standalone_cost_per_month
    if alone is None:
        unable = [region.name for region in plan.regions if region.standalone_cost_per_month is None]
        return f"Sizing each region alone is not possible: {', '.join(unable)} cannot do without the others."
    opening = f"Sizing each region alone{', which survives no loss,' if plan.survive_region_loss else ''} costs"
    if abs(alone - cost) < 0.5:
        return f"{opening} the same."
    # Large sums are shown in whole dollars, and the three must add up.
    difference = round(alone) - round(cost) if cost >= 1_000 else alone - cost
    change = f"{phrases.dollars(abs(difference))} ({abs(1 - cost / alone):.0%})"
    return f"{opening} {phrases.dollars(alone)}: this plan {'saves' if cost < alone else 'adds'} {change}."


def error_range(plan: RegionsResult) -> str:
    (low, high), (least, most) = plan.gpus_range, map(phrases.dollars, plan.cost_range_per_month)
    if high is None:
        return f"from about {low:,} GPUs and {least} a month to out of reach with this routing"
    gpus = f"still {format_count(high, 'GPU')}" if low == high else f"about {low:,} to {high:,} GPUs"
    return f"{gpus}, {least if least == most else f'{least} to {most}'} a month"


def context(plan: RegionsResult) -> str:
    return f"Serving {phrases.server(plan.scenario)} under {', '.join(plan.scenario.slo.limits)}, round trips included"


def first_replay(plan: RegionsResult) -> Confirmation:
    """Of those with the plan's own model error."""
    replays = (replay for region in plan.regions for replay in region.replays)
    return next(replay for replay in replays if replay.result.model_error == plan.model_error)


def served_by(routes: Sequence[Route], origin: str) -> str:
    own = sorted((route for route in routes if route.origin == origin), key=lambda route: -route.share)
    listed = [
        f"{route.region} {share_text(route.share)}"
        + (f" ({format_ms(route.round_trip_ms)})" if route.round_trip_ms else "")
        for route in own[:_LISTED_HOSTS]
    ]
    rest = own[_LISTED_HOSTS:]
    others = [f"{len(rest)} more {share_text(sum(route.share for route in rest))}"] if rest else []
    return ", ".join(listed + others)


def share_text(share: float) -> str:
    return "<1%" if share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def replay_cells(replay: Confirmation) -> list[str]:
    """Under `REPLAY_HEADER`. Latencies are as the farthest users see them."""
    check = replay.result.binding_check()
    if not replay.result.stable:
        tightest = "cannot keep up"
    elif isinstance(check, RejectionCheck):
        tightest = f"{check.name} {Reading.of(check).value_text} of {Reading.of(check).limit_text}"
    else:
        trip_ms = replay.round_trip_ms if check.metric in TRAVELLING else 0
        value = phrases.latency(check.share_of_limit * check.limit_ms + trip_ms)
        tightest = f"{check.name} {value} of {format_ms(check.limit_ms + trip_ms)}"
    hour = f"{replay.hour}{f', {replay.lost_region} lost' if replay.lost_region else ''}"
    return [
        replay.gpu,
        hour,
        f"{replay.replicas:,}",
        format_number(replay.rate_per_s),
        format_ms(replay.round_trip_ms),
        tightest,
    ]


def launches(plan: RegionsResult) -> dict[str, str]:
    pools = (pool for region in plan.regions for pool in region.pools)
    return {title: command for pool in pools for title, command in by_title(pool.launch_commands, pool.gpu).items()}


def gpu_span(gpus_by_hour: Sequence[int]) -> str:
    low, high = min(gpus_by_hour), max(gpus_by_hour)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _pool_rows(plan: RegionsResult, bars: str) -> Iterator[list[Part]]:
    most = max(pool.gpus for region in plan.regions for pool in region.pools)
    step = math.ceil(plan.hours / _MOST_BARS)
    for region in plan.regions:
        alone = phrases.dollars(region.standalone_cost_per_month)
        if not region.pools:
            yield [region.name, "none", "0", "", "", "-", alone]
        for position, pool in enumerate(region.pools):
            peaks = (max(pool.gpus_by_hour[hour : hour + step]) for hour in range(0, plan.hours, step))
            yield [
                "" if position else region.name,
                f"{pool.gpu} (tp {pool.tp})",
                gpu_span(pool.gpus_by_hour),
                f"{pool.reserved_gpus:,}",
                "-" if pool.quota is None else f"{pool.quota:,}",
                phrases.dollars(pool.cost_per_month),
                "" if position else alone,
                "".join(bars[math.ceil((len(bars) - 1) * gpus / most)] for gpus in peaks),
            ]
