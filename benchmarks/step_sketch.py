"""A few typical steps that stand for a whole simulation, so that a fit need not simulate for every slope.

A closed loop takes nearly the same steps whatever they cost. So its latencies are a weighted sum of those steps' times,
and one simulation gives the weights.
"""

from dataclasses import dataclass, replace

import numpy as np

from fleetfit.analysis.run_log import RunLog
from fleetfit.engine import FleetSpec, PoolSpec, StepCost
from fleetfit.workload.trace import Floats


@dataclass(frozen=True)
class Steps:
    """Steps of one pool, as columns. The first four describe its busiest rank."""

    prefill_tokens: Floats
    decode_tokens: Floats
    prompt_tokens: Floats
    context_tokens: Floats
    # The tokens of all ranks.
    all_tokens: Floats
    overlaps_host: Floats

    @staticmethod
    def joined(parts: list["Steps"]) -> "Steps":
        return Steps(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def times_s(self, cost: StepCost) -> Floats:
        prefill, decode, window = self.prefill_tokens, self.decode_tokens, cost.window_tokens
        position = self.prompt_tokens / 2
        pair_ps = cost.attention_pair_ps * position + cost.window_pair_ps * np.minimum(position, window)
        context = self.context_tokens
        read_ps = cost.context_token_ps * context + cost.window_token_ps * np.minimum(context, window)
        gpu_ps = cost.base_ps + (prefill > 0) * cost.prefill_base_ps + prefill * (cost.prefill_token_ps + pair_ps)
        gpu_ps += decode * (cost.decode_token_ps + read_ps)
        gpu_ps += _along(cost.token_curve, prefill + decode) + _along(cost.expert_curve, self.all_tokens)
        host_ps = cost.host_base_ps + cost.host_sequence_ps * (decode + prefill / self.prompt_tokens)
        return np.where(self.overlaps_host, np.maximum(gpu_ps, host_ps), gpu_ps + host_ps) / 1e12


@dataclass(frozen=True)
class Sketch:
    # The steps with prefill, by size, and the one usual step of decode.
    prefill: Steps
    decode: Steps
    # For each metric, its shares that are spent in each of those, then in the front end, and then in compiling.
    shares: Floats
    prompt_tokens: float


def sketch(spec: FleetSpec, log: RunLog, compile_s: float) -> Sketch:
    first, last = spec.prefill_pool, spec.decode_pool
    prompt = float(log.trace.prompt_tokens.mean())
    context = prompt + float(log.trace.output_tokens.mean()) / 2
    batch = max(
        1, _present(log.first_token_ns, log.end_ns, (log.first_token_ns + log.end_ns) // 2).mean() / last.replicas
    )
    decode = _steps(last, np.zeros(1), np.array([batch]), prompt, context)

    # Requests that start at one instant share their steps.
    starts_ns, requests = np.unique(log.started_ns, return_counts=True)
    tokens = np.where(starts_ns == starts_ns[0], np.ceil(requests / first.replicas), requests) * prompt
    steps = np.ceil(tokens / np.minimum(first.token_budget * np.ceil(tokens / prompt), first.token_budget * first.dp))
    decoding = _present(log.first_token_ns, log.end_ns, starts_ns) / last.replicas * (not spec.is_disaggregated)
    size = np.unique(np.round(np.log2(tokens / steps)), return_inverse=True)[1]
    weights = np.bincount(size, steps)
    beside = np.bincount(size, steps * decoding) / weights * (not first.prefill_first)
    prefill = _steps(first, np.bincount(size, tokens) / weights, beside, prompt, context)

    times_s = prefill.times_s(first.cost)
    front_end_s = spec.front_end.latency_ns / 1e9 + prompt * spec.front_end.token_ps / 1e12

    def shares(present: Floats, spans_ns: np.ndarray, outside_s: Floats) -> Floats:
        """Splits the sum of these spans. `present` counts those that each start of prefill falls in."""
        in_steps_s = max(spans_ns.sum() / 1e9 - outside_s[0], 1e-9)
        in_prefill_s = np.bincount(size, steps * present) * times_s
        in_prefill_s *= min(1, in_steps_s / max(in_prefill_s.sum(), 1e-9))
        parts_s = np.array([*in_prefill_s, in_steps_s - in_prefill_s.sum(), *outside_s])
        return parts_s / parts_s.sum()

    def ttft_shares(rows: np.ndarray) -> Floats:
        arrival_ns, first_token_ns = log.arrival_ns[rows], log.first_token_ns[rows]
        starting = np.bincount(np.searchsorted(starts_ns, log.started_ns[rows]), minlength=len(starts_ns))
        waiting = np.maximum(_present(arrival_ns, first_token_ns, starts_ns) / first.replicas, starting)
        outside_s = np.array([rows.sum() * front_end_s, np.sum(arrival_ns == 0) * compile_s])
        return shares(waiting, first_token_ns - arrival_ns, outside_s)

    ttft_ns = log.first_token_ns - log.arrival_ns + (log.arrival_ns == 0) * compile_s * 1e9
    low_ns, high_ns = np.quantile(ttft_ns, [0.35, 0.65], method="nearest")
    tpot = shares(decoding, log.end_ns - log.first_token_ns, np.zeros(2))
    middle = (low_ns <= ttft_ns) & (ttft_ns <= high_ns)
    return Sketch(prefill, decode, np.array([tpot, ttft_shares(ttft_ns > 0), ttft_shares(middle)]), prompt)


def _steps(pool: PoolSpec, prefill_tokens: Floats, batch: Floats, prompt: float, context: float) -> Steps:
    """The arrays are of a whole replica."""
    own_prefill = np.minimum(prefill_tokens, np.maximum(prefill_tokens / pool.dp, min(prompt, pool.token_budget)))
    tokens_per_decode = 1 + (pool.draft.tokens if pool.draft else 0)
    same = np.ones(len(batch))
    own = Steps(
        own_prefill, batch / pool.dp / pool.pp, prompt * same, context * same, same, pool.async_scheduling * same
    )
    return replace(
        own,
        decode_tokens=own.decode_tokens * tokens_per_decode,
        context_tokens=own.context_tokens / tokens_per_decode,
        all_tokens=prefill_tokens + batch * tokens_per_decode,
    )


def _present(since_ns: np.ndarray, until_ns: np.ndarray, at_ns: np.ndarray) -> Floats:
    return (
        np.searchsorted(np.sort(since_ns), at_ns, "right") - np.searchsorted(np.sort(until_ns), at_ns, "right")
    ) * 1.0


def _along(knots: tuple[tuple[int, int], ...], tokens: Floats) -> Floats:
    if not knots:
        return np.zeros(len(tokens))
    xs, ys = np.array(knots, float).T
    return np.interp(tokens, xs, ys) + np.maximum(tokens - xs[-1], 0) * (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])
