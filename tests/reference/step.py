"""A step that has been scheduled: what it costs, and what its requests get from it."""

from reference import quanta, ranks
from reference.step_time import gpu_ps, host_ps

MILLION = 1_000_000


class Step:
    def __init__(self, schedule):
        replica = self.replica = schedule.replica
        spec = self.spec = schedule.spec
        self.schedule = schedule
        self.tally = replica.tally
        self.speculates = bool(spec.draft and schedule.decode_batch)
        self.gpu_ps, self.host_ps = (
            gpu_ps(spec.cost, schedule.scheduled_tokens),
            host_ps(spec.cost, schedule.scheduled_tokens),
        )
        if self.speculates:
            self.gpu_ps += spec.draft.step_ps
        if schedule.loaded_tokens:
            self.gpu_ps += schedule.loaded_tokens * spec.host_cache.token_ps
        self.end_ns = None

    def end(self, now_ns):
        """Returns the sequences that ended here, in the order they were scheduled."""
        replica, schedule = self.replica, self.schedule
        self.end_ns = now_ns
        if schedule.decode_batch:
            replica.decode_steps_since_eviction += 1
        accepted_tokens = self.accept_drafts()
        charged = [sequence for sequence in schedule.scheduled_tokens if not sequence.recovering]
        ended = []
        for sequence, tokens in schedule.scheduled_tokens.items():
            if sequence in schedule.decode_batch:
                has_ended = self.decode(sequence, accepted_tokens)
            else:
                has_ended = self.advance(sequence, tokens)
            if has_ended:
                stays_pinned = replica.role == "prefill" and not sequence.attempt.aborted
                sequence.move(replica.pinned if stays_pinned else None, self.end_ns)
                if stays_pinned:
                    replica.memory.pin(sequence)
                ended.append(sequence)
            else:
                ranks.refresh_oracle_rank(replica, sequence)
        if replica.has_quanta:
            quanta.charge(replica, [sequence for sequence in charged if sequence not in ended])
            quanta.boost(replica, self.end_ns)
        return ended

    def accept_drafts(self):
        if not self.speculates:
            return 1
        credit = self.replica.draft_credit_millionths + self.spec.draft.yield_millionths
        tokens, self.replica.draft_credit_millionths = divmod(credit, MILLION)
        if tokens > 1:
            self.tally["drafts accepted"] += 1
        return tokens

    def decode(self, sequence, accepted_tokens):
        """Returns whether this request of the decode batch has ended."""
        tokens = min(accepted_tokens, sequence.request.output_tokens - sequence.attempt.generated_tokens)
        if tokens < accepted_tokens:
            self.tally["drafts beyond the end"] += 1
        sequence.computed_tokens += tokens
        self.replica.memory.shrink_to_computed(sequence)
        return self.emit(sequence, tokens)

    def advance(self, sequence, tokens):
        """Returns whether the sequence has ended here."""
        replica, attempt = self.replica, sequence.attempt
        sequence.computed_tokens += tokens
        if sequence.gap_tokens > 0:
            if replica.is_preemptive:
                sequence.move(replica.resident, self.end_ns)
            return False
        is_first_prefill = not attempt.finished_a_prefill
        attempt.finished_a_prefill = True
        if replica.role == "prefill":
            return True
        sequence.decoding = True
        if is_first_prefill and self.spec.separate_first_token:
            sequence.computed_tokens -= 1
            sequence.move(replica.resident, self.end_ns)
            self.tally["separate first token"] += 1
            return False
        return self.emit(sequence, 1)

    def emit(self, sequence, tokens):
        if self.spec.cost.window_token_ps and sequence.known_tokens == self.spec.cost.window_tokens:
            self.tally["window fills while decoding"] += 1
        sequence.attempt.token_times_ns += [self.end_ns] * tokens
        sequence.recovering = False
        if self.replica.counters:
            self.replica.counters.charge_output(sequence.request, tokens)
        return sequence.attempt.generated_tokens == sequence.request.output_tokens
