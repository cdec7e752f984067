"""A replay against its limits, in a terminal."""

import math

from fleetfit.analysis.verdicts import WorstWindow
from fleetfit.report.page import Page, Part, verdict_part
from fleetfit.report.phrases import clock, latency, span
from fleetfit.report.readings import Reading
from fleetfit.simulation.results import ReplayResult


def window(worst: WorstWindow | None, limit_ms: float = math.inf) -> Part:
    if worst is None:
        return "-"
    return (
        f"{latency(worst.value_ms)} at {clock(worst.start_s)}",
        "yellow" if worst.value_ms > limit_ms else "",
    )


def limits_table(page: Page, result: ReplayResult) -> None:
    """Each limit, then the P99 of TTFT and TPOT where they have none."""
    slo_window = result.scenario.slo.window
    rows: list[list[Part]] = []
    for check in result.limits:
        worst = check.worst_window if slo_window else result.worst_five_minutes.get(check.name)
        rows.append(
            [
                check.name,
                latency(check.value_ms),
                latency(check.limit_ms),
                verdict_part(check.verdict),
                span(check.interval_ms),
                window(worst, check.limit_ms),
            ]
        )
    if rejected := result.rejection_limit:
        share = Reading.of(rejected)
        rows.append(
            [rejected.name, share.value_text, share.limit_text, verdict_part(rejected.verdict), share.interval_text]
        )
    limited = {check.metric for check in result.limits}
    for name, figures in (("ttft", result.ttft_ms), ("tpot", result.tpot_ms)):
        if name not in limited:
            rows.append([f"{name}.p99", latency(figures.p99), "none", "", span(figures.p99_interval), ""])
    header = ["", "value", "limit", "", "95% interval", f"worst {slo_window or '5 min'}"]
    columns = len(header) - result.steady_state
    page.table(header[:columns], [row[:columns] for row in rows], left=(0, 3))
