"""A fluid model of one pool: about how many replicas it takes, from its step costs and the traffic's averages.

It only ranks layouts, so that the likeliest are simulated first. No figure that a plan shows comes from it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fleetfit.analysis.traffic import reusable_tokens
from fleetfit.engine import PoolSpec
from fleetfit.scenario.parsing import Limit
from fleetfit.simulation.simulator import Simulator
from fleetfit.units import NS_PER_S, PS_PER_S
from fleetfit.workload.trace import Floats

# The loads at which a pool is judged, as the requests that one rank takes on in a step.
_REQUESTS_PER_STEP = np.geomspace(1e-5, 1e3, 256)
# A log's rate is that of its busiest stretch of this length.
_BUSY_NS = 30 * NS_PER_S


class Estimate(NamedTuple):
    # This is not rounded. It is infinite if the pool seems to miss a limit at any load.
    replicas: float
    # How near the pool comes to its tightest limit when it is all but idle.
    idle_share_of_limit: float


@dataclass(frozen=True, kw_only=True)
class Demand:
    """The traffic as averages, and the tightest limit on each latency."""

    limits: Mapping[str, Limit]
    # A closed loop has clients, who may pause between requests, in place of a rate.
    rate_per_s: float
    clients: float
    think_s: float
    # These two leave out what the prefix cache may hold. The second is at the percentile of the limit on TTFT.
    prompt_tokens: float
    long_prompt_tokens: float
    output_tokens: float
    # Short outputs have the worst TPOT, as they have few steps to spread a stall over.
    short_output_tokens: float
    # The mean position of a token that is prefilled, and of one that is decoded.
    prefill_position: float
    context_tokens: float
    # The KV tokens that it takes to keep sessions cached while they think, and the same traffic with nothing cached.
    session_tokens: float = 0
    uncached: "Demand | None" = None

    @classmethod
    def of(cls, simulator: Simulator, min_headroom: float) -> "Demand":
        traffic, trace = simulator.traffic, simulator.traffic.trace
        limits = {each.metric: each for each in sorted(simulator.target.limits, key=lambda each: -each.limit_ns)}
        prompt, output = trace.prompt_tokens.astype(np.float64), trace.output_tokens.astype(np.float64)
        fresh = np.maximum(prompt - reusable_tokens(trace), 1)
        waiting = limits.get("ttft") or limits.get("e2e")
        rate_per_s = 0.0
        if traffic.steady and not traffic.closed_loop:
            rate_per_s = (traffic.rate_per_s or 0) * traffic.calls_per_session
        elif not traffic.closed_loop:
            arrival_ns = np.sort(trace.arrival_ns)
            span_ns = max(min(_BUSY_NS, int(arrival_ns[-1] - arrival_ns[0])), waiting.limit_ns if waiting else 1)
            most = (np.searchsorted(arrival_ns, arrival_ns + span_ns) - np.arange(len(trace))).max()
            rate_per_s = float(most) * NS_PER_S / span_ns
        clients = (traffic.clients or 0) * min_headroom if traffic.closed_loop else 0
        think_s = float(trace.calls.think_ns.mean()) / NS_PER_S if trace.calls else 0
        demand = cls(
            limits=limits,
            rate_per_s=rate_per_s * min_headroom,
            clients=clients,
            think_s=think_s,
            prompt_tokens=float(fresh.mean()),
            long_prompt_tokens=float(np.percentile(fresh, (waiting and waiting.percentile) or 50)),
            output_tokens=float(output.mean()),
            short_output_tokens=float(np.percentile(output, 10)),
            prefill_position=float(np.average(prompt - fresh / 2, weights=fresh)),
            context_tokens=float(np.average(prompt + output / 2, weights=output)),
        )
        if not (think_s and trace.prefixes):
            return demand
        uncached = replace(
            demand,
            prompt_tokens=float(prompt.mean()),
            long_prompt_tokens=float(np.percentile(prompt, (waiting and waiting.percentile) or 50)),
            prefill_position=float(np.average(prompt / 2, weights=prompt)),
        )
        sessions = clients or demand.rate_per_s * 2 * think_s
        return replace(demand, session_tokens=sessions * float((prompt + output).mean()), uncached=uncached)

    def limit_s(self, metric: str) -> float:
        return self.limits[metric].limit_ns / NS_PER_S if metric in self.limits else math.inf

    def deviations(self, metric: str) -> float:
        """Return how many standard deviations above the mean the limit's percentile lies, were the latency normal."""
        percentile = self.limits[metric].percentile if metric in self.limits else None
        return NormalDist().inv_cdf(min(max(percentile or 50, 50), 99.99) / 100)


def estimate(pool: PoolSpec, demand: Demand) -> Estimate:
    """Size a pool. One that prefills for sessions either has room to keep them all, or computes their prompts anew."""
    cached = _estimate(pool, demand)
    if demand.uncached is None or pool.role == "decode":
        return cached
    to_keep = demand.session_tokens / (pool.blocks * pool.block_size * pool.dp) if pool.prefix_caching else math.inf
    return cached._replace(replicas=min(max(cached.replicas, to_keep), _estimate(pool, demand.uncached).replicas))


