"""What a replay warns of, and what it notes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fleetfit.analysis import summary
from fleetfit.analysis.run_log import RunLog
from fleetfit.policy import user_policy_notes
from fleetfit.scenario.keys import flatten
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS, format_time
from fleetfit.scenario.settings import RequestClass, Scenario, Workload
from fleetfit.simulation.fleet import Fleet, Pool, in_stock_vllm
from fleetfit.simulation.pricing import Purchase
from fleetfit.simulation.simulator import SURGE, Trial
from fleetfit.simulation.steady_state import PRECISION
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import SESSIONS_A_USER, Traffic
from fleetfit.units import NS_PER_MS, NS_PER_S, format_count, format_ms
from fleetfit.workload import Trace

_TIGHT_KV_SHARE = 0.12
_BURST_RATIO = 1.25
# A log with this many requests is no hand-made example, and with this share in flight at its end it filled no fleet.
REAL_LOG_REQUESTS, _UNFILLED_SHARE = 50, 0.25


def replay_warnings(fleet: Fleet, outcome: Outcome, traffic: Traffic, counts: summary.RequestCounts) -> Iterator[str]:
    max_model_len = min(pool.spec.max_model_len for pool in fleet.pools)
    rejections = summary.rejections(outcome.measurement)
    consequence = f"{'None' if outcome.rejections else 'Each misses every limit, and none'} is in the latency figures."
    if too_long := rejections.pop("too-long", 0):
        is_own = fleet.model is not None and max_model_len == fleet.model.max_position_tokens
        limit = f"the model's own context of {max_model_len:,}" if is_own else f"--max-model-len {max_model_len}"
        yield f"{format_count(too_long, 'request')} rejected as too long for {limit}. {consequence}"
    if rejections:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in rejections.items())
        yield f"Not served: {reasons}. {consequence}"
    workload = fleet.scenario.workload
    if workload.users and workload.count and not workload.trace and workload.count < SESSIONS_A_USER * workload.users:
        yield (
            "Each user runs so few sessions that they are seldom all active at once, which flatters the fleet. "
            f"Use --duration, or a --count of {SESSIONS_A_USER * workload.users:,} or more."
        )
    if fleet.decode_pool.assumes_acceptance:
        yield (
            f"Drafts are taken to be accepted with a chance of {fleet.decode_pool.server.draft_acceptance:g}, as "
            "published for DeepSeek-V3. It depends on your model and text: give yours with --draft-acceptance."
        )
    if counts.truncated:
        yield f"{format_count(counts.truncated, 'output')} cut short at --max-model-len {max_model_len}."
    if not (outcome.stable or workload.one_off):
        batch = " If this traffic is a batch that may be left to queue, add --one-off." * (not outcome.steady)
        yield f"The fleet cannot keep up: its backlog keeps growing, so a longer run would be slower still.{batch}"
    if outcome.tips:
        yield (
            f"The fleet is near a tipping point: at {SURGE:g} times the load it falls far behind, as queues evict the "
            "sessions' cache. A rare burst can do that for good."
        )
    yield from _short_run_warnings(outcome, traffic)
    tight = [pool for pool in fleet.pools if (pool.estimated_kv_share or 1) < _TIGHT_KV_SHARE]
    if tight:
        yield (
            f"Only about {tight[-1].server.kv_tokens:,} KV tokens fit, so 1 GB either way matters. "
            "Pass the server's logged figure as --kv-tokens."
        )
    if not fleet.is_well_measured and fleet.profile is None:
        yield f"There are few measurements of {fleet.kind_of_fleet}. `fleetfit calibrate` narrows the range."
    if outcome.capped and not outcome.tips and (outcome.verdict == "marginal" or not outcome.checks):
        yield (
            f"Sampling stopped at {counts.offered:,} requests, before the intervals were within "
            f"{PRECISION:.0%}. --max-requests raises that cap."
        )
    for name, known in {pool.engine.name: pool.engine.stand_in_release for pool in fleet.pools}.items():
        if known:
            yield f"{name} is newer than this fleetfit knows, and is taken to behave as {known} does."
    yield from fleet.profile_warnings(outcome.measurement.log)


def _short_run_warnings(outcome: Outcome, traffic: Traffic) -> Iterator[str]:
    """Warn where the start or the end of a finite run decides its figures."""
    measurement, clients = outcome.measurement, traffic.clients or 0
    log = measurement.log
    if outcome.steady or traffic.workload.one_off:
        return
    if traffic.closed_loop and measurement.rows.start < clients < len(log):
        if log.served[clients:].any():
            ttft_ns = log.latency_ns("ttft")
            whole_ns, later_ns = (np.nanpercentile(ttft_ns[start:], 99) for start in (measurement.rows.start, clients))
            if whole_ns > _BURST_RATIO * later_ns:
                yield (
                    f"The opening burst sets the P99 of TTFT: all {clients:,} clients start together. Without their "
                    f"first requests it is {format_ms(later_ns / NS_PER_MS)}. --warmup leaves the burst out."
                )
    elif traffic.recorded is not None and traffic.arrivals_known and traffic.without_end() is None:
        last_ns = log.arrival_ns[-1]
        left = np.count_nonzero((log.end_ns > last_ns) & (log.started_ns <= last_ns)) / len(log)
        is_timed = log.arrival_ns[-1] > log.arrival_ns[0]
        if outcome.stable and is_timed and len(log) >= REAL_LOG_REQUESTS and left > _UNFILLED_SHARE:
            yield (
                f"The log is short beside its requests: {left:.0%} are still running at its last arrival, so the fleet "
                "never fills. These figures hold for this log alone. For a lasting load, use a longer log, or --rate."
            )


def long_run_warning(long_run: Trial, workload: Workload) -> str:
    how = "the limits hold" if long_run.passes else "it is too close to call"
    if long_run.verdict == "fail":
        share = long_run.share_of_limit
        how = "the fleet falls far behind" if share == math.inf else f"it misses a limit by {share - 1:.0%}"
    load = "the busiest hour's rate" if workload.hourly_rates else "this load"
    return f"The long run differs: if {load} goes on, {how}. `plan` sizes for that."


def scaling_warnings(fleet: Fleet, log: RunLog, bought: Sequence[Purchase]) -> Iterator[str]:
    for tariff, purchase in zip(dict.fromkeys(fleet.tariffs), bought, strict=True):
        if tariff.quota is not None and purchase.peak_gpus > tariff.quota:
            yield f"This takes {purchase.peak_gpus:,} x {tariff.gpu}, over the quota of {tariff.quota:,}."
    for pool, counts in zip(fleet.pools, log.replica_counts, strict=True):
        if (rules := pool.spec.scaling) is None:
            continue
        if rules.tracking and max(paid for _, paid, _ in counts) == rules.max_replicas > rules.tracking.min_replicas:
            yield f"The {pool.role} pool reached --max-replicas {rules.max_replicas:,}."
        if len(rules.schedule) > 1 and rules.schedule[-1][0] < log.arrival_ns[0]:
            yield f"The whole schedule of the {pool.role} pool is before the first arrival, on the trace's clock."
        for time_ns, replica in rules.failures:
            if time_ns > log.clock_ns:
                yield f"Replica {replica} was to fail at {format_time(time_ns)}, after the run had ended."
            elif time_ns < (first_ns := int(log.arrival_ns[0])):
                yield (
                    f"Replica {replica} fails at {format_time(time_ns)} on the trace's clock, "
                    f"before the first arrival at {first_ns / NS_PER_S:,.0f} s."
                )
            elif all(changed_ns != time_ns for changed_ns, _, _ in counts):
                yield f"Replica {replica} was to fail at {format_time(time_ns)}, but was not running then."


def _unused_flags(scenario: Scenario, fleet: Fleet) -> list[str]:
    """Lists the settings that were given without the scheduler, router or feature that alone reads them."""
    workload, pools = scenario.workload, fleet.spec.pools
    schedulers, routers = {pool.scheduler for pool in pools}, {pool.router for pool in pools}
    scalings = [pool.scaling for pool in pools if pool.scaling]
    kinds: list[Workload | RequestClass] = [workload, *workload.classes.values()]
    matters = {
        ("quantum",): "round-robin" in schedulers,
        ("mlfq_quanta", "mlfq_skip_join", "mlfq_boost"): "mlfq" in schedulers,
        ("swap_space", "swap_watermark"): any(pool.swap for pool in pools),
        ("swap_link",): any(pool.swap or pool.host_cache for pool in pools),
        ("kv_overlap_weight",): "kv-aware" in routers,
        ("llm_d_weights",): routers & {"llm-d", "llm-d-approximate"},
        ("router_refresh",): routers - {"round-robin", "random", "shared-queue"},
        ("draft_acceptance", "draft_cost"): any(pool.draft for pool in pools),
        ("tenant_burst",): scenario.admission.tenant_rate,
        ("retry_backoff",): workload.retries,
        ("retries",): fleet.spec.gateway or workload.timeout,
        ("autoscale_period", "cooldown", "min_replicas", "max_replicas"): any(rules.tracking for rules in scalings),
        ("replace_failed",): scenario.scaling.fail,
        ("cold_start",): scenario.scaling.by or scalings,
        ("system_prompts",): any(kind.system_prompt_tokens for kind in kinds),
        ("warm_cache",): any(kind.system_prompt_tokens or kind.distinct_prompts for kind in kinds),
        ("swap_delay",): any(pool.swap_delay_ns is not None for pool in pools),
        ("kv_transfer",): fleet.is_disaggregated,
    }
    given = {key.rpartition(".")[2] for key in flatten(scenario)}
    unused = [name for names, is_read in matters.items() if not is_read for name in names]
    return [f"--{name.replace('_', '-')}" for name in unused if name in given]


def replay_notes(scenario: Scenario, fleet: Fleet, trace: Trace) -> Iterator[str]:
    hardware, workload = scenario.hardware, scenario.workload
    if workload.seeds > 1 and workload.trace and workload.load_scale == 1:
        yield "Nothing in this replay is random, so --seeds has no effect."
    elif workload.seeds > 1:
        yield f"Figures are means over {workload.seeds} seeds, a verdict is the worst, and requests are the first's."
    if hardware.step_time and (hardware.model or hardware.gpu):
        yield "--step-time replaces the model and GPU: they set no step cost and no memory limit."
    for pool in fleet.pools:
        where = f" of the {pool.role} pool" if fleet.is_disaggregated else ""
        if pool.length_lowered:
            yield (
                f"--max-model-len{where} is lowered to {pool.spec.max_model_len}: its KV cache of "
                f"{pool.server.kv_tokens:,} tokens leaves no safe room for the model's full length."
            )
        elif fleet.model and pool.gpu and pool.spec.max_model_len > fleet.model.max_position_tokens:
            yield f"--max-model-len{where} is over the model's own {fleet.model.max_position_tokens:,} tokens."
    if unused := _unused_flags(scenario, fleet):
        yield f"These have no effect with the other settings: {', '.join(unused)}."
    yield from _reuse_notes(scenario, fleet, trace)
    yield from _policy_notes(fleet, trace)
    yield from user_policy_notes(fleet.spec, trace)


def _policy_notes(fleet: Fleet, trace: Trace) -> Iterator[str]:
    pools, workload = fleet.spec.pools, fleet.scenario.workload
    in_use = {name for pool in pools for name in (pool.scheduler, pool.router)}
    if any(pool.scheduler == "earliest-deadline" and len(set(pool.deadlines_ns)) == 1 for pool in pools):
        yield "All requests have the same time allowed, so earliest-deadline is fcfs. Give classes their own --slo."
    if "priority" in in_use and trace.priority is None:
        yield "This traffic has no priorities, so the priority scheduler is fcfs."
    for name, label, fallback in (
        ("fair", "tenant", "fcfs"),
        ("program-las", "session", "fcfs"),
        ("session-affinity", "session", "least-loaded"),
    ):
        if name in in_use and label not in trace.labels:
            yield f"This traffic has no {label}s, so {name} is {fallback}."
    if fleet.scenario.admission.shed_share and trace.priority is None:
        yield "This traffic has no priorities, so --shed-share has no effect."
    if workload.fan_out and trace.calls is None:
        yield "--fan-out has no effect without --turns."
    if workload.think_time and trace.calls is None and not workload.trace:
        yield "--think-time has no effect without --turns or --users."


def _reuse_notes(scenario: Scenario, fleet: Fleet, trace: Trace) -> Iterator[str]:
    shares, prefilling = trace.tells_of_reuse, fleet.prefill_pool.spec
    if not shares and (
        scenario.server.enable_prefix_caching or prefilling.host_cache or prefilling.router in CACHE_AWARE_ROUTERS
    ):
        yield "Nothing says that these requests share prefixes, so every prompt is computed in full."
    elif shares and not prefilling.prefix_caching:
        yield "Prefix caching is off, so every prompt is computed in full."
    elif shares and fleet.model and fleet.model.is_hybrid and (where := _unpaged_cache(fleet.prefill_pool)):
        yield f"{where}, this model's sliding windows or recurrent state are cached for free, which flatters hits."


def _unpaged_cache(pool: Pool) -> str | None:
    if pool.deployment is None:
        return None
    if pool.deployment.model.has_compressed_attention:
        return "Under compressed attention"
    if pool.spec.paged_hybrid is None or in_stock_vllm(pool.server) == "no":
        return "Away from vLLM's own scheduler"
    return "In host memory" if pool.spec.host_cache else None
