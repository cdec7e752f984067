"""A row of a trace, the request that its client sees, one attempt at that, and an attempt's stay on one replica."""

from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple


class Call(NamedTuple):
    number: int
    think_ns: int = 0
    parents: tuple[int, ...] = ()


class Row(NamedTuple):
    arrival_ns: int
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    class_index: int = 0
    tenant: int = 0
    session: str = ""
    # (run, end) pairs.
    prefix: tuple[tuple[int, int], ...] = ()
    assumed_tokens: int = 0
    # In every row of a trace, or in none.
    call: Call | None = None


@dataclass(eq=False)
class Request:
    input_row: int
    arrival_ns: int
    prompt_tokens: int
    output_tokens: int
    priority: int
    class_index: int
    tenant: int
    session: str
    prefix: tuple[tuple[int, int], ...]
    assumed_tokens: int
    call: Call | None
    # Its place in the order first sent.
    serial: int | None = None
    # What its session had had by then.
    attained_ns: int = 0
    truncated: bool = False
    attempts: int = 0
    attempt: "Attempt | None" = None
    retry_ns: int | None = None
    status: str | None = None
    reason: str = ""
    # When it ended for good, served or not.
    over_ns: int | None = None

    @property
    def served(self):
        return self.status in ("completed", "truncated")

    @property
    def token_times_ns(self):
        return self.attempt.token_times_ns if self.served else []


@dataclass(eq=False)
class Attempt:
    """The copy that a failure makes is a new one of these, with the same `serial` and `timeout_ns`."""

    request: Request
    # Its place in the order that attempts were sent.
    serial: int
    timeout_ns: int | None
    leaves_front_end_ns: int = -1
    aborted: bool = False
    finished_a_prefill: bool = False
    replica: int = -1
    started_ns: int = -1
    end_ns: int = -1
    preemptions: int = 0
    cached_tokens: int = 0
    token_times_ns: list[int] = field(default_factory=list)

    @property
    def generated_tokens(self):
        return len(self.token_times_ns)

    @property
    def first_token_ns(self):
        return self.token_times_ns[0]

    @property
    def max_gap_ns(self):
        return max((later - earlier for earlier, later in pairwise(self.token_times_ns)), default=0)


@dataclass(eq=False)
class Sequence:
    """An attempt on one replica. In a split fleet each has two in turn."""

    attempt: Attempt
    # The prefill-side sequence whose KV this one has yet to receive.
    source: "Sequence | None" = None
    computed_tokens: int = 0
    decoding: bool = False
    replica: object = None
    # What the replica's GPU cache had of it at routing.
    routed_hit_tokens: int = 0
    # It has had tokens scheduled or started a transfer here.
    admitted: bool = False
    # The one list of its pool or replica that it is in, and since when.
    place: list | None = None
    queued_ns: int | None = None
    rank: int | None = None
    arrival_order: int | None = None
    steps_left: int | None = None
    # It lost its KV and has not emitted a token since.
    recovering: bool = False
    # Those of its tokens, by position.
    blocks: list = field(default_factory=list)
    # The model's fixed blocks, or those that a page-out keeps in use.
    other_blocks: list = field(default_factory=list)
    host_blocks: int = 0
    # The rest of a hybrid model's block table.
    local_blocks: dict = field(default_factory=dict)
    named_positions: int = 0
    previous_state: int | None = None
    hit_blocks: int = 0
    last_named_state: int | None = None
    junction_blocks: int = 0
    tokens_before_step: int = 0
    # When its transfer, copy or fixed delay ends.
    due_ns: int | None = None

    def __post_init__(self):
        self.request = self.attempt.request

    @property
    def known_tokens(self):
        return self.request.prompt_tokens + len(self.attempt.token_times_ns)

    @property
    def gap_tokens(self):
        return self.known_tokens - self.computed_tokens

    @property
    def all_blocks(self):
        return [*self.blocks, *chain(*self.local_blocks.values()), *self.other_blocks]

    @property
    def held_blocks(self):
        return len(self.all_blocks)

    @property
    def kv_is_elsewhere(self):
        return self.source is not None or self.host_blocks > 0

    def move(self, place, now_ns):
        if self.place is not None:
            self.place.remove(self)
        if place is not None:
            place.append(self)
        self.place = place
        self.queued_ns = now_ns
