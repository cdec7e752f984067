"""The report of `compare`: who gains, and who pays."""

import math
from collections.abc import Sequence

from fleetfit.hardware import load_engine
from fleetfit.planning.compare import CompareResult, Figure
from fleetfit.planning.points import value_text
from fleetfit.report import phrases, replay, sections, timeline, ui
from fleetfit.report.sweep import remarks_of_points
from fleetfit.scenario.keys import for_pool
from fleetfit.simulation.recording import Recording
from fleetfit.simulation.results import ReplayResult, has_diverged
from fleetfit.units import HOURS_PER_MONTH, format_bytes, format_ms, format_number

# Any further points are only in the table.
MAX_CHARTED = 6
# From this change on, it is worded as a multiple.
_AS_MULTIPLE_PERCENT = 2_000
# A smaller change is not marked as good or bad.
_NOTABLE_PERCENT = 2
# A smaller change is not worth the page's first sentence.
_NOTABLE_RATIO = 1.05


def report(comparison: CompareResult, recordings: Sequence[Recording] = (), *, ticks: bool = False) -> ui.Blocks:
    """The charts need `recordings` of the first points, which are made only for the page. `ticks` is `--ticks`."""
    results = [point.result for point in comparison.points if isinstance(point.result, ReplayResult)]
    (key,) = comparison.points[0].set
    values = [value_text(point.set[key]) for point in comparison.points]
    # In a sentence, a bare number or `true` says too little.
    names = [value if value[:1].isalpha() and value not in ("true", "false") else f"{key}={value}" for value in values]

    listed = " against ".join(values)
    title = (
        ui.Term(key, key.replace("_", "-")),
        ": ",
        ui.Term(listed, listed if len(values) < 4 else f"{len(values)} values"),
    )
    yield ui.Headline(title, context=f"serving {phrases.server(*(result.scenario for result in results))}")
    yield ui.Context((f"First column: {phrases.pools(results[0])}; ", phrases.traffic(results[0])))
    if comparison.seeds > 1:
        yield ui.Context(f"Means of {comparison.seeds} seeds; changes with their paired 95% intervals")
    yield ui.PageOnly(_summary(comparison, names, results))
    yield sections.model_error(results)

    same_traffic = all(result.scenario.workload == results[0].scenario.workload for result in results)
    finding = f"{'Every column is offered the same traffic. ' * same_traffic}Changes are from {names[0]}."
    if len(results) > MAX_CHARTED:
        finding += f" The charts show the first {MAX_CHARTED}."
    yield ui.Section("Figures", "Who gains, and who pays", _figures(comparison, values, results, ticks), finding)
    if runs := list(zip(names, recordings, strict=False))[:MAX_CHARTED]:
        yield timeline.section([(name, recording.series) for name, recording in runs], phrases.Clock.of(*results))
        yield replay.distributions(runs, results[0])
        yield from replay.slowest_requests(runs)
    yield from remarks_of_points(comparison.points)


def _summary(comparison: CompareResult, names: Sequence[str], results: Sequence[ReplayResult]) -> ui.Blocks:
    yield ui.Lead(_trade_off(comparison, names, results))
    for name, result in zip(names[:MAX_CHARTED], results, strict=False):
        cost = phrases.monthly((result.cost_per_hour or 0) * HOURS_PER_MONTH)
        ttft = "Cannot keep up" if has_diverged(result) else phrases.latency(result.ttft_ms.p99)
        yield ui.Fact(f"P99 time to first token, {name}", ttft, (phrases.fleet(result), cost))
        yield from sections.limits(result, title=f"With {name}")


def _trade_off(comparison: CompareResult, names: Sequence[str], results: Sequence[ReplayResult]) -> str:
    """Word the largest gain and the largest loss in latency, beside the first point."""
    # Each change is the ratio of the latencies, the point's name, and the words for it.
    changes = []
    for figure in comparison.figures:
        before = figure.values[0]
        for name, after, bounds in list(zip(names, figure.values, figure.change_interval_percent, strict=True))[1:]:
            if figure.unit == "ms" and before and after and not _may_be_zero(bounds):
                whose = f" of {figure.class_name} requests" if figure.class_name else ""
                what = figure.name.replace("TTFT", phrases.METRIC_NAMES["ttft"]).replace("p99", "P99")
                words = f"the {what}{whose} from {format_ms(before)} to {format_ms(after)}"
                changes.append((after / before, name, words))
    if not changes and not all(result.stable for result in results):
        return "Latencies cannot be compared where the fleet does not keep up."
    least, gainer, gain = min(changes, default=(1, "", ""))
    most, loser, loss = max(changes, default=(1, "", ""))
    parts = [f"{gainer} cuts {gain}"] if least < 1 / _NOTABLE_RATIO else []
    if math.inf > most > _NOTABLE_RATIO:
        parts.append(f"{'it' if parts and loser == gainer else loser} raises {loss}")
    if not parts:
        return f"No latency differs clearly from that with {names[0]} by {_NOTABLE_RATIO - 1:.0%} or more."
    return f"Beside {names[0]}, {', but '.join(parts)}."


