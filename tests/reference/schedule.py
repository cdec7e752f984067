"""A step being scheduled: rule 1, and the moves that both kinds of admission are made of."""

from reference.names import shareable_tokens
from reference.offer import make_offer
from reference.plain_admission import first_in_line
from reference.ranks import in_order


class Schedule:
    def __init__(self, replica, now_ns):
        self.replica = replica
        self.spec = replica.spec
        self.memory = replica.memory
        self.now_ns = now_ns
        # Tokens by sequence, in the order they were scheduled. Those of the decode batch include drafts.
        self.scheduled_tokens = {}
        self.decode_batch = []
        self.sitting_out = []
        self.loaded_tokens = 0
        self.rule_1_preempted = False
        self.evicted = False
        self.stall_ns = 0

    @property
    def tokens_per_decode(self):
        return 1 + (self.spec.draft.tokens if self.spec.draft else 0)

    @property
    def budget_per_decode(self):
        """What one request of the decode batch takes of the budget."""
        return 0 if self.spec.prefill_first else self.tokens_per_decode

    @property
    def budget_left(self):
        unbudgeted_tokens = len(self.decode_batch) * (self.tokens_per_decode - self.budget_per_decode)
        return self.spec.token_budget - sum(self.scheduled_tokens.values()) + unbudgeted_tokens

    @property
    def slot_is_free(self):
        replica = self.replica
        return len(replica.running) + len(replica.in_flight) + len(replica.deferred_frees) < self.spec.max_num_seqs

    @property
    def resident(self):
        """Under async scheduling, a pass does not see the latest landings."""
        return [sequence for sequence in self.replica.resident if sequence not in self.replica.unseen_landings]

    @property
    def has_prompt(self):
        replica = self.replica
        if any(not sequence.decoding for sequence in replica.running):
            return True
        if not (replica.waiting and self.slot_is_free):
            return False
        head = first_in_line(replica, [])
        return not self.could_not_finish(head, make_offer(self, head, self.spec.token_budget))

    def schedule_running(self):
        while True:
            wanted = self.wanted_tokens()
            needed_blocks = sum(self.memory.extra_blocks(s, s.computed_tokens + n) for s, n in wanted.items())
            if self.memory.has_room(needed_blocks, self.replica.host.outgoing_blocks):
                break
            self.evict(self.victim())
            self.rule_1_preempted = True
        self.decode_batch = [sequence for sequence in wanted if sequence.decoding]
        for sequence, tokens in wanted.items():
            self.add(sequence, tokens)

    def wanted_tokens(self):
        running = self.replica.running
        wanted = {sequence: self.tokens_per_decode for sequence in running if sequence.decoding}
        budget_tokens = self.spec.token_budget - len(wanted) * self.budget_per_decode
        for sequence in running:
            if not sequence.decoding and self.replica.is_held:
                self.replica.tally["chunk held"] += 1
            elif not sequence.decoding:
                wanted[sequence] = min(sequence.gap_tokens, budget_tokens)
                budget_tokens -= wanted[sequence]
        return wanted

    def victim(self):
        replica = self.replica
        if replica.is_preemptive:
            return max(replica.running + self.resident, key=in_order)
        victim = last = max(replica.running, key=in_order)
        if replica.counters:
            victim = max(replica.running, key=lambda s: (replica.counters.of(s), in_order(s)))
        elif self.spec.prefill_first and self.spec.scheduler == "fcfs":
            victim = max(
                replica.running, key=lambda s: (-s.attempt.generated_tokens, s.request.prompt_tokens, in_order(s))
            )
        if victim is not last:
            replica.tally[f"victim is not the last under {self.spec.scheduler}"] += 1
        return victim

    def add(self, sequence, tokens, hit=()):
        self.scheduled_tokens[sequence] = tokens
        tokens_after = sequence.computed_tokens + tokens
        self.memory.take(sequence, tokens_after, min(tokens_after, shareable_tokens(sequence.request)), hit)

    def withdraw(self, sequence):
        """Only a request of the decode batch can lose its scheduled tokens."""
        if sequence in self.scheduled_tokens:
            del self.scheduled_tokens[sequence]
            self.decode_batch.remove(sequence)
            self.memory.shrink_to_computed(sequence)

    def put_prefill_first(self):
        if self.spec.prefill_first and any(not sequence.decoding for sequence in self.scheduled_tokens):
            self.sitting_out = list(self.decode_batch)
            for sequence in self.sitting_out:
                self.withdraw(sequence)
                self.replica.tally["decoder sits out"] += 1

    def evict(self, sequence):
        self.replica.decode_steps_since_eviction = 0
        self.preempt(sequence)

    def preempt(self, sequence):
        replica = self.replica
        self.withdraw(sequence)
        self.evicted = True
        replica.tally[f"preemption in {replica.role} pool"] += 1
        if sequence.place is replica.resident:
            replica.tally["resident request evicted"] += 1
        if any(len(block.holders) > 1 for block in sequence.blocks):
            replica.tally["victim shares blocks"] += 1
        if replica.host.has_room_for(sequence):
            replica.host.page_out(sequence, self.now_ns)
            return
        if self.spec.swap:
            replica.tally["host full"] += 1
        replica.drop_kv(sequence, self.now_ns)

    def blocked_whatever_is_free(self, sequence, offer):
        if self.replica.is_held and not sequence.decoding:
            return True
        if sequence.host_blocks and self.replica.host.paging_in:
            self.replica.tally["page-in waits for another"] += 1
            return True
        return (offer.cut_short and not self.spec.chunked_prefill) or self.could_not_finish(sequence, offer)

    def could_not_finish(self, sequence, offer):
        """TensorRT-LLM's rule."""
        replica = self.replica
        if not self.spec.reserve_full_output or sequence.blocks:
            return False
        ended = [other for other in replica.deferred_frees if other.place is None]
        holders = [other for other in (*replica.unfinished, *ended) if other.blocks]
        owed_blocks = sum(self.blocks_to_finish(other) - other.held_blocks for other in holders)
        own_blocks = self.blocks_to_finish(sequence) - sum(bool(block.holders) for block in offer.hit)
        if owed_blocks + own_blocks <= self.memory.free_blocks:
            return False
        if self.memory.has_room(offer.needed_blocks):
            replica.tally["no room to finish"] += 1
        return True

    def blocks_to_finish(self, sequence):
        tokens = sequence.request.prompt_tokens
        if self.replica.role != "prefill":
            tokens += sequence.request.output_tokens - 1 + (self.spec.draft.tokens if self.spec.draft else 0)
        return self.memory.blocks_for(tokens) + self.spec.sequence_blocks

    def fits(self, offer):
        fits = self.memory.has_room(offer.needed_blocks)
        if not fits and self.memory.has_room(offer.needed_blocks - offer.reserved_blocks):
            self.replica.tally["no room for output"] += 1
        return fits

    def fetch_kv(self, sequence, offer):
        self.note_admission(sequence)
        if sequence.source:
            self.memory.take(sequence, sequence.known_tokens, shareable_tokens(sequence.request), offer.hit)
            tokens = sequence.request.prompt_tokens - len(offer.hit) * self.spec.block_size
            self.replica.start_transfer(sequence, tokens, self.now_ns)
        else:
            self.replica.host.page_in(sequence, self.now_ns)

    def admit(self, sequence, offer):
        self.note_admission(sequence)
        self.tally_hit(sequence, offer)
        if sequence.attempt.started_ns < 0:
            sequence.attempt.started_ns = self.now_ns
            sequence.attempt.cached_tokens = offer.cached_tokens
        sequence.computed_tokens += offer.cached_tokens
        self.loaded_tokens += offer.loaded_tokens
        sequence.move(self.replica.running, self.now_ns)
        self.add(sequence, offer.tokens, offer.hit)

    def note_admission(self, sequence):
        if self.replica.counters and not sequence.admitted:
            self.replica.counters.charge_prompt(sequence.request)
        sequence.admitted = True

    def tally_hit(self, sequence, offer):
        tally = self.replica.tally
        if offer.loaded_tokens:
            tally["host hit"] += 1
        elif offer.cached_tokens > len(offer.hit) * self.spec.block_size:
            tally["assumed hit"] += 1
        if offer.hit and sequence.recovering:
            tally["own blocks reused"] += 1
        elif offer.hit:
            tally["retry finds its own blocks" if "request" in offer.hit[-1].name else "prefix hit"] += 1
