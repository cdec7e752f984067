"""A request in flight. Requests that have not been sent, or have ended, are rows in columns and not objects."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

# How a request ended. A request's `outcome` is a position in these names.
STATUS_NAMES: Final = ("completed", "truncated", "rejected")
COMPLETED: Final = 0
TRUNCATED: Final = 1
REJECTED: Final = 2

REASON_NAMES: Final = ("", "too-long", "queue-full", "predicted-late", "rate-limited", "policy", "timed-out")

# What a user's policy may know of a request, which does not include its output length:
# index, arrival_ns, num_prompt_tokens, priority, class_index, tenant, session, attained_ns, attempt.
RequestFacts = tuple[int, int, int, int, int, int, int, int, int]


@final
class Reason:
    """Why a request was rejected, as a position in `REASON_NAMES`."""

    TOO_LONG: Final = 1
    QUEUE_FULL: Final = 2
    PREDICTED_LATE: Final = 3
    RATE_LIMITED: Final = 4
    REFUSED_BY_POLICY: Final = 5
    TIMED_OUT: Final = 6


@final
class RequestStatus:
    """Where a request is. The values are plain integers, because compiled code would box the members of an `Enum`."""

    IN_FRONT_END: Final = 0
    AT_ROUTER: Final = 1
    # It has reached a replica, whose scheduler has not seen it yet.
    ARRIVED: Final = 2
    # It is queued, and has no blocks on this GPU.
    WAITING: Final = 3
    # It is queued, and has its blocks on this GPU.
    RESIDENT: Final = 4
    # It has tokens of its own in the step under way, outside the decode batch.
    SCHEDULED: Final = 5
    # It is between two chunks of its prefill.
    RUNNING_PREFILL: Final = 6
    # It is in the decode batch.
    RUNNING: Final = 7
    WAITING_FOR_REMOTE_KVS: Final = 8
    # Its KV is on the way to or from host memory.
    SWAPPING: Final = 9
    # It has left its replica. After a prefill replica, it goes to a router again.
    FINISHED: Final = 10


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Request:
    """One attempt at a request. A retry is a new object with the same `index`. A time of -1 has not come yet."""

    def __init__(self, index: i64, arrival_ns: i64, num_prompt_tokens: i64, num_output_tokens: i64) -> None:
        # What the client sent.
        self.index = index
        self.arrival_ns = arrival_ns
        self.num_prompt_tokens = num_prompt_tokens
        self.num_final_tokens: i64 = num_prompt_tokens + num_output_tokens
        self.priority: i64 = 0
        self.class_index: i64 = 0
        self.tenant: i64 = 0
        self.session: i64 = -1
        # This is the service that its session had received when it was first sent.
        self.attained_ns: i64 = 0
        # It starts with runs of tokens that others may share, given as a run's key, its end, the next key, and so on.
        self.prefix_runs = vec[i64]()
        self.assumed_hit_tokens: i64 = 0
        self.attempt: i64 = 1
        # Another attempt may follow this one, and find its blocks in the prefix cache.
        self.may_repeat = False

        # How far it has come. In a `DecodeBatch`, the token counts and times stay as they were when it joined.
        self.status: i64 = RequestStatus.IN_FRONT_END
        self.replica: i64 = -1
        self.dp_rank: i64 = 0
        self.num_tokens: i64 = num_prompt_tokens
        self.num_computed_tokens: i64 = 0
        self.joined_batch_at_step: i64 = 0
        # Its replica has scheduled tokens for it, or has begun its KV transfer.
        self.is_admitted = False
        # It has finished a prefill, and has kept the KV since.
        self.is_decoding = False
        # It lost its KV, and has not emitted a token since.
        self.is_recomputing = False
        # Its client has given up. It stays on its replica until the scheduler can drop it.
        self.is_aborted = False
        # Its router expects it to prefill this many tokens.
        self.expected_prefill_tokens: i64 = 0

        # The blocks that it holds. The first `num_cached_blocks` of them are in the prefix cache.
        self.num_blocks: i64 = 0
        self.num_cached_blocks: i64 = 0
        self.num_host_blocks: i64 = 0
        # With a hybrid cache, it next takes or frees a block when it has computed this many tokens.
        self.blocks_change_at: i64 = 0
        # The prefill replica keeps these blocks pinned until the KV transfer lands.
        self.source_replica: i64 = -1
        self.source_dp_rank: i64 = 0
        self.source_generation: i64 = 0
        self.num_pinned_blocks: i64 = 0
        self.num_pinned_cached_blocks: i64 = 0

        # Its place in the queue order, which is by rank and then by arrival order.
        self.rank: i64 = 0
        self.arrival_order: i64 = 0
        self.quantum_left: i64 = 0
        self.queued_ns: i64 = -1
        # These belong to the one `RequestHeap` that holds it.
        self.heap_key: i64 = 0
        self.heap_tie: i64 = 0
        self.heap_slot: i64 = 0

        # What is recorded about it.
        self.outcome: i64 = COMPLETED
        self.reason: i64 = 0
        self.num_cached_tokens: i64 = 0
        self.num_preemptions: i64 = 0
        self.scheduled_ns: i64 = -1
        self.prefilled_ns: i64 = -1
        self.first_token_ns: i64 = -1
        self.last_token_ns: i64 = -1
        self.max_gap_ns: i64 = 0
        # The gaps between its tokens go to this histogram.
        self.gap_group: i64 = 0
        # A transfer that takes no time has a start and no landing.
        self.transfer_started_ns: i64 = -1
        self.transfer_landed_ns: i64 = -1
        # This adds up the time from each pause or preemption until it is scheduled again.
        self.interrupted_ns: i64 = 0
        self.interrupted_since_ns: i64 = -1

    def fresh_copy(self) -> "Request":
        """Returns the request as its client sent it. `queue_order.py` stores the same fields in its rows."""
        copy = Request(
            self.index, self.arrival_ns, self.num_prompt_tokens, self.num_final_tokens - self.num_prompt_tokens
        )
        copy.priority = self.priority
        copy.class_index = self.class_index
        copy.gap_group = self.gap_group
        copy.tenant = self.tenant
        copy.session = self.session
        copy.attained_ns = self.attained_ns
        copy.prefix_runs = self.prefix_runs
        copy.assumed_hit_tokens = self.assumed_hit_tokens
        copy.attempt = self.attempt
        copy.may_repeat = self.may_repeat
        copy.outcome = self.outcome
        return copy

    def facts(self) -> RequestFacts:
        return (
            self.index,
            self.arrival_ns,
            self.num_prompt_tokens,
            self.priority,
            self.class_index,
            self.tenant,
            self.session,
            self.attained_ns,
            self.attempt,
        )

    def num_uncomputed_tokens(self) -> i64:
        return self.num_tokens - self.num_computed_tokens

    def num_output_tokens(self) -> i64:
        return self.num_tokens - self.num_prompt_tokens

    def is_queued(self) -> bool:
        return self.status == RequestStatus.WAITING or self.status == RequestStatus.RESIDENT

    def is_running(self) -> bool:
        return self.status == RequestStatus.RUNNING or self.status == RequestStatus.RUNNING_PREFILL

    def is_prefilled(self) -> bool:
        """Returns whether its first prefill has ended, even if it has been preempted since."""
        return self.prefilled_ns >= 0

    def has_remote_kv(self) -> bool:
        """Returns whether its KV is on a prefill replica or in host memory, with none of it on this GPU."""
        return self.num_blocks == 0 and self.num_host_blocks + self.num_pinned_blocks > 0

    def precedes(self, other: "Request") -> bool:
        return self.rank < other.rank or (self.rank == other.rank and self.arrival_order < other.arrival_order)

    def mark_scheduled(self, now_ns: i64) -> None:
        self.status = RequestStatus.SCHEDULED
        if self.scheduled_ns < 0:
            self.scheduled_ns = now_ns
        elif self.interrupted_since_ns >= 0:
            self.interrupted_ns += now_ns - self.interrupted_since_ns
            self.interrupted_since_ns = -1

    def mark_interrupted(self, now_ns: i64) -> None:
        if self.interrupted_since_ns < 0:
            self.interrupted_since_ns = now_ns

    def mark_preempted(self, now_ns: i64) -> None:
        self.num_preemptions += 1
        self.mark_interrupted(now_ns)

    def num_shared_tokens(self) -> i64:
        """Returns how many of its tokens, from the first, other requests may have too."""
        return self.prefix_runs[len(self.prefix_runs) - 1] if len(self.prefix_runs) > 0 else i64(0)

    def run_key(self, run: i64) -> i64:
        """Returns the key of its n-th run of tokens. Its own tokens follow the shared runs, under a negative key."""
        return self.prefix_runs[2 * run] if 2 * run < len(self.prefix_runs) else -1 - self.index

    def run_end(self, run: i64, block_size: i64, max_blocks: i64) -> i64:
        """Returns where its n-th run of tokens ends, in whole blocks and no further than `max_blocks`."""
        if 2 * run >= len(self.prefix_runs):
            return max_blocks
        return min(self.prefix_runs[2 * run + 1] // block_size, max_blocks)


def queue_position(request: Request) -> tuple[int, int]:
    """A key for sorting, in the order of `Request.precedes`."""
    return request.rank, request.arrival_order
