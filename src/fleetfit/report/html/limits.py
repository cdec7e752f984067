"""What every answer about one fleet says: its limits with their margins, what binds, and how far to trust it."""

import math

from fleetfit.analysis.verdicts import LimitCheck
from fleetfit.planning.diagnosis import binding_check
from fleetfit.report import phrases
from fleetfit.report.html import blocks, words
from fleetfit.report.html.markup import Html, tag
from fleetfit.simulation.results import ReplayResult
from fleetfit.units import format_count

# A bar shows values up to this multiple of the limit.
_BAR_SPAN = 1.25


def limits_card(result: ReplayResult, title: str = "Latency against its limits") -> Html | None:
    if not result.limits:
        return None
    caption = "Each bar runs from zero to the value; the tall line is the limit, and the bracket the 95% interval."
    if window := result.scenario.slo.window:
        caption += f" Values are those of the worst {window}; intervals are of the whole run."
    if result.scenario.workload.seeds > 1:
        caption += " Values are means over the seeds; margins and verdicts are the worst seed's."
    return blocks.card(title, (_limit_row(check, result) for check in result.limits), caption=caption)


def what_binds(result: ReplayResult) -> str:
    if result.steady_state and not result.stable:
        return "Capacity binds: requests arrive faster than the fleet can serve them, so the backlog grows without end."
    if not result.limits:
        return (
            f"No limits were set. 99% of requests get their first token within {phrases.latency(result.ttft_ms.p99)}, "
            f"and end within {phrases.latency(result.e2e_ms.p99)}."
            if result.requests.measured
            else "No request was served."
        )
    check = binding_check(result.limits)
    name, limit = words.capital(words.limit(check.name)), phrases.latency(check.limit_ms)
    if check.share_of_limit == math.inf:
        return f"{name} cannot hold, as the fleet rejects {format_count(result.requests.rejected, 'request')}."
    share = words.share_of_limit(check.share_of_limit)
    return f"{name} binds, at {share}{' of' * share.endswith('%')} its {limit} limit."


def model_tile(result: ReplayResult) -> Html:
    if (error := phrases.model_error(result)) is None:
        return blocks.tile("Step-time model", "Formula", "An ideal server, not a measured GPU")
    kind, _, detail = error.partition(": ")
    return blocks.tile("Step-time model", kind, words.capital(detail))


def context(result: ReplayResult) -> str:
    return f"Serving {phrases.server(result.scenario)} to {traffic(result)}."


def traffic(result: ReplayResult) -> str:
    """Means stand in for a mix of lengths, whose notation only its author can read."""
    text, workload, rates = phrases.traffic(result), result.scenario.workload, result.throughput
    lengths = f"{workload.prompt_tokens} tokens in, {workload.output_tokens} out"
    if ":" not in lengths or not rates.requests_per_s:
        return text
    prompt, output = (
        (tokens or 0) / rates.requests_per_s for tokens in (rates.prompt_tokens_per_s, rates.output_tokens_per_s)
    )
    return text.replace(lengths, f"{prompt:,.0f} tokens in and {output:,.0f} out on average")


def judged_ms(check: LimitCheck) -> float | None:
    return check.worst_window.value_ms if check.worst_window else check.value_ms


def _limit_row(check: LimitCheck, result: ReplayResult) -> Html:
    def place(value_ms: float) -> str:
        return f"{min(value_ms / check.limit_ms / _BAR_SPAN, 1):.2%}"

    value_ms, share = judged_ms(check), check.share_of_limit
    bar = [
        tag("span.fill", style=f"width:{place(value_ms or 0)}"),
        tag("span.bound", style=f"left:{place(check.limit_ms)}"),
    ]
    details = []
    if check.interval_ms:
        low, high = map(place, check.interval_ms)
        bar.append(tag("span.interval", style=f"left:{low};right:calc(100% - {high})"))
        details.append(tag("span", f"95% interval {phrases.span(check.interval_ms)}"))
    worst = result.worst_five_minutes.get(check.name)
    if worst and result.duration_s > worst.length_s:
        tone = ".doubtful" * (worst.value_ms > check.limit_ms)
        details.append(tag(f"span{tone}", f"Worst five minutes {phrases.latency(worst.value_ms)}"))
    if value_ms is None or share == math.inf:
        margin = ""
    elif share <= 1:
        margin = f"{words.percent(1 - share)} to spare"
    else:
        margin = f"{words.percent(share - 1)} over" if share < 3 else f"{words.share_of_limit(share)} the limit"
    return tag(
        f"div.limit.{check.verdict}",
        tag("div.name", words.capital(words.limit(check.name)), tag("code", check.name)),
        tag("div.figure", tag("strong", phrases.latency(value_ms)), f" of {phrases.latency(check.limit_ms)}"),
        tag("div.gauge", tag("div.bar", bar), tag("div.details", details)),
        tag("div.outcome", tag("span.margin", margin), blocks.badge(check.verdict)),
    )