def _estimate(pool: PoolSpec, demand: Demand) -> Estimate:
    """Find the highest load at which a rank has room for its requests and keeps the limits, and size the pool by it."""
    prefills, decodes = pool.role != "decode", pool.role != "prefill"
    requests, tokens_per_step = _REQUESTS_PER_STEP, pool.draft.yield_millionths / 1e6 if pool.draft else 1
    batch = requests * demand.output_tokens / tokens_per_step * decodes
    prompt_tokens = requests * demand.prompt_tokens * prefills
    room_tokens = np.maximum(pool.token_budget - batch * pool.tokens_per_decode, 1)

    # Prompts come in chunks, at random. A chunk on any rank stalls them all, and the fullest rank sets the pace.
    chunk_tokens = np.minimum(demand.prompt_tokens, room_tokens)
    chunks = prompt_tokens / chunk_tokens
    stalled_share = -np.expm1(-chunks * pool.dp)
    all_tokens = np.maximum(prompt_tokens * pool.dp / np.maximum(stalled_share, 1e-12), chunk_tokens)
    fullest = np.maximum(chunks + np.sqrt(2 * chunks * math.log(pool.dp)), all_tokens / pool.dp / chunk_tokens)
    stalled_s = _step_s(pool, demand, batch, np.clip(fullest * chunk_tokens, chunk_tokens, room_tokens), all_tokens)
    # A pool that only prefills has no step without a chunk, but the time between its steps counts as if it had.
    plain_s = _step_s(pool, demand, batch, 0 * batch, 0 * batch) if decodes else stalled_s
    step_s = plain_s + stalled_share * (stalled_s - plain_s)

    usage = np.minimum(prompt_tokens / room_tokens, 0.999)
    steps_queued = chunk_tokens / room_tokens * usage / (1 - usage) * (1 + demand.deviations("ttft")) / 2
    ttft_s = (np.ceil(demand.long_prompt_tokens / room_tokens) + steps_queued) * stalled_s + stalled_share * stalled_s
    ttft_s *= prefills
    spread_s = np.sqrt(stalled_share * (1 - stalled_share) / demand.short_output_tokens) * (stalled_s - plain_s)
    tpot_s = np.minimum(step_s + demand.deviations("tpot") * spread_s, stalled_s) / tokens_per_step * decodes
    is_stall_seen = stalled_share > 1 - NormalDist().cdf(demand.deviations("itl"))
    latencies_s = {
        "ttft": ttft_s,
        "tpot": tpot_s,
        "itl": np.where(is_stall_seen, stalled_s, plain_s) * decodes,
        "e2e": ttft_s + tpot_s * demand.output_tokens,
    }
    share_of_limit = np.max([each / demand.limit_s(metric) for metric, each in latencies_s.items()], axis=0)

    running = (batch + requests * prefills) * pool.pp
    blocks = running * (demand.context_tokens / pool.block_size + pool.sequence_blocks)
    holds = (share_of_limit <= 1) & (prompt_tokens < room_tokens) & (running <= pool.max_num_seqs)
    holds &= blocks <= pool.blocks
    rate_per_s: float | Floats = demand.rate_per_s
    if demand.clients:
        # The longer each request may take, the fewer the clients send.
        each_token_s = step_s / tokens_per_step if decodes else demand.limit_s("tpot")
        e2e_s = np.minimum(demand.limit_s("e2e"), demand.limit_s("ttft") + each_token_s * demand.output_tokens)
        rate_per_s = demand.clients / (e2e_s + demand.think_s)
    replicas = rate_per_s * step_s / (requests * pool.dp * pool.pp)
    return Estimate(float(replicas.min(where=holds, initial=math.inf)), float(share_of_limit[0]))


def _step_s(pool: PoolSpec, demand: Demand, batch: Floats, own_prefill: Floats, all_prefill: Floats) -> Floats:
    """Time a step in which each rank decodes `batch` requests, and the slowest prefills `own_prefill` tokens."""
    cost, decoded = pool.cost, batch * pool.tokens_per_decode
    decode_ps = cost.decode_token_ps + cost.context_token_ps * demand.context_tokens
    decode_ps += cost.window_token_ps * min(demand.context_tokens, cost.window_tokens)
    prefill_ps = cost.prefill_token_ps + cost.attention_pair_ps * demand.prefill_position
    prefill_ps += cost.window_pair_ps * min(demand.prefill_position, cost.window_tokens)
    gpu_ps = cost.base_ps + (pool.draft.step_ps if pool.draft else 0) + batch * decode_ps + own_prefill * prefill_ps
    gpu_ps += cost.prefill_base_ps * (own_prefill > 0) + cost.decode_base_ps * (batch > 0)
    gpu_ps += _along(cost.token_curve, decoded + own_prefill)
    gpu_ps += _along(cost.expert_curve, decoded * pool.dp + all_prefill)
    host_ps = cost.host_base_ps + cost.host_sequence_ps * batch
    step_s: Floats = (np.maximum(gpu_ps, host_ps) if pool.async_scheduling else gpu_ps + host_ps) / PS_PER_S
    return step_s


def _along(knots: tuple[tuple[int, int], ...], tokens: Floats) -> Floats:
    """Read a curve, whose last piece goes on for ever. A step has at least one token."""
    if not knots:
        return np.zeros_like(tokens)
    (left, low), (right, high) = knots[-2:]
    beyond_ps = np.maximum(tokens - right, 0) * (high - low) / (right - left)
    along_ps: Floats = np.interp(np.maximum(tokens, 1), *np.array(knots).T) + beyond_ps
    return along_ps
