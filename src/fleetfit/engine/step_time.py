"""How long steps take: what is in a step, the cost formula, and the closed form for a run of decode steps."""

from itertools import pairwise
from math import sqrt
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from fleetfit.engine.heaps import NEVER, RequestList
from fleetfit.engine.request import Request
from fleetfit.engine.spec import PS_PER_NS, PoolSpec

# Compiled integers wrap silently. A few terms of this size (three days) still add up within 63 bits.
_MAX_TERM_PS: Final = 1 << 58
# This keeps the count of attention pairs, which is tokens times context, within 63 bits.
_MAX_STEP_TOKENS: Final = 1 << 36
# Within these three limits, a jump's length in picoseconds fits in 63 bits. Beyond them it is a single step.
MAX_JUMP_STEPS: Final = 1 << 13
_MAX_FIRST_PS: Final = 1 << 48
MAX_GROWTH_PS: Final = 1 << 35


@final
class SchedulerOutput:
    """What a scheduler has put in one step, with all the sums that the step's time depends on.

    The decode batch is given by its sums alone. The other requests are listed: they are prefill chunks, and the first
    decodes of requests that come back to the batch. A scheduler reuses one object for all its steps.
    """

    def __init__(self, window_tokens: i64) -> None:
        self._window_tokens = window_tokens
        self.requests: Final = RequestList()
        self.num_prefill_tokens: i64 = 0
        self.num_decode_tokens: i64 = 0
        self.attention_pairs: i64 = 0
        self.window_pairs: i64 = 0
        self.context_tokens: i64 = 0
        self.window_context_tokens: i64 = 0
        # The step loads this many cached tokens from host memory.
        self.num_loaded_tokens: i64 = 0

        self.batch_size: i64 = 0
        self.batch_context_tokens: i64 = 0
        self.batch_window_tokens: i64 = 0
        # This many of the batch have yet to fill their sliding window, and one will fill it after these steps.
        self.batch_filling_windows: i64 = 0
        self.steps_until_window_fills: i64 = NEVER

        self.has_preempted = False
        # The step waits this long for blocks that are being swapped out.
        self.stall_ns: i64 = 0

    def is_empty(self) -> bool:
        return self.batch_size + self.requests.size == 0

    def add(self, request: Request, num_new_tokens: i64, num_loaded_tokens: i64) -> None:
        """Adds the tokens that follow those which the request has computed."""
        self.requests.append(request)
        self.num_loaded_tokens += num_loaded_tokens
        if request.is_decoding:
            self.num_decode_tokens += 1
            self.context_tokens += request.num_tokens
            self.window_context_tokens += min(request.num_tokens, self._window_tokens)
            return
        start = request.num_computed_tokens
        self.num_prefill_tokens += num_new_tokens
        self.attention_pairs += num_new_tokens * start + ((num_new_tokens * (num_new_tokens + 1)) >> 1)
        if self._window_tokens > 0:
            self.window_pairs += self._window_pairs_through(start + num_new_tokens) - self._window_pairs_through(start)

    def set_batch(self, size: i64, context_tokens: i64) -> None:
        self.batch_size = size
        self.batch_context_tokens = context_tokens

    def set_batch_windows(self, window_tokens: i64, num_filling: i64, steps_until_one_fills: i64) -> None:
        self.batch_window_tokens = window_tokens
        self.batch_filling_windows = num_filling
        self.steps_until_window_fills = steps_until_one_fills

    def clear(self) -> None:
        """Starts a new step. The batch's sums and the stall are left, since they are set anew for each step."""
        self.has_preempted = False
        if self.requests.size > 0:
            self.requests.clear()
            self.num_prefill_tokens = self.num_decode_tokens = self.num_loaded_tokens = 0
            self.attention_pairs = self.window_pairs = 0
            self.context_tokens = self.window_context_tokens = 0

    def _window_pairs_through(self, position: i64) -> i64:
        inside = min(position, self._window_tokens)
        return ((inside * (inside + 1)) >> 1) + (position - inside) * self._window_tokens


