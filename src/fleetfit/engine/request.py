"""A request in flight. Those not yet sent and those that ended are rows in columns, not objects."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

STATUS_NAMES: Final = ("completed", "truncated", "rejected")
COMPLETED: Final = 0
TRUNCATED: Final = 1
REJECTED: Final = 2


@final
@mypyc_attr(acyclic=True)
class Request:
    def __init__(self, index: i64, arrival_ns: i64, prompt_tokens: i64, output_tokens: i64) -> None:
        self.index = index
        self.arrival_ns = arrival_ns
        self.prompt_tokens = prompt_tokens
        self.final_tokens: i64 = prompt_tokens + output_tokens
        self.priority: i64 = 0
        self.class_index: i64 = 0
        self.gap_group: i64 = 0

        # While the request is among a replica's `Decoders`, these stand as they were when it joined.
        self.known: i64 = prompt_tokens
        self.computed: i64 = 0
        self.blocks: i64 = 0
        self.last_token_ns: i64 = -1
        self.max_gap_ns: i64 = 0
        self.joined_step: i64 = 0

        self.decoding = False
        self.prefilled = False
        # It lost its KV, and has not emitted a token since.
        self.recovering = False
        self.replica: i64 = -1
        # The prefill replica that keeps this request's KV until the transfer lands.
        self.source: i64 = -1
        self.pinned_blocks: i64 = 0
        self.host_blocks: i64 = 0
        # Freed blocks that may still hold its KV, and the memory's count of freed blocks just after them.
        self.cached_blocks: i64 = 0
        self.freed_mark: i64 = 0

        # Its place in the order of service: by rank, then by ticket.
        self.rank: i64 = 0
        self.ticket: i64 = 0
        self.quantum_left: i64 = 0
        # When it joined the resident or waiting queue; -1 while it is in neither.
        self.queued_ns: i64 = -1

        # Owned by the one `RequestHeap` that holds the request.
        self.heap_key: i64 = 0
        self.heap_tie: i64 = 0
        self.heap_slot: i64 = 0

        self.status: i64 = COMPLETED
        self.started_ns: i64 = -1
        self.first_token_ns: i64 = -1
        self.preemptions: i64 = 0
        # For the timeline. A transfer that takes no time has no landing.
        self.prefilled_ns: i64 = -1
        self.transfer_ns: i64 = -1
        self.landed_ns: i64 = -1
        # Time from each pause or eviction until its next grant, and when the latest began; -1 once it is over.
        self.interrupted_ns: i64 = 0
        self.interrupted_since_ns: i64 = -1

    def interrupt(self, now_ns: i64) -> None:
        if self.interrupted_since_ns < 0:
            self.interrupted_since_ns = now_ns

    def kv_is_elsewhere(self) -> bool:
        """On a prefill replica or in host memory, with none of it here."""
        return self.blocks == 0 and self.host_blocks + self.pinned_blocks > 0

    def precedes(self, other: "Request") -> bool:
        return self.rank < other.rank or (self.rank == other.rank and self.ticket < other.ticket)
