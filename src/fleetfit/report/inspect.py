"""The report of `inspect`: how a trace was read, and what it looks like."""

from fleetfit.report import phrases, sections, ui
from fleetfit.simulation.results import InspectResult
from fleetfit.units import format_count, format_ms, format_number
from fleetfit.workload.trace import Reading

_MAX_NAMES = 10
_STATISTICS = ("mean", "p50", "p90", "p99", "max", "total")
_REUSE_SOURCES = {
    "prefixes": "repeat the start of an earlier request, so an unlimited cache would hold them",
    "cached-tokens": "were found in the cache of the logged server",
}


def report(traffic: InspectResult) -> ui.Blocks:
    reading = traffic.reading
    if reading:
        yield _columns_read(reading)
    start = f"from {reading.start}" if reading and reading.start else ""
    title = f"{format_count(traffic.requests, 'request')} over {format_ms(traffic.duration_s * 1e3)}"
    yield ui.Headline(title, context=start)
    yield from _rate(traffic)
    if reuse := traffic.prefix_reuse:
        yield ui.Line(f"Possible prefix reuse: {reuse.share:.1%} of prompt tokens {_REUSE_SOURCES[reuse.source]}")
    elif reading:
        yield ui.Line("Possible prefix reuse: unknown, as the log has no block hashes or cached tokens")
    if traffic.sessions:
        yield ui.Line(f"Sessions: {traffic.sessions:,}{', whose calls wait for one another' * traffic.has_calls}")
    rows = [
        [name, *(format_number(getattr(lengths, statistic)) for statistic in _STATISTICS)]
        for name, lengths in (("prompt", traffic.prompt_tokens), ("output", traffic.output_tokens))
    ]
    yield ui.Table([ui.left("tokens"), *_STATISTICS], rows)
    yield from _shares("class", traffic.classes, len(traffic.classes))
    yield from _shares("tenant", traffic.tenants, _MAX_NAMES)
    yield from _shares("model", reading.models if reading else {}, _MAX_NAMES)
    yield from sections.remarks(traffic.warnings, traffic.notes)


def _columns_read(reading: Reading) -> ui.Card:
    rows_read = f"{format_count(reading.rows, 'row')} from {format_count(reading.files, 'file')}:"
    read = f"{format_count(reading.rows, 'sample')} from" if reading.period_s else rows_read
    line = ui.Line(f"Read {read} {'; '.join(reading.formats)}. Layout: {'; '.join(reading.layouts)}.")
    rows = [[field, column, reading.units.get(field, "")] for field, column in reading.columns.items()]
    return ui.Card([line, ui.Table([ui.left("field"), ui.left("column"), ui.left("read as")], rows)])


def _rate(traffic: InspectResult) -> ui.Blocks:
    if traffic.mean_rate_per_s and traffic.peak and traffic.rate_series:
        peak, rates = traffic.peak, traffic.rate_series.rates_per_s
        yield ui.Line(
            f"Rate: {format_number(traffic.mean_rate_per_s)}/s on average, {format_number(peak.rate_per_s)}/s "
            f"in the busiest {format_ms(peak.window_s * 1e3)} (at {phrases.clock(peak.start_s)}), "
            f"{format_number(peak.rate_per_s / traffic.mean_rate_per_s)} times the mean"
        )
        bars = ui.Sparkline([1 + round(rate / max(rates) * 7) if rate else 0 for rate in rates])
        yield ui.Line((bars, ui.Span(f"  0 to {format_number(max(rates))}/s", "muted")))
    if traffic.burstiness_cv is not None:
        yield ui.Line(f"Burstiness: gaps vary by {traffic.burstiness_cv:.2f} of their mean (Poisson is 1)")


def _shares(title: str, counts: dict[str, int], max_names: int) -> ui.Blocks:
    if not counts:
        return
    total, shown = sum(counts.values()), list(counts.items())
    if len(shown) > max_names + 1:
        shown[max_names:] = [("(others)", sum(count for _, count in shown[max_names:]))]
    rows = [[name or "(none)", f"{count:,}", f"{count / total:.1%}"] for name, count in shown]
    yield ui.Table([ui.left(title), "requests", "share"], rows)
