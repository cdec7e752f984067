"""The fleet, moment by moment: one run, or several on one time axis."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from fleetfit.analysis.time_series import SATURATED_SHARE, TimeSeries
from fleetfit.report.html import fleet_tracks as tracks
from fleetfit.report.html import words
from fleetfit.report.html.axes import Axis, TimeAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.scrubber import Group, scrubber
from fleetfit.units import format_count, format_ms

# Spells of full memory with no more than this share of the run between them are one.
_SPELL_GAP_SHARE = 0.01
# A queue of one or two should not fill its chart.
_LEAST_TOP_QUEUE_SCALE = 10
# A rate from fewer requests is mostly noise, but none is averaged over more than this share of the run.
_SMOOTH_REQUESTS = 100
_SMOOTH_SHARE = 0.03


def fleet_section(named: Sequence[tuple[str, TimeSeries]]) -> Section:
    """The series have buckets of one length. A lone one has no name."""
    longest = max((series for _, series in named), key=lambda series: (len(series.arrivals), series.end_s))
    time, positions = TimeAxis(longest.end_s), len(longest.arrivals)
    runs = [(name, tracks.Run(series, time, positions)) for name, series in named]
    edges_s = tracks.Run(longest, time, positions).edges_s
    spells = sorted({spell for _, series in named for spell in _spells(series.saturated(), positions)})
    held_up = [sum(peaks) for peaks in zip(*(pool.held_up.peak for pool in longest.pools.values()), strict=True)]
    body = scrubber(
        [group for group in _groups(runs, format_ms(longest.bucket_s * 1e3)) if group.tracks],
        [words.moment(start_s, time.end_s) for start_s in edges_s[:-1]],
        [(edges_s[index] + edges_s[index + 1]) / 2 / time.end_s for index in range(positions)],
        flagged=spells,
        flag_name="Memory full",
        start=held_up.index(max(held_up)),
    )
    finding = " ".join(_finding(name, series) for name, series in named)
    return Section("Replay", "The fleet, moment by moment", finding, body)


def _groups(runs: Sequence[tuple[str, tracks.Run]], bucket: str) -> Iterator[Group]:
    pools = [
        (": ".join(filter(None, [name, f"{pool_name.capitalize()} pool" * (len(run.series.pools) > 1)])), run, pool)
        for name, run in runs
        for pool_name, pool in run.series.pools.items()
    ]
    axis = _axis("Requests", whole=True)
    yield Group(
        "Queues",
        f"Requests that are not running, stacked: the mean of each {bucket}, under a line at its peak.",
        [tracks.queue_track(*entry, axis) for entry in pools],
    )
    axis = _axis("Requests", whole=True)
    axis.cover([_LEAST_TOP_QUEUE_SCALE])
    yield Group(
        "The top queue",
        "Level 1 alone, on a scale of its own. Short requests wait here.",
        [tracks.top_queue_track(*entry, axis) for entry in pools if "level_1" in entry[2].queues],
    )
    shares, tokens = Axis("Of the limit", words.percent, ticks=3), _axis("Tokens")
    yield Group(
        "KV memory",
        f"What requests hold on a replica, less idle prefixes. From {SATURATED_SHARE:.0%}, it counts as full.",
        [tracks.memory_track(*entry, shares, tokens) for entry in pools],
    )
    axis = _axis("Per second")
    spared = [name for name, run in runs if not any(run.series.preemptions)]
    yield Group(
        "Preemptions",
        "Requests evicted from memory, to be swapped out or computed again."
        + f" None with {' or '.join(spared)}." * bool(spared),
        [tracks.preemption_track(name, run, axis) for name, run in runs if name not in spared],
    )
    axis = _axis("Tokens/s")
    yield Group(
        "Swaps",
        "KV copied to host memory, and back.",
        [tracks.swap_track(name, run, pool, axis) for name, run, pool in pools if any(pool.swapped_out_tokens)],
    )
    several = [entry for entry in pools if entry[2].replicas > 1]
    # A prefill replica holds far fewer requests than the others, so those pools have a scale of their own.
    most = {False: 0.0, True: 0.0}
    for _, run, pool in several:
        most[run.prefills(pool)] = max(most[run.prefills(pool)], *(max(lane.peak) for lane in pool.load))
    shared = any(pool.load[0].replicas > 1 for *_, pool in several)
    yield Group(
        "Load on each replica",
        f"The most requests on it in each {bucket}, running or not.{' Neighbours share a row.' * shared}",
        [tracks.load_track(name, run, pool, most[run.prefills(pool)]) for name, run, pool in several],
    )
    axis = _axis("Requests/s")
    first = runs[0][1]
    reach = int(min(_SMOOTH_REQUESTS / fmean(first.series.arrivals), _SMOOTH_SHARE * first.positions) / 2)
    yield Group(
        "Traffic",
        f"Requests in and out, as means over {format_ms((2 * reach + 1) * first.series.bucket_s * 1e3)}.",
        [tracks.traffic_track(name, run, axis, reach) for name, run in runs],
    )


def _axis(title: str, *, whole: bool = False) -> Axis:
    return Axis(title, tracks.short, whole=whole, ticks=3)


def _spells(flags: Sequence[bool], positions: int) -> list[tuple[int, int]]:
    spells: list[tuple[int, int]] = []
    for position in (position for position, flag in enumerate(flags) if flag):
        joins = spells and position - spells[-1][1] <= 1 + _SPELL_GAP_SHARE * positions
        spells.append((spells.pop()[0] if joins else position, position))
    return spells


def _finding(name: str, series: TimeSeries) -> str:
    pools = series.pools.values()
    fullest = [max(pool.kv_tokens.peak) / pool.kv_limit_tokens for pool in pools if pool.kv_limit_tokens]
    if full := fmean(series.saturated()):
        memory = (
            f"KV memory fills up in {words.percent(full)} of the run's {format_ms(series.bucket_s * 1e3)} intervals, "
            f"with {format_count(sum(series.preemptions), 'preemption')}"
        )
    else:
        memory = (
            f"KV memory peaks at {words.percent(max(fullest))} of its limit" if fullest else "KV memory has no limit"
        )
    tops = [pool.queues["level_1"] for pool in pools if "level_1" in pool.queues]
    if tops:
        mean = words.amount(sum(fmean(top.mean) for top in tops))
        queues = (
            f"the top queue holds {mean} requests on average, and never over {max(max(top.peak) for top in tops):,}"
        )
    else:
        longest = round(max(max(pool.held_up.peak) for pool in pools))
        queues = f"the longest queue is {format_count(longest, 'request')}" if longest else "no request has to queue"
    return f"{f'With {name}, ' if name else ''}{memory}; {queues}."
