"""`--preemption-mode swap`: host memory and its link. Without a SwapSpec it never has room."""

from reference.ranks import in_order
from reference.step_time import PS_PER_NS


class Host:
    def __init__(self, replica):
        self.replica = replica
        self.spec = replica.spec.swap
        self.free_blocks = self.spec.host_blocks if self.spec else 0
        self.paging_out = []
        self.paging_in = []

    @property
    def outgoing_blocks(self):
        return sum(sequence.held_blocks for sequence in self.paging_out)

    def has_room_for(self, sequence):
        return sequence.held_blocks <= self.free_blocks

    def copy_ns(self, sequence):
        return max(1, sequence.computed_tokens * self.spec.token_ps // PS_PER_NS)

    def page_out(self, sequence, now_ns):
        link_free_ns = self.paging_out[-1].due_ns if self.paging_out else now_ns
        sequence.due_ns = link_free_ns + self.copy_ns(sequence)
        sequence.host_blocks = sequence.held_blocks
        self.free_blocks -= sequence.held_blocks
        self.replica.memory.release_for_page_out(sequence)
        sequence.move(self.paging_out, now_ns)
        sequence.attempt.preemptions += 1
        self.replica.totals["swapped_out_tokens"] += sequence.computed_tokens
        self.replica.tally[f"page-out in {self.replica.role} pool"] += 1

    def release(self, sequence):
        self.free_blocks += sequence.host_blocks
        sequence.host_blocks = 0

    def page_in(self, sequence, now_ns):
        self.replica.memory.take(sequence, sequence.known_tokens, named_tokens=sequence.computed_tokens)
        if any(len(block.holders) > 1 for block in sequence.blocks):
            self.replica.tally["page-in shares blocks"] += 1
        sequence.due_ns = now_ns + self.copy_ns(sequence)
        sequence.move(self.paging_in, now_ns)
        self.replica.totals["swapped_in_tokens"] += sequence.computed_tokens

    def finish_copies(self, now_ns):
        for sequence in list(self.paging_out):
            if sequence.due_ns <= now_ns:
                self.replica.memory.release(sequence)
                sequence.move(self.replica.waiting, now_ns)
        for sequence in list(self.paging_in):
            if sequence.due_ns <= now_ns:
                self.release(sequence)
                sequence.move(self.replica.resident, now_ns)

    def stall_ns(self, now_ns):
        """How long until the blocks that running requests have overdrawn are free."""
        lacking_blocks = -self.replica.memory.free_blocks
        until_ns = now_ns
        for sequence in self.paging_out:
            if lacking_blocks > 0:
                lacking_blocks -= sequence.held_blocks
                until_ns = sequence.due_ns
        assert lacking_blocks <= 0, "over capacity"
        return until_ns - now_ns

    def keep_to_watermark(self, schedule):
        while schedule.resident and schedule.memory.used_blocks - self.outgoing_blocks > self.spec.watermark_blocks:
            last = max(schedule.resident, key=in_order)
            if not self.has_room_for(last):
                return
            schedule.preempt(last)
            self.replica.tally["page-out at the watermark"] += 1
