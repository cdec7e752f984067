"""The scrubber's charts of a fleet: queues, memory, evictions and load."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from fleetfit.analysis.time_series import PoolSeries, TimeSeries
from fleetfit.report.html import words
from fleetfit.report.html.axes import Axis, NamedAxis, TimeAxis
from fleetfit.report.html.chart import Chart
from fleetfit.report.html.scrubber import Readout, Track

_QUEUES = {
    "router": ("At the router", "faint"),
    "waiting": ("Waiting", "queue"),
    "paused": ("Paused, in memory", "series-5"),
    "moving": ("Swapped or in transfer", "preempted"),
}
_LEVEL_COLORS = ("series-2", "series-3", "series-1", "series-5", "series-6")
_MAX_LANE_TICKS = 4


class Run(NamedTuple):
    """One run on an axis that others may share, and outlast."""

    series: TimeSeries
    time: TimeAxis
    positions: int

    @property
    def edges_s(self) -> list[float]:
        series = self.series
        return [*(series.start_s + index * series.bucket_s for index in range(len(series.arrivals))), series.end_s]

    def steps(self, values: Sequence[float]) -> tuple[list[float], list[float]]:
        """Evenly spaced, which takes less room in the page, so the last step may outlast the run."""
        series = self.series
        return [series.start_s + index * series.bucket_s for index in range(len(values) + 1)], [*values, values[-1]]

    def prefills(self, pool: PoolSeries) -> bool:
        return pool is self.series.pools.get("prefill")

    def texts(self, values: Sequence[float], text: Callable[[float], str] = words.amount) -> list[str]:
        return [*map(text, values), *["ended"] * (self.positions - len(values))]

    def per_s(self, totals: Sequence[float]) -> list[float]:
        """The last bucket counts as a whole one: a sliver of time would give a rate that means nothing."""
        return [total / self.series.bucket_s for total in totals]


def short(value: float) -> str:
    """For a tick, where there is little room."""
    size, suffix = next(
        ((size, suffix) for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= size), (1, "")
    )
    return f"{value / size:.3g}{suffix}"


def traffic_track(name: str, run: Run, axis: Axis, reach: int) -> Track:
    """Each rate is the mean over this many buckets on either side."""
    chart, readouts = Chart(run.time, axis), []
    for title, totals, color in (
        ("Arriving", run.series.arrivals, "faint"),
        ("Completed", run.series.completions, "series-1"),
        *[("Rejected", run.series.rejections, "series-6")] * any(run.series.rejections),
    ):
        rates = run.per_s([fmean(totals[max(at - reach, 0) : at + reach + 1]) for at in range(len(totals))])
        chart.line(title, *run.steps(rates), color=color, width=1.3, steps=True, hover=False)
        readouts.append(Readout(title, run.texts(rates, _rate), color, "line"))
    return Track(name, chart, readouts)


def queue_track(name: str, run: Run, pool: PoolSeries, axis: Axis) -> Track:
    chart, readouts = Chart(run.time, axis), []
    chart.line("Peak", *run.steps(pool.held_up.peak), color="faint", width=1, steps=True, hover=False)
    for key, level in pool.queues.items():
        if key in _QUEUES:
            title, color = _QUEUES[key]
            if key != "waiting" and not any(level.peak):
                continue
        else:
            number = int(key.removeprefix("level_"))
            title, color = f"Level {number}{' (top)' * (number == 1)}", _LEVEL_COLORS[(number - 1) % len(_LEVEL_COLORS)]
        chart.area(title, *run.steps(level.mean), color=color)
        readouts.append(Readout(title, run.texts(level.mean), color))
    readouts.append(Readout("Peak of all", run.texts(pool.held_up.peak), "faint", "line"))
    readouts.append(Readout("Running", run.texts(pool.running.mean)))
    return Track(name, chart, readouts)


def top_queue_track(name: str, run: Run, pool: PoolSeries, axis: Axis) -> Track:
    chart, top, color = Chart(run.time, axis), pool.queues["level_1"], _LEVEL_COLORS[0]
    chart.line("Peak", *run.steps(top.peak), color="faint", width=1, steps=True, hover=False)
    chart.area("Mean", *run.steps(top.mean), color=color)
    return Track(
        name,
        chart,
        [Readout("Mean", run.texts(top.mean), color), Readout("Peak", run.texts(top.peak), "faint", "line")],
    )


def memory_track(name: str, run: Run, pool: PoolSeries, share_axis: Axis, token_axis: Axis) -> Track:
    limit = pool.kv_limit_tokens
    chart = Chart(run.time, share_axis if limit else token_axis)
    mean, peak = ([tokens / (limit or 1) for tokens in values] for values in (pool.kv_tokens.mean, pool.kv_tokens.peak))
    chart.area("Mean", *run.steps(mean), color="memory")
    chart.line("Peak", *run.steps(peak), color="series-1", width=1.2, steps=True, hover=False)
    if limit:
        chart.level(1, "", color="fail")
    text = words.percent if limit else words.amount
    readouts = [
        Readout("Mean", run.texts(mean, text), "memory"),
        Readout("Peak" if pool.replicas == 1 else "Peak, fullest replica", run.texts(peak, text), "series-1", "line"),
        Readout("Limit", [f"{limit:,} tokens" if limit else "none"], "fail" if limit else None, "dashed"),
    ]
    return Track(name, chart, readouts)


def preemption_track(name: str, run: Run, axis: Axis) -> Track:
    chart, rates = Chart(run.time, axis), run.per_s(run.series.preemptions)
    chart.area("Preemptions", *run.steps(rates), color="preempted")
    return Track(name, chart, [Readout("Preemptions", run.texts(rates, _rate), "preempted")])


def swap_track(name: str, run: Run, pool: PoolSeries, axis: Axis) -> Track:
    chart, readouts = Chart(run.time, axis), []
    for title, totals, color in (
        ("Out", pool.swapped_out_tokens, "preempted"),
        ("In", pool.swapped_in_tokens, "series-3"),
    ):
        chart.line(title, *run.steps(run.per_s(totals)), color=color, width=1.2, steps=True, hover=False)
        readouts.append(Readout(f"Tokens {title.lower()}", run.texts(run.per_s(totals), _rate), color, "line"))
    return Track(name, chart, readouts)


def load_track(name: str, run: Run, pool: PoolSeries, most: float) -> Track:
    lanes = pool.load
    every = -(-len(lanes) // _MAX_LANE_TICKS)
    names = {float(row): str(lanes[row].first_replica) for row in range(0, len(lanes), every)}
    chart = Chart(run.time, NamedAxis("Replica", names))
    chart.heat(run.edges_s, [lane.peak for lane in lanes], most)
    peaks, means = (list(zip(*(getattr(lane, kind) for lane in lanes), strict=True)) for kind in ("peak", "mean"))
    totals = [sum(mean * lane.replicas for mean, lane in zip(column, lanes, strict=True)) for column in means]
    readouts = [
        Readout("Busiest, at its peak", run.texts([max(column) for column in peaks])),
        Readout("Mean", run.texts([total / pool.replicas for total in totals])),
        Readout("Least busy, mean", run.texts([min(column) for column in means])),
        Readout("Scale", [f"0 to {most:,.0f} requests"], "heat-high", "ramp"),
    ]
    return Track(name, chart, readouts)


def _rate(per_s: float) -> str:
    return f"{words.amount(per_s)}/s"
