"""The `replay` command: runs one fleet on one traffic, and gathers its figures, warnings and notes into a result."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_fields
from itertools import pairwise

import numpy as np
from msgspec.structs import asdict, replace

from fleetfit.analysis import summary
from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.summary import tenant_figures
from fleetfit.analysis.verdicts import (
    Verdict,
    WorstWindow,
    could_hide_overload,
    missed_windows,
    within_limits,
    worst_verdict,
    worst_window,
)
from fleetfit.hardware import ModelError
from fleetfit.policy import user_policy_notes
from fleetfit.scenario.keys import flatten
from fleetfit.scenario.loading import DEFAULT_MODEL_NOTE
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS, Limit, format_time
from fleetfit.scenario.settings import RequestClass, Scenario, Workload
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.fleet import (
    Fleet,
    Pool,
    Purchase,
    Tariff,
    cheapest_mix,
    in_stock_vllm,
    monthly_bill,
    with_replicas_lost,
)
from fleetfit.simulation.policies import tenant_weights
from fleetfit.simulation.profiles import error_at, error_of_lengths
from fleetfit.simulation.queueing import prefill_queue
from fleetfit.simulation.resolve import kv_bytes_per_token, resolve_fleet
from fleetfit.simulation.results import PoolFigures, ReplayResult, ReplicaCount, ScalingFigures, SwapFigures, combined
from fleetfit.simulation.simulator import SURGE, Simulator, Trial, judge
from fleetfit.simulation.steady_state import PRECISION, first_sample_size
from fleetfit.simulation.target import Outcome, Target
from fleetfit.simulation.traffic import SESSIONS_A_USER, Traffic
from fleetfit.units import HOURS_PER_MONTH, NS_PER_MS, NS_PER_S, format_count, format_ms
from fleetfit.workload import Trace

# A short run's load is not run on if it takes more requests than this to fill the fleet many times over.
_MAX_REQUESTS_RUN_ON = 500_000
_WITHOUT_SLO = (Limit("ttft", 99.0, 0), Limit("tpot", 99.0, 0))


def replay_scenario(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> ReplayResult:
    return combined(list(replay_each_seed(scenario, simulator, notes)))


def replay_each_seed(scenario: Scenario, simulator: Simulator, notes: Sequence[str] = ()) -> Iterator[ReplayResult]:
    """Yield each seed's result. Only the first keeps its per-request log."""
    for seeded in simulator.each_seed():
        result = _replay_once(scenario, seeded, notes)
        yield result if seeded is simulator else result.without_requests()


