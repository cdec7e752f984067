"""Rules 1 and 2 of scheduling a step, for a hybrid model."""

from itertools import chain

from reference.names import assumed_hit_tokens
from reference.plain_admission import first_in_line
from reference.ranks import in_order
from reference.schedule import Schedule


class HybridSchedule(Schedule):
    def __init__(self, replica, now_ns):
        super().__init__(replica, now_ns)
        self.hybrid = self.spec.hybrid
        self.size = self.spec.block_size
        # States that this step computes, and (sequence, blocks) of those that it saves in passing.
        self.pending = []
        self.checkpoints = []

    def schedule_running(self):
        running = self.replica.running
        self.decode_batch = [sequence for sequence in running if sequence.decoding]
        self.scheduled_tokens = dict.fromkeys(self.decode_batch, self.tokens_per_decode)
        for sequence in sorted(running, key=in_order):
            if sequence in running:
                self.serve(sequence)
        if sum(not sequence.decoding for sequence in running) > 1:
            self.replica.tally["several half prefilled"] += 1

    def serve(self, sequence):
        memory, start = self.memory, sequence.computed_tokens
        tokens = self.tokens_per_decode if sequence.decoding else self.chunk(sequence, start, sequence.junction_blocks)
        if tokens == 0:
            sequence.tokens_before_step = start
            self.replica.tally["chunk passed over"] += 1
            return
        self.slide(sequence)
        while not memory.can_take(sequence, memory.growth(sequence, len(sequence.blocks), start, start + tokens)):
            victim = self.victim()
            self.evict(victim)
            self.rule_1_preempted = True
            self.replica.tally["hybrid preemption"] += 1
            if victim is sequence:
                return
        self.add(sequence, tokens)

    def slide(self, sequence):
        lags = self.spec.async_scheduling and self.hybrid.frees_windows_after_step
        self.memory.give_up_behind(sequence, sequence.tokens_before_step if lags else sequence.computed_tokens)

    def chunk(self, sequence, start, junction_blocks):
        known, size = sequence.known_tokens, self.size
        end = min(known, start + self.budget_left)
        if not (self.memory.is_state and self.spec.chunked_prefill):
            return end - start
        if end < known and (size <= self.spec.token_budget or end // size * size > start):
            end = max(start, end // size * size)
        stops = [junction_blocks * size, self.memory.blocks_for(start) * size]
        if not self.hybrid.caches_state_within_chunk:
            stops.append((known - 1) // size * size)
        return min([end, *(stop for stop in stops if stop > start)]) - start

    def add(self, sequence, tokens):
        memory, start = self.memory, sequence.computed_tokens
        self.scheduled_tokens[sequence] = tokens
        sequence.tokens_before_step = start
        position = memory.checkpoint_position(sequence, start, start + tokens)
        if position is not None:
            checkpoint = memory.hold_local(sequence)
        memory.grow(sequence, start + tokens)
        if position is not None:
            self.checkpoints.append((sequence, memory.name_local(sequence, position, checkpoint)))
            self.pending += checkpoint
            self.replica.tally["state saved in passing"] += 1
        if sequence.decoding:
            memory.give_names(sequence, start)
        else:
            self.pending += memory.give_names(sequence, start + tokens)

    def admit_all(self):
        replica = self.replica
        while not self.rule_1_preempted and self.slot_is_free and self.budget_left > 0:
            if not (self.resident or replica.waiting):
                break
            head = first_in_line(replica, self.resident)
            if head.place is replica.resident:
                self.slide(head)
                self.start(head, 1)
            elif not (self.transfer(head) if head.source else self.start_waiting(head)):
                break
        for group in self.memory.groups:
            for sequence, blocks in self.checkpoints:
                self.memory.let_go(sequence, blocks[group])
        self.memory.evict()

    def start(self, sequence, tokens):
        if sequence.attempt.started_ns < 0:
            sequence.attempt.started_ns = self.now_ns
            sequence.attempt.cached_tokens = sequence.computed_tokens
        sequence.move(self.replica.running, self.now_ns)
        self.add(sequence, tokens)

    def first_need(self, sequence, hit, cached_tokens):
        full, local, drafts = self.memory.first_blocks(sequence, hit, cached_tokens)
        return sum(not block.holders for block in chain(full, drafts, *local.values()))

    def transfer(self, sequence):
        memory, tokens = self.memory, sequence.known_tokens
        hit = memory.full_hit(sequence.request, tokens)
        if not memory.can_take(sequence, self.first_need(sequence, hit, tokens)):
            return False
        self.note_admission(sequence)
        memory.begin(sequence, hit, tokens)
        memory.evict()
        memory.give_names(sequence, tokens, local=False)
        sequence.tokens_before_step = tokens
        self.replica.start_transfer(sequence, tokens - len(hit) * self.size, self.now_ns)
        return True

    def start_waiting(self, sequence):
        memory, request, known, tally = self.memory, sequence.request, sequence.known_tokens, self.replica.tally
        hit, full_hit = memory.hit(request, known), memory.full_hit(request, known)
        junction_blocks = len(full_hit) if self.hybrid.caches_shared_prefixes and len(full_hit) > len(hit) else 0
        cached = len(hit) * self.size
        if sequence.attempt.started_ns < 0:
            cached = max(cached, assumed_hit_tokens(self.spec, request))
        loaded = max(0, memory.host_cache.hit_tokens(sequence) - cached)
        cached += loaded

        tokens = self.chunk(sequence, cached, junction_blocks)
        if tokens == 0 or (cached + tokens < known and not self.spec.chunked_prefill):
            return False
        if memory.is_state and hit and set(memory.find_local(request, len(hit) - 1)) & set(self.pending):
            tally["hit waits for its state"] += 1
            return False
        have = memory.blocks_for(cached)
        growth = memory.growth(sequence, have, cached, cached + tokens)
        if self.spec.reserve_full_prompt:
            growth = max(growth, self.growth_asked_for(sequence, have, cached))
        if not memory.can_take(sequence, self.first_need(sequence, hit, cached) + growth):
            return False

        if hit:
            tally["hybrid hit"] += 1
        if len(hit) < len(full_hit):
            tally["hit cut short by local blocks"] += 1
        self.note_admission(sequence)
        self.loaded_tokens += loaded
        sequence.junction_blocks = junction_blocks
        sequence.computed_tokens = cached
        memory.begin(sequence, hit, cached)
        self.start(sequence, tokens)
        return True

    def growth_asked_for(self, sequence, have, cached):
        memory, known = self.memory, sequence.known_tokens
        if memory.is_state:
            return memory.growth(sequence, have, cached, known)
        steps = 2 if self.spec.async_scheduling and self.hybrid.frees_windows_after_step else 1
        most = 1 + memory.blocks_for(min(memory.reach_tokens + steps * self.spec.token_budget, self.spec.max_model_len))
        return memory.blocks_for(known) - have + self.hybrid.groups * max(0, min(memory.blocks_for(known), most) - have)
