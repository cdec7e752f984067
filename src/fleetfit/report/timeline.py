"""The page's scrubber over a fleet: its queues, memory, preemptions, load and traffic, moment by moment.

It shows one run, or several on one time axis. Each kind of chart is a group, with a track for each run or pool.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from fleetfit.report import phrases, ui
from fleetfit.report.charts import SHARE, SHORT_NUMBER, Axis, Chart, NamedAxis, TimeAxis
from fleetfit.simulation.recording import SATURATED_SHARE, PoolSeries, TimeSeries
from fleetfit.units import format_count, format_ms

# The title and the colour of each queue, but for MLFQ's levels.
_QUEUES = {
    "router": ("At the router", "faint"),
    "waiting": ("Waiting", "queue"),
    "paused": ("Paused, in memory", "series-5"),
    "moving": ("Swapped or in transfer", "preempted"),
}
_LEVEL_COLORS = ("series-2", "series-3", "series-1", "series-5", "series-6")
_TOP_QUEUE = "level_1"
# The top queue's axis reaches at least this far, so that a queue of one or two does not fill its chart.
_LEAST_TOP_QUEUE_SCALE = 10
_MAX_REPLICA_TICKS = 4
# Queues that are this many times shorter than the longest could not be made out on its scale.
_OWN_SCALE_RATIO = 3
# Spells of full memory count as one if no more than this share of the run lies between them.
_SPELL_GAP_SHARE = 0.01
# A rate is averaged over this many requests, as fewer are mostly noise, but over no more than this share of the run.
_SMOOTH_REQUESTS = 100
_SMOOTH_SHARE = 0.03


class _Run(NamedTuple):
    """One run, on a time axis that a longer run may share. `positions` is the number of the cursor's positions."""

    name: str
    series: TimeSeries
    time: TimeAxis
    positions: int


class Track:
    """A chart of one run's values, of which there is one for each bucket, with their readouts beside it."""

    def __init__(self, name: str, run: _Run, axis: Axis, text: Callable[[float], str] = phrases.amount) -> None:
        self.name, self.chart, self._run, self._text = name, Chart(run.time, axis), run, text
        # Each has a name, a text for each position of the cursor or one for all, and its swatch's colour and shape.
        self.readouts: list[tuple[str, Sequence[str], str, str]] = []
        # Even spacing takes less room in the page, at the price that the last step may outlast the run.
        self._xs = [run.series.start_s + index * run.series.bucket_s for index in range(len(run.series.arrivals) + 1)]

    def area(self, title: str, values: Sequence[float], color: str) -> None:
        self.chart.area(title, self._xs, values, color)
        self.readout(title, values, color)

    def line(self, title: str, values: Sequence[float], color: str, width: float = 1.2) -> None:
        self.chart.line(title, self._xs, values, color, width=width, steps=True, hover=False)
        self.readout(title, values, color, "line")

    def readout(self, title: str, values: Sequence[float], color: str = "none", shape: str = "box") -> None:
        texts = [*map(self._text, values), *["ended"] * (self._run.positions - len(values))]
        self.readouts.append((title, texts, color, shape))


class TrackGroup(NamedTuple):
    title: str
    caption: str
    tracks: Sequence[Track]


class Scrubber(ui.Block):
    """Charts on one time axis under one cursor, each with its state at that cursor."""

    groups: Sequence[TrackGroup]
    # For each position of the cursor, its time as text and its place as a share of the axis.
    times: Sequence[str]
    places: Sequence[float]
    start: int
    # The first and last position of each spell of full memory, to which the reader can jump.
    spells: Sequence[tuple[int, int]]


class _Pool(NamedTuple):
    title: str
    run: _Run
    series: PoolSeries
    is_prefill: bool


def section(named: Sequence[tuple[str, TimeSeries]], clock: phrases.Clock, *below: ui.Block) -> ui.Section:
    """The series must have buckets of one length. A lone one has an empty name."""
    longest = max((series for _, series in named), key=lambda series: (len(series.arrivals), series.end_s))
    time, positions, edges_s = TimeAxis(longest.end_s, clock), len(longest.arrivals), _edges_s(longest)
    runs = [_Run(name, series, time, positions) for name, series in named]
    pools = []
    for run in runs:
        for role, pool in run.series.pools.items():
            title = ": ".join(filter(None, [run.name, f"{role.capitalize()} pool" * (role != "colocated")]))
            pools.append(_Pool(title, run, pool, role == "prefill"))
    bucket = format_ms(longest.bucket_s * 1e3)
    groups = [_queues(pools, bucket), _top_queue(pools), _memory(pools), _preemptions(runs), _swaps(pools)]
    groups += [_load(pools, bucket), _traffic(runs)]
    held_up = [sum(peaks) for peaks in zip(*(pool.held_up.peak for pool in longest.pools.values()), strict=True)]
    scrubber = Scrubber(
        groups=[group for group in groups if group.tracks],
        times=[time.unit.text(start_s) for start_s in edges_s[:-1]],
        places=[(edges_s[index] + edges_s[index + 1]) / 2 / time.end_s for index in range(positions)],
        start=held_up.index(max(held_up)),
        spells=sorted({spell for run in runs for spell in _spells_of_full_memory(run)}),
    )
    return ui.Section("Replay", "The fleet, moment by moment", [scrubber, *below], " ".join(map(_finding, runs)))