@final
class StepTimer:
    """The cost formula of docs/simulator.md, with one pool's coefficients."""

    def __init__(self, pool: PoolSpec) -> None:
        cost = pool.cost
        self._tokens_per_decode: i64 = pool.tokens_per_decode
        self._draft_ps: i64 = 0 if pool.draft is None else pool.draft.step_ps
        self._load_token_ps: i64 = 0 if pool.host_cache is None else pool.host_cache.token_ps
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

        self._token_curve: Final = _Curve(cost.token_curve)
        self.expert_curve: Final = _Curve(cost.expert_curve)
        # This remembers `token_terms_ps` for steps with no prefill, by their number of tokens.
        self._decode_table_ps = vec[i64]()

        token_ps = max(cost.prefill_token_ps, cost.decode_token_ps, cost.host_sequence_ps, 1)
        self._max_tokens: i64 = min(_MAX_TERM_PS // token_ps, _MAX_STEP_TOKENS)
        self._max_context: i64 = _MAX_TERM_PS // max(cost.context_token_ps + cost.window_token_ps, 1)
        self._max_pairs: i64 = _MAX_TERM_PS // max(cost.attention_pair_ps + cost.window_pair_ps, 1)
        self._max_loaded: i64 = _MAX_TERM_PS // max(self._load_token_ps, 1)

    def gpu_ps(self, step: SchedulerOutput) -> i64:
        context_tokens = step.batch_context_tokens + step.context_tokens
        if context_tokens > self._max_context:
            raise OverflowError("one step would take days")
        total_ps = (
            self._context_token_ps * context_tokens
            + self._window_token_ps * (step.batch_window_tokens + step.window_context_tokens)
            + (self._draft_ps if step.batch_size > 0 else i64(0))
        )
        decode_tokens = self.decode_tokens(step)
        if step.num_prefill_tokens == 0:
            return total_ps + self._decode_terms_ps(decode_tokens)
        if step.attention_pairs > self._max_pairs or step.num_loaded_tokens > self._max_loaded:
            raise OverflowError("one step would take days")
        return (
            total_ps
            + self.token_terms_ps(step.num_prefill_tokens, decode_tokens)
            + self._attention_pair_ps * step.attention_pairs
            + self._window_pair_ps * step.window_pairs
            + self._load_token_ps * step.num_loaded_tokens
        )

    def decode_tokens(self, step: SchedulerOutput) -> i64:
        return step.batch_size * self._tokens_per_decode + step.num_decode_tokens

    def growth_ps(self, step: SchedulerOutput) -> i64:
        """Returns how much longer the GPU takes each time that the step's decode batch runs again."""
        return self._context_token_ps * step.batch_size + self._window_token_ps * step.batch_filling_windows

    def chunk_growth_ps(self, step: SchedulerOutput) -> i64:
        """Returns how much longer each equal chunk takes than the one before, whose tokens it attends to."""
        return self._attention_pair_ps * step.num_prefill_tokens * step.num_prefill_tokens

    def host_ps(self, num_requests: i64) -> i64:
        return self._host_base_ps + self._host_sequence_ps * num_requests

    def token_terms_ps(self, prefill_tokens: i64, decode_tokens: i64) -> i64:
        """Returns the part of the GPU's time that does not depend on context lengths."""
        if prefill_tokens + decode_tokens > self._max_tokens:
            raise OverflowError("one step would take days")
        total_ps = self._base_ps + self._token_curve.at_ps(prefill_tokens + decode_tokens)
        if prefill_tokens > 0:
            total_ps += self._prefill_base_ps + self._prefill_token_ps * prefill_tokens
        if decode_tokens > 0:
            total_ps += self._decode_base_ps + self._decode_token_ps * decode_tokens
        return total_ps

    def _decode_terms_ps(self, decode_tokens: i64) -> i64:
        while len(self._decode_table_ps) <= decode_tokens:
            self._decode_table_ps = append(self._decode_table_ps, self.token_terms_ps(0, len(self._decode_table_ps)))
        return self._decode_table_ps[decode_tokens]


@final
class _Curve:
    """A broken line of picoseconds against tokens. With no knots it is zero everywhere."""

    def __init__(self, knots: tuple[tuple[int, int], ...]) -> None:
        knots = knots or ((0, 0), (1, 0))
        slopes_ps = [(right[1] - left[1]) // (right[0] - left[0]) for left, right in pairwise(knots)]
        self._knot_tokens: Final = vec[i64]([knot[0] for knot in knots[:-1]])
        self._knot_ps: Final = vec[i64]([knot[1] for knot in knots[:-1]])
        self._slope_ps: Final = vec[i64](slopes_ps)
        self._max_tokens: i64 = _MAX_TERM_PS // max(max(slopes_ps), 1)

    def at_ps(self, tokens: i64) -> i64:
        if tokens > self._max_tokens:
            raise OverflowError("one step would take days")
        knot: i64 = 0
        span: i64 = len(self._knot_ps)
        while span > 1:
            half = span >> 1
            middle = knot + half
            knot = middle if self._knot_tokens[middle] <= tokens else knot
            span -= half
        return self._knot_ps[knot] + self._slope_ps[knot] * (tokens - self._knot_tokens[knot])


@final
class Jump:
    """The steps that a replica is running, or ran last. Step `k`, from 0, takes `first_ps + k * growth_ps`.

    While a batch only decodes, or does so beside equal chunks of one prompt, each step is longer than the last by a
    constant, so the end of any number of steps has a closed form. The engine jumps there, with the same result as if it
    had stepped. Any other step is a jump of one.
    """

    def __init__(self) -> None:
        self.start_ns: i64 = -1
        self.end_ns: i64 = -1
        self.steps: i64 = 0
        self.first_ps: i64 = 0
        self.growth_ps: i64 = 0
        # Rounding down took these from `start_ns` and `end_ns`. A jump that follows at once carries the rest over.
        self._start_rest_ps: i64 = 0
        self._end_rest_ps: i64 = 0

    def begin(self, now_ns: i64, first_ps: i64, growth_ps: i64, floor_ps: i64, steps: i64) -> None:
        """Starts up to `steps` steps, of which none is shorter than the floor. It ends where they outgrow the floor."""
        if floor_ps < PS_PER_NS:
            floor_ps = PS_PER_NS
        if first_ps < floor_ps:
            if growth_ps > 0:
                steps = min(steps, (floor_ps - first_ps) // growth_ps + 1)
            first_ps = floor_ps
            growth_ps = 0
        if first_ps > _MAX_FIRST_PS or growth_ps > MAX_GROWTH_PS:
            steps = 1
        self._start_rest_ps = self._end_rest_ps if self.end_ns == now_ns else i64(0)
        self.start_ns = now_ns
        self.first_ps = first_ps
        self.growth_ps = growth_ps
        self._end_after(min(steps, i64(MAX_JUMP_STEPS)))

    def stand_for(self, start_ns: i64, end_ns: i64, steps: i64, longest_ps: i64) -> None:
        """Sums up steps that were timed elsewhere, as far as a scheduler needs to know of them."""
        self.start_ns = start_ns
        self.end_ns = end_ns
        self.steps = steps
        self.first_ps = longest_ps

    def end_by(self, time_ns: i64, extra_steps: i64) -> None:
        """Shortens the jump to the first step that ends at or after this time, and `extra_steps` more."""
        if self.steps > 1 + extra_steps and time_ns < self.end_ns:
            steps = self.steps_to_reach(max(time_ns, self.start_ns + 1)) + extra_steps
            if steps < self.steps:
                self._end_after(steps)

    def steps_to_reach(self, time_ns: i64) -> i64:
        """Returns the fewest steps that end at or after a time within the jump."""
        target_ps = (time_ns - self.start_ns) * PS_PER_NS
        steps = target_ps // self.first_ps + 1
        # Where growth adds a step or more, floats guess the root of the quadratic. Integers then confirm it.
        if steps > self.steps or self.growth_ps * steps * steps > self.first_ps:
            linear = float(self.first_ps) - 0.5 * float(self.growth_ps)
            root = sqrt(linear * linear + 2.0 * float(self.growth_ps) * float(target_ps))
            steps = int(2.0 * float(target_ps) / (linear + root)) + 1
        while steps > 1 and self._elapsed_ps(steps - 1) >= target_ps:
            steps -= 1
        while self._elapsed_ps(steps) < target_ps:
            steps += 1
        return steps

    def last_step_start_ns(self) -> i64:
        return self.start_ns + self._elapsed_ps(self.steps - 1) // PS_PER_NS

    def last_step_ps(self) -> i64:
        return self.first_ps + self.growth_ps * (self.steps - 1)

    def _end_after(self, steps: i64) -> None:
        elapsed_ps = self._elapsed_ps(steps)
        self.steps = steps
        elapsed_ns = elapsed_ps // PS_PER_NS
        self.end_ns = self.start_ns + elapsed_ns
        self._end_rest_ps = elapsed_ps - elapsed_ns * PS_PER_NS

    def _elapsed_ps(self, steps: i64) -> i64:
        return self._start_rest_ps + self.first_ps * steps + self.growth_ps * ((steps * (steps - 1)) >> 1)
