"""The step-cost formula."""

from itertools import pairwise
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.batching.grants import Grants
from fleetfit.engine.spec import PoolSpec
from fleetfit.engine.steps.decoders import Decoders

# Compiled integers wrap silently. A few terms of this size (three days) still add up within 63 bits.
_MAX_TERM_PS: Final = 1 << 58
# Keeps the count of attention pairs, tokens times context, within 63 bits.
_MAX_STEP_TOKENS: Final = 1 << 36


@final
class StepTimer:
    """One serves a whole pool."""

    def __init__(self, pool: PoolSpec) -> None:
        cost = pool.cost
        self._stride: i64 = 1 if pool.draft is None else 1 + pool.draft.tokens
        self._draft_ps: i64 = 0 if pool.draft is None else pool.draft.step_ps
        self._load_token_ps: i64 = 0 if pool.host_cache is None else pool.host_cache.token_ps
        self._max_loaded: i64 = _MAX_TERM_PS // max(self._load_token_ps, 1)
        self._base_ps: i64 = cost.base_ps
        self._prefill_base_ps: i64 = cost.prefill_base_ps
        self._decode_base_ps: i64 = cost.decode_base_ps
        self._prefill_token_ps: i64 = cost.prefill_token_ps
        self._decode_token_ps: i64 = cost.decode_token_ps
        self._context_token_ps: i64 = cost.context_token_ps
        self._window_token_ps: i64 = cost.window_token_ps
        self._window_pair_ps: i64 = cost.window_pair_ps
        self._attention_pair_ps: i64 = cost.attention_pair_ps
        self._host_base_ps: i64 = cost.host_base_ps
        self._host_sequence_ps: i64 = cost.host_sequence_ps

        knots = cost.token_curve or ((0, 0), (1, 0))
        slopes_ps = [(right[1] - left[1]) // (right[0] - left[0]) for left, right in pairwise(knots)]
        self._knot_tokens: Final = vec[i64]([knot[0] for knot in knots[:-1]])
        self._knot_ps: Final = vec[i64]([knot[1] for knot in knots[:-1]])
        self._slope_ps: Final = vec[i64](slopes_ps)
        # `token_terms_ps` of steps with no prefill, by their tokens, as far as needed so far.
        self._decode_terms_ps = vec[i64]()

        token_ps = max(cost.prefill_token_ps, cost.decode_token_ps, cost.host_sequence_ps, max(slopes_ps), 1)
        self._max_tokens: i64 = min(_MAX_TERM_PS // token_ps, _MAX_STEP_TOKENS)
        self._max_context: i64 = _MAX_TERM_PS // max(cost.context_token_ps + cost.window_token_ps, 1)
        self._max_pairs: i64 = _MAX_TERM_PS // max(cost.attention_pair_ps + cost.window_pair_ps, 1)

    def gpu_ps(self, grants: Grants, decoders: Decoders) -> i64:
        context_tokens = decoders.context_tokens + grants.context_tokens
        if (
            context_tokens > self._max_context
            or grants.attention_pairs > self._max_pairs
            or grants.loaded_tokens > self._max_loaded
        ):
            raise OverflowError("one step would take days")
        prefill_tokens, decode_tokens = grants.prefill_tokens, decoders.count * self._stride + grants.decode_tokens
        return (
            (self.token_terms_ps(prefill_tokens, decode_tokens) if prefill_tokens > 0 else self._look_up(decode_tokens))
            + (self._draft_ps if decoders.count > 0 else i64(0))
            + self._load_token_ps * grants.loaded_tokens
            + self._attention_pair_ps * grants.attention_pairs
            + self._window_pair_ps * grants.window_pairs
            + self._context_token_ps * context_tokens
            + self._window_token_ps * (decoders.windows.tokens + grants.window_context_tokens)
        )

    def decode_ps(self, decoders: Decoders) -> i64:
        """`gpu_ps` of a step with no grants."""
        if decoders.context_tokens > self._max_context:
            raise OverflowError("one step would take days")
        return (
            self._look_up(decoders.count * self._stride)
            + self._draft_ps
            + self._context_token_ps * decoders.context_tokens
            + self._window_token_ps * decoders.windows.tokens
        )

    def token_terms_ps(self, prefill_tokens: i64, decode_tokens: i64) -> i64:
        """The part of the GPU's time that does not depend on context lengths."""
        if prefill_tokens + decode_tokens > self._max_tokens:
            raise OverflowError("one step would take days")
        total_ps = self._base_ps + self._curve_ps(prefill_tokens + decode_tokens)
        if prefill_tokens > 0:
            total_ps += self._prefill_base_ps + self._prefill_token_ps * prefill_tokens
        if decode_tokens > 0:
            total_ps += self._decode_base_ps + self._decode_token_ps * decode_tokens
        return total_ps

    def growth_ps(self, decoders: Decoders) -> i64:
        """How much longer each of these decoders' steps is than the last."""
        return self._context_token_ps * decoders.count + self._window_token_ps * decoders.windows.filling

    def host_ps(self, sequences: i64) -> i64:
        return self._host_base_ps + self._host_sequence_ps * sequences

    def _look_up(self, decode_tokens: i64) -> i64:
        while len(self._decode_terms_ps) <= decode_tokens:
            self._decode_terms_ps = append(self._decode_terms_ps, self.token_terms_ps(0, len(self._decode_terms_ps)))
        return self._decode_terms_ps[decode_tokens]

    def _curve_ps(self, tokens: i64) -> i64:
        knot: i64 = 0
        span: i64 = len(self._knot_ps)
        while span > 1:
            half = span >> 1
            middle = knot + half
            knot = middle if self._knot_tokens[middle] <= tokens else knot
            span -= half
        return self._knot_ps[knot] + self._slope_ps[knot] * (tokens - self._knot_tokens[knot])