def _queues(pools: Sequence[_Pool], bucket: str) -> TrackGroup:
    shared, tracks = _axis("Requests", whole=True), []
    peaks = [max(pool.series.held_up.peak) for pool in pools]
    is_dwarfed = [0 < peak < max(peaks) / _OWN_SCALE_RATIO for peak in peaks]
    for (title, run, pool, _), is_small in zip(pools, is_dwarfed, strict=True):
        axis = _axis("Requests", whole=True) if is_small else shared
        tracks.append(track := Track(title + ", on a scale of its own" * is_small, run, axis))
        track.line("Peak of all", pool.held_up.peak, "faint", width=1)
        for key, level in pool.queues.items():
            if key not in _QUEUES:
                number = int(key.removeprefix("level_"))
                color = _LEVEL_COLORS[(number - 1) % len(_LEVEL_COLORS)]
                track.area(f"Level {number}{' (top)' * (number == 1)}", level.mean, color)
            elif key == "waiting" or any(level.peak):
                name, color = _QUEUES[key]
                track.area(name, level.mean, color)
        track.readout("Running", pool.running.mean)
    caption = f"Requests that are not running, stacked: the mean of each {bucket}, under a line at its peak."
    return TrackGroup("Queues", caption, tracks)


def _top_queue(pools: Sequence[_Pool]) -> TrackGroup:
    axis, tracks = _axis("Requests", whole=True), []
    axis.cover([_LEAST_TOP_QUEUE_SCALE])
    for title, run, pool, _ in pools:
        if top := pool.queues.get(_TOP_QUEUE):
            tracks.append(track := Track(title, run, axis))
            track.line("Peak", top.peak, "faint", width=1)
            track.area("Mean", top.mean, _LEVEL_COLORS[0])
    return TrackGroup("The top queue", "Level 1 alone, on a scale of its own. Short requests wait here.", tracks)


def _memory(pools: Sequence[_Pool]) -> TrackGroup:
    shares, tokens, tracks = Axis("Of the limit", SHARE, ticks=3), _axis("Tokens"), []
    for title, run, pool, _ in pools:
        limit = pool.kv_limit_tokens
        tracks.append(track := Track(title, run, shares, phrases.percent) if limit else Track(title, run, tokens))
        track.area("Mean", [held / (limit or 1) for held in pool.kv_tokens.mean], "memory")
        peak = "Peak" if pool.replicas == 1 else "Peak, fullest replica"
        track.line(peak, [held / (limit or 1) for held in pool.kv_tokens.peak], "series-1")
        if limit:
            track.chart.level(1, "", "fail")
        text, color = (f"{limit:,} tokens", "fail") if limit else ("none", "none")
        track.readouts.append(("Limit", [text], color, "dashed"))
    caption = f"What requests hold on a running replica, less idle prefixes. From {SATURATED_SHARE:.0%}, it is full."
    return TrackGroup("KV memory", caption, tracks)


def _preemptions(runs: Sequence[_Run]) -> TrackGroup:
    axis, tracks = _axis("Per second"), []
    for run in runs:
        if any(run.series.preemptions):
            tracks.append(track := Track(run.name, run, axis, _rate))
            track.area("Preemptions", _per_s(run, run.series.preemptions), "preempted")
    caption = "Requests evicted from memory, to be swapped out or computed again."
    if spared := [run.name for run in runs if not any(run.series.preemptions)]:
        caption += f" None with {' or '.join(spared)}."
    return TrackGroup("Preemptions", caption, tracks)


def _swaps(pools: Sequence[_Pool]) -> TrackGroup:
    axis, tracks = _axis("Tokens/s"), []
    for title, run, pool, _ in pools:
        if any(pool.swapped_out_tokens):
            tracks.append(track := Track(title, run, axis, _rate))
            track.line("Tokens out", _per_s(run, pool.swapped_out_tokens), "preempted")
            track.line("Tokens in", _per_s(run, pool.swapped_in_tokens), "series-3")
    return TrackGroup("Swaps", "KV copied to host memory, and back.", tracks)


