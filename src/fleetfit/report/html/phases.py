"""Where the slowest requests spent their time."""

from collections.abc import Sequence

from fleetfit.analysis.time_series import PHASES, Breakdown
from fleetfit.report.html import blocks, words
from fleetfit.report.html.blocks import Section
from fleetfit.report.html.markup import Html, tag
from fleetfit.simulation.recording import Recording
from fleetfit.units import format_ms

_DOING = {
    "queue": "waiting in a queue",
    "prefill": "in prefill, while the prompt is read",
    "transfer": "in KV transfer",
    "decode": "in decode, while tokens are generated",
    "preempted": "preempted: set aside for other requests",
}
_CAPTION = "Mean times. Queue includes the front end's delay and any wait for a decode replica."


def phases_section(runs: Sequence[tuple[str, Recording]]) -> Section | None:
    """One run has no name, and its slowest requests are set beside all of them."""
    runs = [(name, recording) for name, recording in runs if recording.phases]
    if not runs:
        return None
    cards = []
    for metric in ("ttft", "e2e"):
        rows = [(name or "Slowest 1%", recording.phases[metric]["slowest"]) for name, recording in runs]
        if not runs[0][0]:
            rows.append(("All requests", runs[0][1].phases[metric]["all"]))
        cards.append(blocks.card(words.capital(words.METRICS[metric]), (_bar(*row) for row in rows), caption=_CAPTION))
    finding = " ".join(_finding(name, recording.phases["ttft"]["slowest"]) for name, recording in runs[:3])
    return Section("Slowest 1%", "Where the slowest 1% spent their time", finding, blocks.columns(cards))


def _finding(name: str, slowest: Breakdown) -> str:
    total_ms = sum(slowest.phases_ms.values())
    phase = max(PHASES, key=slowest.phases_ms.__getitem__)
    return (
        f"{f'With {name}, the' if name else 'The'} slowest 1% wait {format_ms(total_ms)} for a first token, "
        f"{words.percent(slowest.phases_ms[phase] / total_ms)} of it {_DOING[phase]}."
    )


def _bar(name: str, breakdown: Breakdown) -> Html:
    total_ms = sum(breakdown.phases_ms.values())
    spent = {phase: span_ms for phase, span_ms in breakdown.phases_ms.items() if span_ms > 1e-6 * total_ms}
    parts = (
        tag("span", style=f"flex:{100 * span_ms / total_ms:.4f};background:var(--{phase})")
        for phase, span_ms in spent.items()
    )
    return tag(
        "div.breakdown",
        tag("div.heading", tag("span", name), tag("strong", format_ms(total_ms))),
        tag("div.parts", parts, aria_hidden="true"),
        blocks.legend((f"{phase.capitalize()} {format_ms(span_ms)}", phase, "box") for phase, span_ms in spent.items()),
    )
