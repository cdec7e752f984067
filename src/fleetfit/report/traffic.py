"""What a trace looks like, and how it was read."""

from fleetfit.report import phrases
from fleetfit.report.page import Page
from fleetfit.simulation.results import InspectResult
from fleetfit.units import format_count, format_ms, format_number
from fleetfit.workload.trace import Reading

_BARS = "".join(map(chr, range(0x2581, 0x2589)))
_ASCII_BARS = "_.:-=+*#"
_SHOWN_NAMES = 10
_REUSE_SOURCES = {
    "prefixes": "repeat the start of an earlier request, so an unlimited cache would hold them",
    "cached-tokens": "were found in the cache of the logged server",
}


def show_traffic(page: Page, traffic: InspectResult) -> None:
    if traffic.reading:
        _show_reading(page, traffic.reading)
    start = f", from {traffic.reading.start}" if traffic.reading and traffic.reading.start else ""
    page.line(
        (f"{format_count(traffic.requests, 'request')} over {format_ms(traffic.duration_s * 1e3)}", "bold"), start
    )
    _show_rate(page, traffic)
    if reuse := traffic.prefix_reuse:
        page.line(f"Possible prefix reuse: {reuse.share:.1%} of prompt tokens {_REUSE_SOURCES[reuse.source]}")
    elif traffic.reading:
        page.line("Possible prefix reuse: unknown, as the log has no block hashes or cached tokens")
    if traffic.sessions:
        page.line(f"Sessions: {traffic.sessions:,}{', whose calls wait for one another' * traffic.has_calls}")
    page.line()
    statistics = ("mean", "p50", "p90", "p99", "max", "total")
    page.table(
        ["tokens", *statistics],
        [
            [name, *(format_number(getattr(lengths, statistic)) for statistic in statistics)]
            for name, lengths in (("prompt", traffic.prompt_tokens), ("output", traffic.output_tokens))
        ],
    )
    _show_shares(page, "class", traffic.classes, len(traffic.classes))
    _show_shares(page, "tenant", traffic.tenants, _SHOWN_NAMES)
    _show_shares(page, "model", traffic.reading.models if traffic.reading else {}, _SHOWN_NAMES)
    if traffic.warnings or traffic.notes:
        page.line()
    page.remarks(traffic.warnings, traffic.notes)


def _show_reading(page: Page, reading: Reading) -> None:
    page.line(
        f"Read {format_count(reading.rows, 'row')} from {format_count(reading.files, 'file')}: "
        f"{'; '.join(reading.formats)}. Layout: {'; '.join(reading.layouts)}."
    )
    rows = [[field, column, reading.units.get(field, "")] for field, column in reading.columns.items()]
    page.table(["field", "column", "read as"], rows, left=(0, 1, 2))
    page.line()


def _show_rate(page: Page, traffic: InspectResult) -> None:
    if traffic.mean_rate_per_s and traffic.peak and traffic.rate_series:
        peak, rates = traffic.peak, traffic.rate_series.rates_per_s
        page.line(
            f"Rate: {format_number(traffic.mean_rate_per_s)}/s on average, {format_number(peak.rate_per_s)}/s "
            f"in the busiest {format_ms(peak.window_s * 1e3)} (at {phrases.clock(peak.start_s)}), "
            f"{format_number(peak.rate_per_s / traffic.mean_rate_per_s)} times the mean"
        )
        bars = _BARS if page.unicode else _ASCII_BARS
        page.line(
            "".join(bars[round(rate / max(rates) * (len(bars) - 1))] if rate else " " for rate in rates),
            (f"  0 to {format_number(max(rates))}/s", "dim"),
        )
    if traffic.burstiness_cv is not None:
        page.line(f"Burstiness: gaps vary by {traffic.burstiness_cv:.2f} of their mean (Poisson is 1)")


def _show_shares(page: Page, title: str, counts: dict[str, int], limit: int) -> None:
    if not counts:
        return
    total, shown = sum(counts.values()), list(counts.items())
    if len(shown) > limit + 1:
        shown[limit:] = [("(others)", sum(count for _, count in shown[limit:]))]
    page.line()
    rows = [[name or "(none)", f"{count:,}", f"{count / total:.1%}"] for name, count in shown]
    page.table([title, "requests", "share"], rows)
