"""How full the decoders' last blocks are, at any step."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64


@final
class LastBlocks:
    """A decoder's phase is (computed - step) modulo the block size, which never changes while it decodes."""

    def __init__(self, block_size: i64) -> None:
        self._size = block_size
        self._by_phase: Final = vec[i64]([0] * block_size)
        self._phase_sum: i64 = 0
        # The phase whose blocks were just full at the step last asked about, and the decoders with a higher one.
        self._full_phase: i64 = 0
        self._above: i64 = 0

    def count(self, offset: i64, change: i64) -> None:
        """A decoder with this (computed - step) joins or leaves."""
        phase = self._phase(offset)
        self._by_phase[phase] += change
        self._phase_sum += change * phase
        self._above += change * i64(phase > self._full_phase)

    def unused_tokens(self, decoders: i64, step: i64) -> i64:
        """Each decoder has room for (full phase - its phase) modulo the block size."""
        full_phase = self._phase(-step)
        above = self._above
        for phase in range(full_phase + 1, self._full_phase + 1):
            above += self._by_phase[phase]
        for phase in range(self._full_phase + 1, full_phase + 1):
            above -= self._by_phase[phase]
        self._full_phase, self._above = full_phase, above
        return decoders * full_phase - self._phase_sum + above * self._size

    def steps_on(self, spare_blocks: i64, decoders: i64, step: i64, most: i64) -> i64:
        """How many steps from this one the spare blocks last for."""
        # Each decoder takes one block in every `size` steps; walk through the last, partial round.
        rounds = spare_blocks // decoders
        spare_blocks -= rounds * decoders
        taken = rounds * self._size
        phase = self._phase(-step)
        while taken < most and self._by_phase[phase] <= spare_blocks:
            spare_blocks -= self._by_phase[phase]
            phase = phase - 1 if phase > 0 else self._size - 1
            taken += 1
        return min(taken, most)

    def _phase(self, offset: i64) -> i64:
        """Blocks are nearly always a power of two long, which saves a division."""
        mask = self._size - 1
        return offset & mask if self._size & mask == 0 else offset % self._size
