"""Queueing formulas beside the simulation."""

from collections.abc import Sequence

from fleetfit.report.html import blocks, words
from fleetfit.report.html.axes import Axis, LatencyAxis
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.chart import Chart, series_style
from fleetfit.report.html.markup import Html
from fleetfit.report.html.transcript import Transcript
from fleetfit.report.queueing import show_queues
from fleetfit.simulation.queueing import PrefillQueue
from fleetfit.simulation.results import ReplayResult

_CHANCES = {"Erlang-C": "erlang_c_wait_probability", "Halfin-Whitt": "halfin_whitt_wait_probability"}
_TITLES = {
    "load": "Load",
    "beta": "Slack (beta)",
    "wait: sim": "Chance of waiting, simulated",
    "mean wait: sim": "Mean wait, simulated",
    "corrected": "Corrected",
}
_WAITS = {"M/M/c": "erlang_c_mean_wait_ms", "Corrected (Allen-Cunneen)": "corrected_mean_wait_ms"}


def queueing_section(
    keys: Sequence[str],
    points: Sequence[tuple[Sequence[str], ReplayResult]],
    along: tuple[Axis, Sequence[float]] | None = None,
) -> Section | None:
    """Each point has its own cells under `keys`. With an axis and each point's place on it, there are charts."""
    transcript = Transcript(_TITLES)
    show_queues(transcript, keys, [(cells, result.queueing) for cells, result in points if result.queueing])
    if not transcript.tables:
        return None
    charts = None
    if along is not None:
        axis, xs = along
        queues = [result.queueing if result.stable else None for _, result in points]
        charts = blocks.columns(
            _card(
                "Chance of waiting",
                Chart(axis, Axis("Share of requests", words.percent)),
                xs,
                queues,
                "simulated_wait_probability",
                _CHANCES,
            ),
            _card("Mean wait", Chart(axis, LatencyAxis("Wait")), xs, queues, "simulated_mean_wait_ms", _WAITS),
        )
    finding = (
        "The wait for a prefill replica, as simulated and as the formulas give it. M/M/c assumes exponential service "
        "times; the corrected wait allows for their real spread."
    )
    table = blocks.card(None, transcript.tables, caption=" ".join(transcript.lines[1:]))
    return Section("Theory", "Against queueing theory", finding, [charts, table])


def _card(
    title: str,
    chart: Chart,
    xs: Sequence[float],
    queues: Sequence[PrefillQueue | None],
    simulated: str,
    formulas: dict[str, str],
) -> Html:
    def column(field: str) -> list[float | None]:
        return [getattr(queue, field, None) for queue in queues]

    chart.line("Simulated", xs, column(simulated), dots=True)
    for index, (name, field) in enumerate(formulas.items(), start=1):
        chart.line(name, xs, column(field), color=series_style(index)["color"], dash="dash", width=1.5)
    return chart.card(title)
