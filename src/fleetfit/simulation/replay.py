"""The `replay` command: runs one fleet on one traffic, and gathers its figures into a result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_fields
from itertools import pairwise

from msgspec.structs import asdict, replace

from fleetfit.analysis import summary
from fleetfit.analysis.run_log import RunLog
from fleetfit.analysis.stability import could_hide_overload
from fleetfit.analysis.summary import tenant_figures
from fleetfit.analysis.verdicts import Verdict, WorstWindow, missed_windows, within_limits, worst_verdict, worst_window
from fleetfit.hardware import ModelError
from fleetfit.scenario.loading import DEFAULT_MODEL_NOTE
from fleetfit.scenario.parsing import Limit
from fleetfit.scenario.settings import Scenario, Workload
from fleetfit.simulation.finite import WORST_WINDOW_NS
from fleetfit.simulation.fleet import Fleet, Pool, in_stock_vllm, with_replicas_lost
from fleetfit.simulation.policies import tenant_weights
from fleetfit.simulation.pricing import Purchase, Tariff, cheapest_mix, monthly_bill
from fleetfit.simulation.profiles import error_at, error_of_lengths
from fleetfit.simulation.queueing import prefill_queue
from fleetfit.simulation.resolve import kv_bytes_per_token, resolve_fleet
from fleetfit.simulation.results import PoolFigures, ReplayResult, ReplicaCount, ScalingFigures, SwapFigures, combined
from fleetfit.simulation.simulator import Simulator, Trial, judge
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.simulation.target import Outcome, Target
from fleetfit.simulation.traffic import Traffic
from fleetfit.simulation.warnings import (
    long_run_warning,
    replay_notes,
    replay_warnings,
    scaling_warnings,
)
from fleetfit.units import HOURS_PER_MONTH, NS_PER_S, format_count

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
    keeps_up = outcome.stable if long_run and long_run.passes else _keeps_up(fleet, simulator, outcome)
    warnings = list(replay_warnings(fleet, outcome, simulator.traffic, figures.requests))
    if keeps_up is None:
        warnings.append("The run is too short to show whether the fleet keeps up with this rate.")
    elif outcome.stable and not keeps_up and not (long_run and long_run.verdict == "fail"):
        warnings.append("The run ends before it shows, but the fleet cannot keep up if this load goes on.")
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
        warnings.append(long_run_warning(long_run, scenario.workload))
    scaling = _scaling(fleet, outcome, simulator)
    paid = fleet.paid_gpus(pool.gpus for pool in fleet.pools)
    steady_purchases = tuple(cheapest_mix(tariff, {gpus: 1}) for tariff, gpus in paid.items())
    warnings += scaling_warnings(fleet, log, scaling.purchases if scaling else steady_purchases)
    # Losing a replica for a while makes a fixed fleet no cheaper.
    resizes = any(pool.scaling and (pool.scaling.schedule or pool.scaling.tracking) for pool in fleet.spec.pools)
    bill = monthly_bill(scaling.purchases) if scaling and resizes else None

    return ReplayResult(
        **asdict(figures),
        duration_s=summary.duration_s(measurement, steady=outcome.steady),
        steady_state=outcome.steady,
        stable=keeps_up is not False,
        near_tipping_point=outcome.tips and verdict == "marginal",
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
        notes=(*notes, *log.trace.notes, *replay_notes(scenario, fleet, log.trace)),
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


def _keeps_up(fleet: Fleet, simulator: Simulator, outcome: Outcome) -> bool | None:
    """Say whether the fleet keeps up with the traffic, or return None if that would take too long to tell.

    A short run may end before the fleet has filled, or before a queue stands out from chance, so its load is run on.
    A log is judged as it stands, and a user's policy meets no request that the user did not ask for.
    """
    traffic, spec = simulator.traffic, fleet.spec
    is_own = any(pool.user_scheduler or pool.user_router for pool in spec.pools)
    is_own = is_own or bool(spec.gateway and spec.gateway.user_policy)
    has_peaks = traffic.workload.hourly_rates or any(pool.scaling for pool in spec.pools)
    if outcome.steady or not outcome.stable or traffic.closed_loop or is_own or has_peaks:
        return outcome.stable
    if not could_hide_overload(outcome.measurement.log) or (lasting := traffic.without_end()) is None:
        return True
    if first_sample_size(spec, lasting) > _MAX_REQUESTS_RUN_ON:
        return None
    lasting = lasting.varied(max_requests=Workload().max_requests)
    return Simulator(lasting, Target(limits=()), simulator.progress).probe(spec) is not None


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
