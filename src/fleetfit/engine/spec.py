"""What the engine is told about a fleet. Plain values, so they hash, compare and pickle."""

from dataclasses import dataclass, fields, replace
from typing import Final

UNLIMITED: Final = 1 << 40


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """Coefficients of a step's duration, in whole picoseconds. docs/simulator.md has the formula."""

    base_ps: int = 0
    prefill_base_ps: int = 0
    decode_base_ps: int = 0
    prefill_token_ps: int = 0
    decode_token_ps: int = 0
    context_token_ps: int = 0
    attention_pair_ps: int = 0
    # The same two terms for layers that attend only to the last `window_tokens`.
    window_token_ps: int = 0
    window_pair_ps: int = 0
    window_tokens: int = 0
    # (tokens in the step, ps) knots of a rising line: none, or two or more starting at 0 tokens.
    token_curve: tuple[tuple[int, int], ...] = ()
    host_base_ps: int = 0
    host_sequence_ps: int = 0

    def scaled(self, factor: float) -> "StepCost":
        """Every step takes `factor` times as long."""
        terms = {f.name: round(getattr(self, f.name) * factor) for f in fields(self) if f.name.endswith("_ps")}
        curve = tuple((tokens, round(ps * factor)) for tokens, ps in self.token_curve)
        return replace(self, token_curve=curve, **terms)


@dataclass(frozen=True, kw_only=True)
class SwapSpec:
    """Host memory behind a link that copies a token's KV in `token_ps`, in each direction at once."""

    host_blocks: int
    token_ps: int
    watermark_blocks: int = UNLIMITED


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    """Identical replicas behind one router.

    The caller makes sure that `max_num_seqs <= token_budget`, that the blocks hold one request of `max_model_len`
    and, without chunked prefill, that the budget does too. Then any accepted request can finish alone.
    """

    cost: StepCost
    replicas: int = 1
    router: str = "least-loaded"
    scheduler: str = "fcfs"
    token_budget: int = UNLIMITED
    max_num_seqs: int = UNLIMITED
    max_model_len: int = UNLIMITED
    block_size: int = 1
    blocks: int = UNLIMITED
    chunked_prefill: bool = True
    reserve_full_prompt: bool = True
    truncate_output: bool = True
    async_scheduling: bool = False
    # Blocks that a request holds besides those of its tokens: sliding windows and recurrent state.
    sequence_blocks: int = 0
    reuse_own_blocks: bool = False
    separate_first_token: bool = False
    # Steps a turn: one for each level of `mlfq`, or one for `round-robin`.
    quanta: tuple[int, ...] = (UNLIMITED,)
    skip_join: bool = False
    boost_ns: int | None = None
    # For `earliest-deadline`: the time allowed to each class.
    deadlines_ns: tuple[int, ...] = (0,)
    # At most one of these. With neither, eviction is by recompute.
    swap: SwapSpec | None = None
    swap_delay_ns: int | None = None


@dataclass(frozen=True, kw_only=True)
class LinkSpec:
    """Takes `token_ps` for each prompt token, plus `latency_ns`."""

    latency_ns: int = 0
    token_ps: int = 0


@dataclass(frozen=True, kw_only=True)
class FleetSpec:
    """One pool that does everything, or a prefill pool and then a decode pool joined by `transfer`."""

    pools: tuple[PoolSpec, ...]
    transfer: LinkSpec = LinkSpec()
    # HTTP and tokenising: a delay between the client and the router, which requests do not queue for.
    front_end: LinkSpec = LinkSpec()
    max_in_flight: int = UNLIMITED
    # Closed-loop clients: a request arrives when it is sent, whatever its arrival column says.
    closed_loop: bool = False
    send_until_ns: int | None = None
    records_timeline: bool = False
