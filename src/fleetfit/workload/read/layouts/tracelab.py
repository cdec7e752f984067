"""The agent rounds of TraceLab: one model call a row, timed by its events."""

from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Struct, convert

from fleetfit.workload.read.layouts.layout import Layout
from fleetfit.workload.read.names import Record, decode_json

_INPUTS = ("user_message", "agent_message", "system_message", "tool_result")
_OUTPUTS = ("reasoning", "text", "tool_call")


class _Event(Struct):
    event_type: str | None = None
    timestamp: datetime | None = None


def _round(record: Record) -> Iterator[Record]:
    """It is sent at its last input before any output, and ends at its last output."""
    listed = record.get("timing_events") or []
    events = convert(decode_json(listed) if isinstance(listed, str) else listed, list[_Event])
    times = [(event.event_type, at.replace(tzinfo=at.tzinfo or UTC)) for event in events if (at := event.timestamp)]
    outputs = [at for kind, at in times if kind in _OUTPUTS]
    inputs = [at for kind, at in times if kind in _INPUTS and at <= min(outputs, default=at)]
    sent = max(inputs, default=min((at for _, at in times), default=None))
    ended = max(outputs, default=sent)
    timing = {"last_input": sent and sent.isoformat(), "last_output": ended and ended.isoformat()}
    yield record | {"timing_events": timing}


TRACELAB = Layout(
    "TraceLab agent rounds",
    ("session_id", "input_tokens_total", "timing_events"),
    {
        "arrival": "timing_events.last_input",
        "ended": "timing_events.last_output",
        "prompt_tokens": "input_tokens_total",
        "output_tokens": "output_tokens",
        "cached_tokens": "prefix_tokens",
        "session": "session_id",
    },
    is_utc=True,
    uncounted="no_token_counts",
    is_one_workload=True,
    unpack=_round,
)
