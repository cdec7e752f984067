"""The requests that gain one token in every step, advanced together."""

from typing import Final, final

from mypy_extensions import i64

from fleetfit.engine.containers.heap import RequestHeap
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.kv.last_blocks import LastBlocks
from fleetfit.engine.recording.gap_tracker import GapTracker
from fleetfit.engine.recording.gaps import GapHistograms
from fleetfit.engine.request import Request
from fleetfit.engine.steps.jump import Jump
from fleetfit.engine.steps.windows import Windows


@final
class Decoders:
    """Keeps only sums and a step counter. A request's own fields catch up when it leaves.

    Under speculation the counter advances by the tokens of a step.
    """

    def __init__(self, block_size: i64, window_tokens: i64, histograms: GapHistograms) -> None:
        self.count: i64 = 0
        self.context_tokens: i64 = 0
        self.by_last_step: Final = RequestHeap()
        self.windows: Final = Windows(window_tokens)
        self._step: i64 = 0
        self._first_end_step: i64 = NEVER
        self._last_token_ns: i64 = 0
        self._histograms: Final = histograms
        # Whether they have sat out a step since their last token.
        self.sat_out = False
        self._gaps: Final = GapTracker(histograms)
        self._block_size = block_size
        # Kept only from when memory is first tight, or somebody asks how much is in use.
        self._last_blocks: LastBlocks | None = None

    def join(self, request: Request) -> None:
        request.joined_step = self._step
        last_step = self._step + request.final_tokens - request.known
        self.by_last_step.push(request, last_step, request.ticket)
        self._first_end_step = min(self._first_end_step, last_step)
        self.count += 1
        self.context_tokens += request.known
        if self._last_blocks is not None:
            self._last_blocks.count(request.computed - self._step, 1)
        self._gaps.join(request.gap_group)
        self.windows.join(request.known, self._step)

    def leave(self, request: Request) -> None:
        self.by_last_step.remove(request)
        self._first_end_step = self.by_last_step.head_key() if self.by_last_step.size > 0 else i64(NEVER)
        steps = self._step - request.joined_step
        if steps > 0:
            request.known += steps
            request.computed += steps
            request.last_token_ns = self._last_token_ns
            request.max_gap_ns = max(request.max_gap_ns, self._gaps.longest_after_ns(request.joined_step))
        self.count -= 1
        self.context_tokens -= request.known
        if self._last_blocks is not None:
            self._last_blocks.count(request.computed - self._step, -1)
        self._gaps.leave(request.gap_group)
        self.windows.leave(request.known, self._step)
        if request.known > request.final_tokens:
            request.known = request.final_tokens
            request.computed = request.final_tokens - 1

    def advance(self, jump: Jump, tokens: i64) -> None:
        if self.sat_out:
            self._count_each_gap(jump.end_ns)
        else:
            self._gaps.count(jump)
        self._step += tokens
        self.context_tokens += self.count * tokens
        self._last_token_ns = jump.end_ns
        self._gaps.note_peak(jump, self._step)

    def _count_each_gap(self, now_ns: i64) -> None:
        """Those that joined while the others sat out have waited less."""
        self.sat_out = False
        for slot in range(self.count):
            request = self.by_last_step.items[slot]
            gap_ns = now_ns - (self._last_token_ns if request.joined_step < self._step else request.last_token_ns)
            self._histograms.add(request.gap_group, gap_ns)
            request.max_gap_ns = max(request.max_gap_ns, gap_ns)

    def known_tokens(self, request: Request) -> i64:
        return request.known + self._step - request.joined_step

    def measure_windows(self) -> i64:
        """Bring `windows` up to date. Returns the steps for which it grows at a constant rate."""
        self.windows.measure(self.count, self._step)
        return self.windows.steps_until_one_fills

    def blocks_after(self, steps: i64) -> i64:
        if self.count == 0:
            return 0
        computed = self.context_tokens + self.count * (steps - 1)
        return (computed + self._counted_blocks().unused_tokens(self.count, self._step + steps)) // self._block_size

    def steps_until_one_ends(self) -> i64:
        return self._first_end_step - self._step

    def surely_fit(self, blocks: i64, steps: i64) -> bool:
        """Most of the time there is room for these steps even if each of them wastes all but one token of a block."""
        return self.context_tokens + self.count * (steps + self._block_size - 2) <= blocks * self._block_size

    def steps_within(self, blocks: i64, steps: i64) -> i64:
        """How many of the next `steps` steps the decoders can take in this many blocks."""
        spare = blocks - self.blocks_after(0)
        if spare < 0:
            return 0
        return self._counted_blocks().steps_on(spare, self.count, self._step, steps)

    def _counted_blocks(self) -> LastBlocks:
        last_blocks = self._last_blocks
        if last_blocks is None:
            last_blocks = self._last_blocks = LastBlocks(self._block_size)
            for slot in range(self.count):
                request = self.by_last_step.items[slot]
                last_blocks.count(request.computed - request.joined_step, 1)
        return last_blocks
