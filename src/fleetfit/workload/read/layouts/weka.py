"""The agent sessions of WEKA's kv-cache-tester: one object a session, with sub-agents nested in it."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import Struct, convert, field

from fleetfit.workload.read.layouts.layout import Layout
from fleetfit.workload.read.names import Record

_ZERO = Decimal(0)


class _Entry(Struct):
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
    requests: "list[_Entry] | None" = None


class _Session(Struct):
    id: str | int
    requests: list[_Entry]
    block_size: Any = None
    hash_id_scope: str | None = None


class _Ended(NamedTuple):
    """A call that others may wait for, with its recorded times."""

    call: int
    start_s: Decimal
    end_s: Decimal


class _Unpacker:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self.rows: list[Record] = []

    def agent(self, entries: list[_Entry], offset_s: Decimal, waits: list[_Ended]) -> list[_Ended]:
        """Adds an agent's calls, and returns its last. Sub-agents run side by side, and its next call joins them."""
        session = self._session
        scopes = {"global": "", "local": f"{session.id}/"}
        scope = scopes.get(session.hash_id_scope or "", f"{session.id}/{len(self.rows)}/{offset_s}")
        branches: list[_Ended] = []
        is_first = True
        for entry in entries:
            if entry.type == "subagent":
                if entry.requests:
                    branches += self.agent(entry.requests, _offset_s(entry, offset_s, waits), waits)
                continue
            start_s, parents = offset_s + entry.t, branches or waits
            think_s = max(_ZERO, start_s - max(parent.end_s for parent in parents)) if parents else None
            # A stated think time runs from the agent's own last call, so it includes the work of sub-agents.
            if think_s is not None and entry.think_time is not None and not is_first:
                think_s = max(_ZERO, min(think_s, entry.think_time) if branches else entry.think_time)
            waits, branches, is_first = [_Ended(len(self.rows), start_s, start_s + (entry.api_time or 0))], [], False
            self.rows.append(
                {
                    "t": start_s,
                    "in": entry.prompt,
                    "out": entry.out,
                    "model": entry.model,
                    "id": session.id,
                    "call": len(self.rows),
                    "parents": " ".join(str(parent.call) for parent in parents),
                    "think_time": think_s,
                    "hash_ids": entry.hash_ids,
                    "block_size": session.block_size,
                    "hash_id_scope": scope,
                }
            )
        return branches or waits


def _offset_s(agent: _Entry, outer_offset_s: Decimal, waits: list[_Ended]) -> Decimal:
    """What to add to the times of a sub-agent's calls."""
    first_s = (agent.requests or [agent])[0].t
    if first_s > 0 and first_s >= agent.t - 1:
        return outer_offset_s  # They are on the session's clock already.
    # The published sessions stamp a sub-agent when it ends.
    start_s = outer_offset_s + agent.t - (agent.duration_ms or _ZERO) / 1_000
    return start_s if start_s >= max((wait.start_s for wait in waits), default=_ZERO) else outer_offset_s + agent.t


def _calls(record: Record) -> Iterator[Record]:
    session = convert(record, _Session, strict=False)
    unpacker = _Unpacker(session)
    unpacker.agent(session.requests, _ZERO, [])
    return iter(unpacker.rows)


WEKA = Layout(
    "WEKA agent session",
    ("id", "requests", "block_size | hash_id_scope"),
    {
        "arrival": "t",
        "prompt_tokens": "in",
        "output_tokens": "out",
        "session": "id",
        "call": "call",
        "parents": "parents",
        "think_s": "think_time",
        "hash_block_tokens": "block_size",
        "hash_scope": "hash_id_scope",
    },
    time_unit="s",
    hash_block_tokens=64,
    is_one_workload=True,
    unpack=_calls,
)