def _replay_once(scenario: Scenario, simulator: Simulator, notes: Sequence[str]) -> ReplayResult:
    fleet = resolve_fleet(scenario, simulator.traffic)
    outcome = simulator.run(fleet.spec)
    measurement, log, limits = outcome.measurement, outcome.measurement.log, simulator.target.limits
    figures = summary.request_figures(measurement)
    long_run = _long_run(fleet, simulator) if outcome.all_checks else None
    stable, doubt = (outcome.stable, None) if long_run and long_run.passes else _keeps_up(fleet, simulator, outcome)
    warnings = list(
        _replay_warnings(fleet, replace_fields(outcome, stable=stable), simulator.traffic, figures.requests)
    )
    warnings += [doubt] if doubt else []
    reading = simulator.traffic.sample.reading
    if reading and reading.models and any(DEFAULT_MODEL_NOTE in note for note in notes):
        logged = max(reading.models, key=reading.models.__getitem__)
        warnings.append(f"The log is of {logged}, but these figures are for {scenario.hardware.model}. Give --model.")

    weights = tenant_weights(scenario.admission, simulator.traffic)
    tenants, fairness_index = tenant_figures(measurement, limits, weights, steady=outcome.steady)
    verdict = outcome.verdict if outcome.all_checks else None
    for condition, stressed in _stressed(fleet, simulator) if verdict in ("pass", "marginal") else ():
        if stressed != "pass":
            verdict = worst_verdict([verdict or "pass", stressed])
            warnings.append(f"{condition}, the verdict is {stressed}.")
        if stressed == "fail":
            break
    if long_run and long_run.verdict != verdict:
        warnings.append(_long_run_warning(long_run, scenario.workload))
    scaling = _scaling(fleet, outcome, simulator)
    paid = fleet.paid_gpus(pool.gpus for pool in fleet.pools)
    steady_purchases = tuple(cheapest_mix(tariff, {gpus: 1}) for tariff, gpus in paid.items())
    warnings += _scaling_warnings(fleet, log, scaling.purchases if scaling else steady_purchases)
    # Losing a replica for a while makes a fixed fleet no cheaper.
    resizes = any(pool.scaling and (pool.scaling.schedule or pool.scaling.tracking) for pool in fleet.spec.pools)
    bill = monthly_bill(scaling.purchases) if scaling and resizes else None

    return ReplayResult(
        **asdict(figures),
        duration_s=summary.duration_s(measurement, steady=outcome.steady),
        steady_state=outcome.steady,
        stable=stable,
        preemptions=int(log.preemptions.sum()),
        swap=_swap(fleet, log),
        prefix_hit_rate=summary.prefix_hit_rate(measurement),
        rejections=summary.rejections(measurement),
        retries=int(log.attempts.sum(dtype=int)) - len(log),
        tenants=tenants,
        fairness_index=fairness_index,
        sessions=summary.session_figures(measurement),
        rejection_limit=outcome.rejections,
        kv_tokens=fleet.decode_pool.server.kv_tokens,
        throughput=summary.throughput(measurement, limits, steady=outcome.steady),
        slo_attainment=float(within_limits(log, limits)[measurement.rows].mean()) if limits else None,
        pools={pool.role: _pool(pool, position, log) for position, pool in enumerate(fleet.pools)},
        classes={name: summary.request_figures(measurement, name) for name in log.class_names},
        queueing=prefill_queue(fleet.spec, simulator.traffic, measurement),
        limits=outcome.checks,
        worst_five_minutes=worst_five_minutes(outcome, limits),
        verdict=verdict,
        long_run_verdict=long_run and long_run.verdict,
        gpu_hours=_gpu_hours(fleet, log, simulator.traffic),
        active_share=_active_share(log, simulator.traffic),
        scaling=scaling,
        cost_per_hour=bill / HOURS_PER_MONTH if bill else fleet.cost_per_hour,
        purchases=scaling.purchases if scaling and resizes else steady_purchases,
        calibrated=fleet.calibrated,
        model_error=_model_error(fleet, log),
        reading=reading,
        warnings=tuple(warnings),
        notes=(*notes, *log.trace.notes, *_replay_notes(scenario, fleet, log.trace)),
        scenario=fleet.scenario,
        _log=log,
    )


def _model_error(fleet: Fleet, log: RunLog) -> ModelError | None:
    if (error := fleet.model_error) is None:
        return None
    return error_at(fleet.profile, error, log) if fleet.profile else error_of_lengths(error, log.trace)


def _active_share(log: RunLog, traffic: Traffic) -> float:
    span_ns, workload = traffic.span_ns, traffic.workload
    if workload.daily_users:
        # The run is of the peak hour, so a day has as many requests as this share of it would at that rate.
        return min(1.0, 1 / (24 * workload.peak_hour_share))
    return 1.0 if span_ns is None else min(1.0, (log.clock_ns - int(log.arrival_ns[0])) / span_ns[1])


def _stressed(fleet: Fleet, simulator: Simulator) -> Iterator[tuple[str, Verdict]]:
    """Yield each further condition that the SLO sets, with the verdict under it."""
    slo = fleet.scenario.slo
    for load in dict.fromkeys([slo.min_headroom, 1.0]):
        heavier = f"at {load:g} times the load, as --min-headroom asks" if load > 1 else ""
        for pool, spec in zip(fleet.pools, with_replicas_lost(fleet.spec, slo.spare), strict=False):
            kind = f"{pool.role} replica" if fleet.is_disaggregated else "replica"
            condition = f"With {format_count(slo.spare, kind)} gone, as --spare asks{heavier and ', and ' + heavier}"
            yield condition, "fail" if spec is None else simulator.at_load(load).run(spec).verdict
        if heavier:
            yield heavier.capitalize(), simulator.at_load(load).run(fleet.spec).verdict


