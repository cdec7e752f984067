"""The rows within records that hold several requests: the wrappings of any JSON export, and three known layouts.

Each function here is a `table.Unpack`. It raises `ValueError` for a record that is not of its form.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct, convert, field

from fleetfit.errors import InputError
from fleetfit.workload.read.names import Record, as_object, decode_json
from fleetfit.workload.read.table import Unpack

_ZERO = Decimal(0)
_TRACELAB_INPUTS = ("user_message", "agent_message", "system_message", "tool_result")
_TRACELAB_OUTPUTS = ("reasoning", "text", "tool_call")


def possible_unpackings(record: Record) -> Iterator[Unpack]:
    """Yield the ways in which rows may lie within this record: as a list under some key, or as columns."""
    for key, value in record.items():
        if _is_rows(value):
            yield partial(_rows_under, (key,))
        elif isinstance(value, dict):
            yield from (partial(_rows_under, (key, inner)) for inner, rows in value.items() if _is_rows(rows))
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
        yield _rows_of_pandas_split
    yield _rows_of_columns


def rows_by_key(record: Record) -> list[Record]:
    """The record has an object for each id or, as pandas writes it, for each row number."""
    return list(record.values())


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _rows_under(path: tuple[str, ...], record: Record) -> list[Record]:
    rows: Any = record
    for key in path:
        rows = rows.get(key) if isinstance(rows, dict) else None
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{'.'.join(path)} is not a list of objects")
    return rows


def _rows_of_pandas_split(record: Record) -> list[Record]:
    names, rows = record.get("columns"), record.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        raise InputError("columns and data are not lists")
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]


def _rows_of_columns(record: Record) -> list[Record]:
    """Each column is a list or, as pandas writes it, an object by row number."""
    rows: dict[str, Record] = {}
    for name, cells in record.items():
        if isinstance(cells, list) or (isinstance(cells, dict) and all(str(key).isdigit() for key in cells)):
            for key, cell in enumerate(cells) if isinstance(cells, list) else cells.items():
                rows.setdefault(str(key), {})[name] = cell
    return list(rows.values())


class _ScopeSpans(Struct):
    spans: list[Record] | None = None


class _ResourceSpans(Struct, rename="camel"):
    resource: Record | None = None
    scope_spans: list[_ScopeSpans] | None = None


def otlp_spans(export: Record) -> Iterator[Record]:
    """Yield each span of an OTLP export, with its attributes and those of its resource as objects."""
    for group in convert(export.get("resourceSpans") or [], list[_ResourceSpans]):
        resource = as_object((group.resource or {}).get("attributes"))
        for scope in group.scope_spans or ():
            for span in scope.spans or ():
                yield span | {"attributes": as_object(span.get("attributes")) or {}, "resource": resource}


class _TimingEvent(Struct):
    event_type: str | None = None
    timestamp: datetime | None = None


def tracelab_round(record: Record) -> Iterator[Record]:
    """Yield a round of TraceLab, which is sent at its last input before any output and ends at its last output."""
    listed = record.get("timing_events") or []
    events = convert(decode_json(listed) if isinstance(listed, str) else listed, list[_TimingEvent])
    times = [(event.event_type, at.replace(tzinfo=at.tzinfo or UTC)) for event in events if (at := event.timestamp)]
    outputs = [at for kind, at in times if kind in _TRACELAB_OUTPUTS]
    inputs = [at for kind, at in times if kind in _TRACELAB_INPUTS and at <= min(outputs, default=at)]
    sent = max(inputs, default=min((at for _, at in times), default=None))
    ended = max(outputs, default=sent)
    timing = {"last_input": sent and sent.isoformat(), "last_output": ended and ended.isoformat()}
    yield record | {"timing_events": timing}


class _WekaEntry(Struct):
    """A call, or a sub-agent with entries of its own. Times are in seconds."""

    t: Decimal
    type: str | None = None
    model: Any = None
    prompt: Any = field(name="in", default=None)
    out: Any = None
    hash_ids: Any = None
    api_time: Decimal | None = None
    think_time: Decimal | None = None
    duration_ms: Decimal | None = None
    requests: "list[_WekaEntry] | None" = None


class _WekaSession(Struct):
    id: str | int
    requests: list[_WekaEntry]
    block_size: Any = None
    hash_id_scope: str | None = None


class _Parent(NamedTuple):
    """A call that others may wait for, with its recorded times."""

    call: int
    start_s: Decimal
    end_s: Decimal


def weka_calls(record: Record) -> list[Record]:
    """Return the calls of an agent session of WEKA's kv-cache-tester, with those of the sub-agents within it."""
    session = convert(record, _WekaSession, strict=False)
    rows: list[Record] = []

    def add_agent(entries: list[_WekaEntry], offset_s: Decimal, previous: list[_Parent]) -> list[_Parent]:
        """Add an agent's calls, and return its last. Sub-agents run side by side, and its next call joins them."""
        scopes = {"global": "", "local": f"{session.id}/"}
        scope = scopes.get(session.hash_id_scope or "", f"{session.id}/{len(rows)}/{offset_s}")
        branches: list[_Parent] = []
        is_first = True
        for entry in entries:
            if entry.type == "subagent":
                if entry.requests:
                    branches += add_agent(entry.requests, _subagent_offset_s(entry, offset_s, previous), previous)
                continue
            start_s, parents = offset_s + entry.t, branches or previous
            think_s = max(_ZERO, start_s - max(parent.end_s for parent in parents)) if parents else None
            # A stated think time runs from the agent's own last call, so it includes the work of sub-agents.
            if think_s is not None and entry.think_time is not None and not is_first:
                think_s = max(_ZERO, min(think_s, entry.think_time) if branches else entry.think_time)
            previous, branches, is_first = [_Parent(len(rows), start_s, start_s + (entry.api_time or 0))], [], False
            rows.append(
                {
                    "t": start_s,
                    "in": entry.prompt,
                    "out": entry.out,
                    "model": entry.model,
                    "id": session.id,
                    "call": len(rows),
                    "parents": " ".join(str(parent.call) for parent in parents),
                    "think_time": think_s,
                    "hash_ids": entry.hash_ids,
                    "block_size": session.block_size,
                    "hash_id_scope": scope,
                }
            )
        return branches or previous

    add_agent(session.requests, _ZERO, [])
    return rows


def _subagent_offset_s(agent: _WekaEntry, outer_offset_s: Decimal, previous: list[_Parent]) -> Decimal:
    """Return what to add to the times of a sub-agent's calls."""
    first_s = (agent.requests or [agent])[0].t
    if first_s > 0 and first_s >= agent.t - 1:
        return outer_offset_s  # They are on the session's clock already.
    # The published sessions stamp a sub-agent when it ends.
    start_s = outer_offset_s + agent.t - (agent.duration_ms or _ZERO) / 1_000
    return start_s if start_s >= max((call.start_s for call in previous), default=_ZERO) else outer_offset_s + agent.t