def _load(pools: Sequence[_Pool], bucket: str) -> TrackGroup:
    pools, tracks = [pool for pool in pools if pool.series.replicas > 1], []
    for title, run, pool, is_prefill in pools:
        # A prefill replica holds far fewer requests than the others, so those pools have a scale of their own.
        most = max(max(lane.peak) for other in pools if other.is_prefill == is_prefill for lane in other.series.load)
        lanes = pool.load
        ticks = range(0, len(lanes), -(-len(lanes) // _MAX_REPLICA_TICKS))
        track = Track(title, run, NamedAxis("Replica", {row: str(lanes[row].first_replica) for row in ticks}))
        track.chart.heat(_edges_s(run.series), [lane.peak for lane in lanes], most)
        buckets = range(len(run.series.arrivals))
        track.readout("Busiest, at its peak", [max(lane.peak[at] for lane in lanes) for at in buckets])
        up = pool.replicas_up
        track.readout("Mean", [sum(lane.mean[at] * lane.replicas for lane in lanes) / (up[at] or 1) for at in buckets])
        # The emptiest rows are those of the replicas that are not up.
        down = [min(math.ceil((pool.replicas - count) / lanes[0].replicas), len(lanes) - 1) for count in up]
        track.readout("Least busy, mean", [sorted(lane.mean[at] for lane in lanes)[down[at]] for at in buckets])
        if any(down):
            track.readout("Replicas up", up)
        track.readouts.append(("Scale", [f"0 to {most:,.0f} requests"], "heat-high", "ramp"))
        tracks.append(track)
    caption = f"The most requests on it in each {bucket}, running or not."
    if any(pool.series.load[0].replicas > 1 for pool in pools):
        caption += " Neighbours share a row."
    return TrackGroup("Load on each replica", caption, tracks)


def _traffic(runs: Sequence[_Run]) -> TrackGroup:
    axis, tracks, first = _axis("Requests/s"), [], runs[0]
    # Each rate is a mean over this many buckets on either side.
    reach = int(min(_SMOOTH_REQUESTS / fmean(first.series.arrivals), _SMOOTH_SHARE * first.positions) / 2)
    for run in runs:
        track, series = Track(run.name, run, axis, _rate), run.series
        lines = [("Arriving", series.arrivals, "faint"), ("Completed", series.completions, "series-1")]
        if any(series.rejections):
            lines.append(("Rejected", series.rejections, "series-6"))
        for title, counts, color in lines:
            smoothed = [fmean(counts[max(at - reach, 0) : at + reach + 1]) for at in range(len(counts))]
            track.line(title, _per_s(run, smoothed), color)
        tracks.append(track)
    caption = f"Requests in and out, as means over {format_ms((2 * reach + 1) * first.series.bucket_s * 1e3)}."
    return TrackGroup("Traffic", caption, tracks)


def _axis(title: str, *, whole: bool = False) -> Axis:
    return Axis(title, SHORT_NUMBER, whole=whole, ticks=3)


def _edges_s(series: TimeSeries) -> list[float]:
    return [*(series.start_s + index * series.bucket_s for index in range(len(series.arrivals))), series.end_s]


def _per_s(run: _Run, totals: Sequence[float]) -> list[float]:
    """The last bucket counts as a whole one, because a sliver of time would give a rate that means nothing."""
    return [total / run.series.bucket_s for total in totals]


def _rate(per_s: float) -> str:
    return f"{phrases.amount(per_s)}/s"


def _spells_of_full_memory(run: _Run) -> list[tuple[int, int]]:
    """Return the first and the last position of each spell."""
    spells: list[tuple[int, int]] = []
    for position, is_full in enumerate(run.series.saturated()):
        if is_full:
            joins = spells and position - spells[-1][1] <= 1 + _SPELL_GAP_SHARE * run.positions
            spells.append((spells.pop()[0] if joins else position, position))
    return spells


def _finding(run: _Run) -> str:
    series, pools = run.series, run.series.pools.values()
    if full := fmean(series.saturated()):
        memory = (
            f"KV memory fills up in {phrases.percent(full)} of the run's {format_ms(series.bucket_s * 1e3)} intervals, "
            f"with {format_count(sum(series.preemptions), 'preemption')}"
        )
    elif peaks := [max(pool.kv_tokens.peak) / pool.kv_limit_tokens for pool in pools if pool.kv_limit_tokens]:
        memory = f"KV memory peaks at {phrases.percent(max(peaks))} of its limit"
    else:
        memory = "KV memory has no limit"
    if tops := [pool.queues[_TOP_QUEUE] for pool in pools if _TOP_QUEUE in pool.queues]:
        mean, most = phrases.amount(sum(fmean(top.mean) for top in tops)), max(max(top.peak) for top in tops)
        queues = f"the top queue holds {mean} requests on average, and never over {most:,}"
    elif longest := round(max(max(pool.held_up.peak) for pool in pools)):
        queues = f"the longest queue is {format_count(longest, 'request')}"
    else:
        queues = "no request has to queue"
    return f"{f'With {run.name}, ' if run.name else ''}{memory}; {queues}."