def _long_run(fleet: Fleet, simulator: Simulator) -> Trial | None:
    """Try the steady load that the run stands for, if any. A fleet that changes size is judged on its run alone."""
    lasting = None if any(pool.scaling for pool in fleet.spec.pools) else simulator.long_run()
    if lasting is None:
        return None
    # Each seed's replay asks for its own.
    lasting = replace_fields(lasting, traffic=lasting.traffic.varied(seeds=1))
    return judge(lasting.loads(fleet.scenario.slo.min_headroom), fleet.spec)


def _keeps_up(fleet: Fleet, simulator: Simulator, outcome: Outcome) -> tuple[bool, str | None]:
    """Say whether the fleet keeps up with the traffic, with a warning if that is in doubt.

    A short run may end before the fleet has filled, or before a queue stands out from chance, so its load is run on.
    """
    traffic, log = simulator.traffic, outcome.measurement.log
    has_own_peaks = traffic.workload.hourly_rates or any(pool.scaling for pool in fleet.spec.pools)
    if outcome.steady or not outcome.stable or traffic.closed_loop or has_own_peaks or not could_hide_overload(log):
        return outcome.stable, None
    generated = traffic.without_end()
    lasting = generated or (traffic.at_usual_rate() if len(log) >= _REAL_LOG_REQUESTS else None)
    if lasting is None:
        return True, None
    if first_sample_size(fleet.spec, lasting) > _MAX_REQUESTS_RUN_ON:
        return True, "The run is too short to show whether the fleet keeps up with this rate."
    if Simulator(lasting, Target(limits=()), simulator.progress).probe(fleet.spec) is not None:
        return True, None
    if generated:
        return False, None
    # Nothing says that a log's load goes on, so it is judged as it stands.
    return True, "The log ends before it shows, but the fleet cannot keep up with its usual rate for long."


def _pool(pool: Pool, position: int, log: RunLog) -> PoolFigures:
    paid_ns = log.replica_time_ns(position, int(log.arrival_ns[0]))
    # A swapping rule that never came into play changes nothing.
    server = pool.server if log.swapped_out_tokens[position] else replace(pool.server, preemption_mode="recompute")
    return PoolFigures(
        gpu=pool.gpu.name if pool.gpu else None,
        tp=pool.parallelism.tp,
        dp=pool.parallelism.dp,
        pp=pool.parallelism.pp,
        ep=pool.parallelism.ep,
        replicas=pool.spec.replicas,
        gpus=pool.gpus,
        utilization=log.busy_ns[position] / paid_ns if paid_ns else None,
        kv_tokens=server.kv_tokens,
        scheduler=str(server.scheduler),
        stock_vllm=in_stock_vllm(server),
    )


def _scaling(fleet: Fleet, outcome: Outcome, simulator: Simulator) -> ScalingFigures | None:
    if all(pool.scaling is None for pool in fleet.spec.pools):
        return None
    target, measurement, log = simulator.target, outcome.measurement, outcome.measurement.log
    window_ns = target.window_ns or WORST_WINDOW_NS
    replicas: dict[str, tuple[ReplicaCount, ...]] = {
        pool.role: tuple(ReplicaCount(time_s=ns / NS_PER_S, paid=paid, serving=serving) for ns, paid, serving in counts)
        for pool, counts in zip(fleet.pools, _replica_counts(fleet, log), strict=True)
    }
    return ScalingFigures(
        replicas=replicas,
        windows=len(measurement.window_rows(window_ns)),
        missed_windows=missed_windows(measurement, target.limits, target.max_rejected, window_ns),
        purchases=_purchases(fleet, log, simulator.traffic.span_ns),
    )


def _purchases(fleet: Fleet, log: RunLog, span_ns: tuple[int, int] | None) -> tuple[Purchase, ...]:
    """Price the GPUs over this span, or else over that of the arrivals."""
    first_ns, last_ns = int(log.arrival_ns[0]), int(log.arrival_ns[-1])
    times_ns: dict[Tariff, Counter[int]] = {tariff: Counter() for tariff in fleet.tariffs}
    for gpus, length_ns in _paid_spans(fleet, log, *span_ns or (first_ns, max(last_ns, first_ns + 1))):
        for tariff, count in fleet.paid_gpus(gpus).items():
            times_ns[tariff][count] += length_ns
    return tuple(cheapest_mix(tariff, times) for tariff, times in times_ns.items())


