"""The order of service."""

from reference.step_time import PS_PER_NS, flat_gpu_ps

PREEMPTIVE = ("round-robin", "mlfq", "oracle-shortest-remaining")


def in_order(sequence):
    return sequence.rank, sequence.arrival_order


def first_rank(spec, role, sequence):
    request = sequence.request
    match spec.scheduler:
        case "fcfs" | "fair" | "round-robin":
            return 0
        case "priority":
            return request.priority
        case "shortest-prompt":
            return request.prompt_tokens
        case "earliest-deadline":
            return request.arrival_ns + spec.deadlines_ns[request.class_index]
        case "program-las":
            return request.attained_ns
        case "mlfq":
            return entry_level(spec, sequence)
        case "oracle-shortest-remaining":
            return remaining_ns(spec, role, sequence)
    raise AssertionError(f"unknown scheduler {spec.scheduler}")


def entry_level(spec, sequence):
    if not spec.skip_join:
        return 0
    steps = len(chunks_of_gap(spec, sequence))
    return next((level for level, quantum in enumerate(spec.quanta) if quantum >= steps), len(spec.quanta) - 1)


def chunks_of_gap(spec, sequence):
    gap_tokens = sequence.gap_tokens
    return [min(spec.token_budget, gap_tokens - done) for done in range(0, gap_tokens, spec.token_budget)]


def remaining_ns(spec, role, sequence):
    request = sequence.request
    chunks = [] if sequence.decoding else chunks_of_gap(spec, sequence)
    decodes = 0 if role == "prefill" else request.output_tokens - sequence.attempt.generated_tokens
    prefill_ns = sum(flat_gpu_ps(spec.cost, tokens, 0) // PS_PER_NS for tokens in chunks)
    return prefill_ns + decodes * (flat_gpu_ps(spec.cost, 0, 1) // PS_PER_NS)


def refresh_oracle_rank(replica, sequence):
    if replica.spec.scheduler == "oracle-shortest-remaining":
        sequence.rank = remaining_ns(replica.spec, replica.role, sequence)