def _may_be_zero(bounds: tuple[float, float] | None) -> bool:
    return bounds is not None and bounds[0] <= 0 <= bounds[1]


def _figures(
    comparison: CompareResult, values: Sequence[str], results: Sequence[ReplayResult], ticks: bool
) -> ui.Blocks:
    """Show a column for each point, and after each but the first its change from the first."""

    def row(name: str, cells: Sequence[ui.Text], changes: Sequence[ui.Text] = ()) -> list[ui.Text]:
        pairs = list(zip(cells, changes or [""] * len(cells), strict=True))[1:]
        return [ui.Term(f"  {name}", phrases.capital(name)), cells[0], *(cell for pair in pairs for cell in pair)]

    tick_ms = comparison.tick_ms if ticks else None
    rows: list[list[ui.Text]] = []
    class_name = None
    for figure in comparison.figures:
        if figure.class_name != class_name:
            class_name = figure.class_name
            rows.append([ui.Span(class_name or "all requests", strong=True)])
        cells = [_value(value, figure.unit, tick_ms) for value in figure.values]
        rows.append(row(figure.name, cells, [_change(figure, point) for point in range(len(cells))]))
    if not all(result.stable for result in results):
        rows.append(row("keeps up", ["yes" if result.stable else ui.Span("no", "bad") for result in results]))
    if results[0].verdict:
        rows.append(row("SLO", [sections.badge(result.verdict or "fail", result) for result in results]))
    rows.append(row("runs on stock vLLM", list(map(_runs_on_stock_vllm, results))))
    header: list[ui.Column | ui.Text] = [ui.left("in ticks" if tick_ms else ""), ui.Span(values[0])]
    yield ui.Table([*header, *(title for value in values[1:] for title in (ui.Span(value), "change"))], rows)
    if comparison.tick_ms and not ticks:
        yield ui.Context(f"--ticks shows times in steps of {format_ms(comparison.tick_ms)}.")


def _runs_on_stock_vllm(result: ReplayResult) -> str:
    """The pool that is furthest from stock vLLM decides."""
    engines = (for_pool(result.scenario, role).server.engine for role in result.pools)
    if any(load_engine(str(engine)).kind != "vllm" for engine in engines):
        return "no"
    answers = (pool.stock_vllm for pool in result.pools.values())
    return max(answers, key=lambda answer: (answer == "no", answer != "yes")).replace("-", " ")


def _value(value: float | None, unit: str, tick_ms: float | None) -> str:
    if value is None:
        return "-"
    if unit == "ms":
        return format_number(value / tick_ms) if tick_ms else format_ms(value)
    if unit == "share":
        return phrases.percent_cell(value)
    return format_bytes(value) if unit == "bytes" else format_number(value)


def _change(figure: Figure, point: int) -> ui.Text:
    percent, bounds = figure.change_percent[point], figure.change_interval_percent[point]
    if percent is None:
        return ""
    is_better = (percent > 0) == (figure.unit in ("per_s", "share"))
    if percent >= _AS_MULTIPLE_PERCENT:
        return ui.Span(f"{1 + percent / 100:,.0f}x", "good" if is_better else "bad")
    # Only a fall to nothing is -100%.
    percent = percent if percent == -100 else max(percent, -99.99)
    digits = 0 if 10 <= abs(percent) <= 99 or percent > 100 else 2 if percent < -99 else 1
    text: ui.Text = f"{percent:+z,.{digits}f}%"
    if bounds is not None and (half_width := round((bounds[1] - bounds[0]) / 2, digits)):
        text = text, ui.Term(" +-", " \N{PLUS-MINUS SIGN}"), f"{half_width:,.{digits}f}"
    if abs(percent) < _NOTABLE_PERCENT or _may_be_zero(bounds) or figure.key == "utilization":
        return text
    return ui.Span(text, "good" if is_better else "bad")