def _gpu_hours(fleet: Fleet, log: RunLog, traffic: Traffic) -> float:
    start_ns, end_ns = traffic.span_ns or (int(log.arrival_ns[0]), 0)
    spans = _paid_spans(fleet, log, start_ns, max(end_ns, log.clock_ns))
    return sum(sum(gpus) * length_ns for gpus, length_ns in spans) / (3_600 * NS_PER_S)


def _paid_spans(fleet: Fleet, log: RunLog, start_ns: int, end_ns: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield the GPUs of each pool, and how long they are paid for, with cold starts and drains."""
    changes = sorted(
        (time_ns, position, paid)
        for position, counts in enumerate(_replica_counts(fleet, log))
        for time_ns, paid, _ in counts
    )
    gpus = [0] * len(fleet.pools)
    for (time_ns, position, paid), (next_ns, _, _) in pairwise([*changes, (end_ns, 0, 0)]):
        gpus[position] = paid * fleet.pools[position].parallelism.gpus
        if (span_ns := min(next_ns, end_ns) - max(time_ns, start_ns)) > 0:
            yield tuple(gpus), span_ns


def _replica_counts(fleet: Fleet, log: RunLog) -> list[list[tuple[int, int, int]]]:
    """Return each pool's changes of size: those of the log, and then any scheduled after the last request ended."""
    counts = [list(changes) for changes in log.replica_counts]
    for changes, pool in zip(counts, fleet.spec.pools, strict=True):
        for time_ns, replicas in pool.scaling.schedule if pool.scaling else ():
            if time_ns > log.clock_ns:
                changes.append((time_ns, replicas, min(replicas, changes[-1][1])))
    return counts


def _swap(fleet: Fleet, log: RunLog) -> SwapFigures:
    token_bytes = kv_bytes_per_token(fleet.scenario, fleet.model)
    tokens_out, tokens_in = sum(log.swapped_out_tokens), sum(log.swapped_in_tokens)
    copied_bytes = None if token_bytes is None and tokens_out else (tokens_out + tokens_in) * (token_bytes or 0)
    return SwapFigures(tokens_out=tokens_out, tokens_in=tokens_in, bytes=copied_bytes)


def worst_five_minutes(outcome: Outcome, limits: Sequence[Limit]) -> dict[str, WorstWindow]:
    limits = () if outcome.steady else limits or _WITHOUT_SLO
    windows = {limit.name: worst_window(outcome.measurement, limit, WORST_WINDOW_NS) for limit in limits}
    return {name: window for name, window in windows.items() if window is not None}


# What a replay warns of, and what it notes

_TIGHT_KV_SHARE = 0.12
_BURST_RATIO = 1.25
# A log with this many requests is no hand-made example, and with this share in flight at its end it filled no fleet.
_REAL_LOG_REQUESTS, _UNFILLED_SHARE = 50, 0.25


def _replay_warnings(fleet: Fleet, outcome: Outcome, traffic: Traffic, counts: summary.RequestCounts) -> Iterator[str]:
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
        if outcome.stable and is_timed and len(log) >= _REAL_LOG_REQUESTS and left > _UNFILLED_SHARE:
            yield (
                f"The log is short beside its requests: {left:.0%} are still running at its last arrival, so the fleet "
                "never fills. These figures hold for this log alone. For a lasting load, use a longer log, or --rate."
            )


def _long_run_warning(long_run: Trial, workload: Workload) -> str:
    how = "the limits hold" if long_run.passes else "it is too close to call"
    if long_run.verdict == "fail":
        share = long_run.share_of_limit
        how = "the fleet falls far behind" if share == math.inf else f"it misses a limit by {share - 1:.0%}"
    load = "the busiest hour's rate" if workload.hourly_rates else "this load"
    return f"The long run differs: if {load} goes on, {how}. `plan` sizes for that."


def _scaling_warnings(fleet: Fleet, log: RunLog, bought: Sequence[Purchase]) -> Iterator[str]:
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


def _replay_notes(scenario: Scenario, fleet: Fleet, trace: Trace) -> Iterator[str]:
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
