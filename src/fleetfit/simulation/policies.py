"""Puts the settings of scheduling, preemption, routing, speculation, scaling and admission in the engine's terms.

Each `_with_...` function takes a pool and returns it with one policy added: the policy's defaults filled in among the
server's settings, and its rules in the spec.
"""

from dataclasses import replace
from typing import Any

from msgspec import structs

from fleetfit.engine.spec import (
    UNLIMITED,
    DraftSpec,
    GatewaySpec,
    HostCacheSpec,
    PoolSpec,
    RetrySpec,
    RouterSpec,
    ScalingSpec,
    SwapSpec,
    TrackingSpec,
)
from fleetfit.engine.step_time import StepTimer
from fleetfit.errors import MAX_REPLICAS, DoesNotFitError, InputError, unknown_name
from fleetfit.hardware.deployment import uses_mtp
from fleetfit.hardware.roofline import mtp_draft_share
from fleetfit.policy import ClassLimits, load_user_policy
from fleetfit.scenario import parsing
from fleetfit.scenario.settings import Admission, Scaling, Scenario, Workload
from fleetfit.simulation.fleet import Pool
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import PS_PER_S, format_count, parse_duration_ns
from fleetfit.workload.trace import Stream, random_stream

# This is later than any real deadline, and still safe to add to a timestamp.
_NO_DEADLINE_NS = 1 << 59
# The fair scheduler charges a tenant of weight 1 this much for a token.
_PRICE_AT_WEIGHT_1 = 1_000_000
# This is llm-d's default --refresh-metrics-interval.
_LLM_D_REFRESH_NS = 50_000_000
_IDEAL_HOST_LINK = "pcie5"
# Copies to the host reach this share of a link's signalling rate.
_HOST_LINK_EFFICIENCY = 25 / 32
_DEFAULT_DRAFT_COST = 0.05
# DeepSeek-V3's report gives 85 to 90% for one draft by multi-token prediction. Later drafts fare worse:
# lmsys.org/blog/2025-07-17-mtp has 2.18 tokens per step with two and 2.44 with three. 0.67 gives a little less.
_MTP_ACCEPTANCE, _DEEPER_MTP_ACCEPTANCE = 0.85, 0.67
# The blocks of sliding windows are not followed one by one while they take less than this share of the cache.
_NEGLIGIBLE_SHARE = 0.02
# An autoscaler may by default reach this many replicas, or this multiple of the first count if that is more.
_DEFAULT_MAX_REPLICAS, _DEFAULT_GROWTH = 64, 4
# The gateway tells this many priorities apart, and predicts TTFT from the time of a step of this many tokens.
_SHED_LEVELS, _FULL_STEP_TOKENS = 9, 8_192


def with_policies(pool: Pool, scenario: Scenario, traffic: Traffic, token_bytes: int | None) -> Pool:
    """Completes a sized pool. `token_bytes` is the KV of a token on one GPU, which an ideal server may not know."""
    pool = _with_scheduler(pool, scenario, traffic)
    pool = _with_preemption_mode(pool, token_bytes)
    pool = _with_host_cache(pool, token_bytes)
    pool = _with_router(pool, scenario, traffic)
    pool = _with_drafts(pool)
    pool = _without_idle_bookkeeping(pool, scenario, traffic)
    if pool.spec.clash:
        # A search leaves out the layouts with ranks or stages, and goes on.
        refusal = DoesNotFitError if max(pool.spec.dp, pool.spec.pp) > 1 else InputError
        raise refusal(f"fleetfit cannot simulate {pool.spec.clash}. Leave out one of the two.")
    return _with_scaling(pool, scenario, traffic)


def _with_settings(pool: Pool, **settings: Any) -> Pool:
    return replace(pool, server=structs.replace(pool.server, **settings))


def _with_rules(pool: Pool, **rules: Any) -> Pool:
    return replace(pool, spec=replace(pool.spec, **rules))


def _with_scheduler(pool: Pool, scenario: Scenario, traffic: Traffic) -> Pool:
    server, name = pool.server, pool.server.scheduler or "fcfs"
    pool = _with_rules(_with_settings(pool, scheduler=name), scheduler=name)
    if name == "earliest-deadline":
        deadlines_ns = (limits.deadline_ns or _NO_DEADLINE_NS for limits in _class_limits(scenario, traffic))
        return _with_rules(pool, deadlines_ns=tuple(deadlines_ns))
    if name == "fair":
        weights = tenant_weights(scenario.admission, traffic).values()
        return _with_rules(pool, token_prices=tuple(round(_PRICE_AT_WEIGHT_1 / weight) for weight in weights))
    if name == "round-robin":
        quantum = server.quantum or 1
        return _with_rules(_with_settings(pool, quantum=quantum), quanta=(quantum,))
    if name == "mlfq":
        quanta, skip_join = server.mlfq_quanta or "10,50,inf", bool(server.mlfq_skip_join)
        return _with_rules(
            _with_settings(pool, mlfq_quanta=quanta, mlfq_skip_join=skip_join),
            quanta=tuple(steps or UNLIMITED for steps in parsing.parse_quanta(quanta)),
            skip_join=skip_join,
            boost_ns=_optional_ns(server.mlfq_boost),
        )
    if name not in parsing.SCHEDULERS:
        policy = replace(load_user_policy(name, "rank", traffic.sample), class_limits=_class_limits(scenario, traffic))
        return _with_rules(pool, scheduler="user", user_scheduler=policy, forms_batch=policy.forms_batch)
    return pool


def _class_limits(scenario: Scenario, traffic: Traffic) -> tuple[ClassLimits, ...]:
    """A class's deadline is its tightest limit on TTFT, or failing that on the whole request."""
    limits = [parsing.parse_limit(text) for text in scenario.slo.limits]

    def tightest_ns(class_name: str | None, *metrics: str) -> int | None:
        own = (limit for limit in limits if limit.metric in metrics and limit.class_name in (None, class_name))
        return min((limit.limit_ns for limit in own), default=None)

    classes: tuple[str | None, ...] = traffic.names("class") or (None,)
    return tuple(
        ClassLimits(tightest_ns(name, "ttft") or tightest_ns(name, "e2e"), tightest_ns(name, "tpot", "itl"))
        for name in classes
    )


def tenant_weights(admission: Admission, traffic: Traffic) -> dict[str, float]:
    """Returns the weight of every tenant. Traffic without tenants has one, whose name is empty."""
    names = traffic.names("tenant")
    given = parsing.parse_tenant_weights(admission.tenant_weights) if admission.tenant_weights else {}
    if given and not names:
        raise InputError("--tenant-weights: this traffic has no tenants. Add a tenant column, or one to each class.")
    for name in given.keys() - set(names):
        raise InputError(f"--tenant-weights: {unknown_name('tenant', name, names)}")
    return {name: given.get(name, 1.0) for name in names or ("",)}


def _with_preemption_mode(pool: Pool, token_bytes: int | None) -> Pool:
    server, spec = pool.server, pool.spec
    if server.preemption_mode == "fixed-delay":
        if server.swap_delay is None:
            raise InputError("--preemption-mode fixed-delay needs its delay. Add --swap-delay, such as 225ms.")
        return _with_rules(pool, swap_delay_ns=parse_duration_ns(server.swap_delay))
    if server.preemption_mode != "swap":
        return _with_settings(pool, preemption_mode="recompute")
    token_bytes = known_token_bytes(token_bytes, "--preemption-mode swap")
    space, link, watermark = server.swap_space or "64GiB", _host_link(pool), server.swap_watermark or 0.9
    swap = SwapSpec(
        host_blocks=min(parsing.parse_swap_space(space) // (token_bytes * spec.block_size), UNLIMITED),
        token_ps=round(token_bytes * PS_PER_S / parsing.parse_host_link(link)),
        watermark_blocks=int(watermark * spec.blocks),
    )
    return _with_rules(_with_settings(pool, swap_space=space, swap_link=link, swap_watermark=watermark), swap=swap)


def _with_host_cache(pool: Pool, token_bytes: int | None) -> Pool:
    """The size is that of the whole replica, whose GPUs each load their own part of a block."""
    size = pool.server.kv_offloading_size
    if size is None:
        return pool
    token_bytes = known_token_bytes(token_bytes, "--kv-offloading-size")
    block_bytes = pool.parallelism.gpus * token_bytes * pool.spec.block_size
    host_cache = HostCacheSpec(
        blocks=min(parsing.parse_swap_space(size) // block_bytes, UNLIMITED),
        token_ps=round(token_bytes * PS_PER_S / parsing.parse_host_link(_host_link(pool))),
    )
    return _with_rules(pool, host_cache=host_cache)


def known_token_bytes(token_bytes: int | None, flag: str) -> int:
    if token_bytes is None:
        raise InputError(f"{flag} needs the size of a token's KV. Give --model or --kv-bytes-per-token.")
    return token_bytes


def _host_link(pool: Pool) -> str:
    """Returns each GPU's link to the host, as --swap-link would give it."""
    if pool.server.swap_link or pool.gpu is None:
        return pool.server.swap_link or _IDEAL_HOST_LINK
    name = f"pcie{pool.gpu.pcie_generation}"
    return name if name in parsing.HOST_LINKS else f"{_HOST_LINK_EFFICIENCY * pool.gpu.host_link_gb_per_s:g}GB/s"


def _with_router(pool: Pool, scenario: Scenario, traffic: Traffic) -> Pool:
    fleet, name = scenario.fleet, pool.router
    routing = RouterSpec(refresh_ns=_optional_ns(fleet.router_refresh), seed=1 + scenario.workload.seed % (2**31 - 2))
    if name not in parsing.ROUTERS:
        return _with_rules(
            pool, router="user", routing=routing, user_router=load_user_policy(name, "pick", traffic.sample)
        )
    if name == "kv-aware":
        routing = replace(routing, overlap_weight_thousandths=round(1000 * fleet.kv_overlap_weight))
    elif name in ("llm-d", "llm-d-approximate"):
        weights = parsing.parse_score_weights(fleet.llm_d_weights)
        routing = replace(routing, llm_d_weights=weights, refresh_ns=routing.refresh_ns or _LLM_D_REFRESH_NS)
    elif name in ("random", "power-of-two"):
        # Every pick is a draw here, so neighbouring seeds must give unrelated numbers from the first on.
        seed = random_stream(scenario.workload.seed, Stream.ROUTING).integers(1, 2**31 - 1)
        routing = replace(routing, seed=int(seed))
    return _with_rules(pool, router=name, routing=routing)


def tokens_per_speculative_step(drafts: int, acceptance: float) -> float:
    """Returns the tokens that a speculative step yields on average."""
    return sum(acceptance**accepted for accepted in range(drafts + 1))


def _with_drafts(pool: Pool) -> Pool:
    """The limits on sequences and on length are lowered until every sequence has room for its drafts."""
    server, spec, drafts = pool.server, pool.spec, pool.server.draft_tokens
    if not drafts or pool.role == "prefill":
        return pool
    mtp = pool.deployment if pool.deployment and uses_mtp(pool.deployment.model, server) else None
    acceptance = server.draft_acceptance
    if acceptance is None:
        if mtp is None:
            raise InputError(
                "--draft-tokens needs the chance that a draft is accepted. Add --draft-acceptance, such as 0.7."
            )
        acceptance = _MTP_ACCEPTANCE if drafts == 1 else _DEEPER_MTP_ACCEPTANCE
        pool = replace(_with_settings(pool, draft_acceptance=acceptance), assumes_acceptance=True)
    limits = {}
    if spec.token_budget < UNLIMITED:
        limits["max_num_seqs"] = min(spec.max_num_seqs, spec.token_budget // (1 + drafts))
    if spec.blocks < UNLIMITED:
        room_tokens = (spec.blocks - spec.sequence_blocks) * spec.block_size - drafts
        limits["max_model_len"] = min(spec.max_model_len, room_tokens)
    if mtp and server.draft_cost is None:
        # The first draft's pass takes every token of the step through one more block, so it grows with the batch.
        block_share = 1 / mtp.model.layers
        lone_steps = max(0, drafts * mtp_draft_share(mtp) - block_share)
        pool = _with_rules(pool, cost=spec.cost.scaled(1 + block_share))
    else:
        cost = _DEFAULT_DRAFT_COST if server.draft_cost is None else server.draft_cost
        lone_steps = drafts * cost
        pool = _with_settings(pool, draft_cost=cost)
    draft = DraftSpec(
        tokens=drafts,
        yield_millionths=round(1e6 * tokens_per_speculative_step(drafts, acceptance)),
        step_ps=round(lone_steps * _step_ps(spec, 0, 1)),
    )
    pool = _with_rules(_with_settings(pool, **limits), draft=draft, **limits)
    if pool.spec.max_num_seqs < 1 or pool.spec.max_model_len < 2:
        raise DoesNotFitError(f"--draft-tokens {drafts} do not fit in the token budget or the KV cache. Lower it.")
    return pool


def _step_ps(spec: PoolSpec, prefill_tokens: int, decode_tokens: int, busy_ranks: int = 1) -> int:
    """Returns the GPU time, but for attention, of a step in which so many ranks each have these tokens."""
    timer = StepTimer(spec)
    experts_ps = timer.expert_curve.at_ps(busy_ranks * (prefill_tokens + decode_tokens))
    return int(timer.token_terms_ps(prefill_tokens, decode_tokens) + experts_ps)


def _without_idle_bookkeeping(pool: Pool, scenario: Scenario, traffic: Traffic) -> Pool:
    """Where no prefixes are shared, spares the engine work that would take long and change next to nothing."""
    spec, hybrid = pool.spec, pool.spec.hybrid
    if traffic.sample.tells_of_reuse:
        return pool
    if spec.swap_delay_ns is not None and not (scenario.workload.retries or scenario.scaling.fail):
        # No request ever looks for its blocks again, so there is no use in caching them at each page-out.
        pool = _with_rules(pool, prefix_caching=False)
    # Two steps can be in flight. Following the blocks of their windows one by one would take ten times as long.
    window_tokens = 2 * spec.token_budget * hybrid.groups if hybrid and hybrid.window_tokens else None
    if window_tokens is not None and window_tokens < _NEGLIGIBLE_SHARE * spec.blocks * spec.block_size:
        pool = _with_rules(pool, hybrid=None)
    return pool


def changes_size(scaling: Scaling) -> bool:
    return bool(
        scaling.schedule or scaling.prefill_schedule or scaling.autoscale or scaling.prefill_autoscale or scaling.fail
    )


def _with_scaling(pool: Pool, scenario: Scenario, traffic: Traffic) -> Pool:
    scaling, role, replicas = scenario.scaling, pool.role, pool.spec.replicas
    if not changes_size(scaling):
        return pool
    _check_scaling(pool, scenario, traffic)
    orders, target = scaling.schedule, scaling.autoscale
    if role == "prefill":
        orders, target = scaling.prefill_schedule, scaling.prefill_autoscale or target
    schedule = parsing.parse_schedule(orders) if orders else ()
    tracking = _tracking_spec(scaling, target, pool.spec) if target and not schedule else None
    counts = [replicas, *(count for _, count in schedule)]
    most = max(counts)
    if tracking is not None:
        most = scaling.max_replicas or min(max(_DEFAULT_MAX_REPLICAS, _DEFAULT_GROWTH * most), MAX_REPLICAS)
        if not scaling.min_replicas <= replicas <= most:
            raise InputError(
                f"the {role} pool starts with {format_count(replicas, 'replica')}, outside --min-replicas "
                f"{scaling.min_replicas} and --max-replicas {most}. Change one of them."
            )
    failures = sorted(
        (failure.time_ns, failure.replica)
        for failure in map(parsing.parse_failure, scaling.fail)
        if (failure.pool == "prefill") == (role == "prefill")
    )
    if any(replica >= most for _, replica in failures):
        raise InputError(f"--fail: the {role} pool has no such replica. They count from 0 to {most - 1}.")
    # Under a schedule, a replica of one number can come back and fail again.
    lost = len(failures) if schedule else len({replica for _, replica in failures})
    if lost >= min(counts) and not (scaling.replace_failed or tracking):
        raise InputError(f"--fail could leave the {role} pool with no replica. Add replicas, or --replace-failed.")
    if not (schedule or tracking or failures):
        return pool
    rules = ScalingSpec(
        max_replicas=most,
        cold_start_ns=parse_duration_ns(scaling.cold_start),
        schedule=schedule,
        tracking=tracking,
        failures=tuple(failures),
        replaces_failed=scaling.replace_failed,
    )
    return _with_rules(pool, scaling=rules)


def _check_scaling(pool: Pool, scenario: Scenario, traffic: Traffic) -> None:
    scaling = scenario.scaling
    if traffic.steady:
        raise InputError("a fleet that scales or fails needs a run of fixed length. Add --duration.")
    fails_prefill = any(parsing.parse_failure(text).pool == "prefill" for text in scaling.fail)
    if pool.role == "colocated" and (scaling.prefill_schedule or scaling.prefill_autoscale or fails_prefill):
        raise InputError("this fleet has no prefill pool to scale or fail. Give --prefill P --decode D.")
    if scaling.prefill_schedule and scaling.prefill_autoscale:
        raise InputError("the prefill pool follows --prefill-schedule or --prefill-autoscale. Give one of them.")
    if scenario.slo.spare and (scaling.autoscale or scaling.prefill_autoscale or scaling.fail):
        raise InputError(
            "--spare takes replicas from a fixed fleet or a schedule. Use it without --autoscale and --fail."
        )


def _tracking_spec(scaling: Scaling, text: str, spec: PoolSpec) -> TrackingSpec:
    metric, target = parsing.parse_scaling_target(text)
    if metric == "kv-use" and spec.blocks == UNLIMITED:
        raise InputError(f"--autoscale {text} needs a limit on memory. Give --kv-tokens.")
    return TrackingSpec(
        metric=metric,
        target_thousandths=round(1000 * target),
        period_ns=parse_duration_ns(scaling.autoscale_period),
        cooldown_ns=parse_duration_ns(scaling.cooldown),
        min_replicas=scaling.min_replicas,
    )


def gateway_spec(admission: Admission, prefill_pool: PoolSpec, traffic: Traffic) -> GatewaySpec | None:
    """Returns the rules of admission, or None if they would let everything in."""
    weights = tenant_weights(admission, traffic).values()
    rate = admission.tenant_rate
    spec = GatewaySpec(
        max_requests=admission.max_num_queued_reqs,
        max_unanswered_tokens=admission.max_num_queued_tokens,
        max_ttft_ns=_optional_ns(admission.admit_ttft),
        earn_token_ps=() if rate is None else tuple(round(PS_PER_S / (rate * weight)) for weight in weights),
        user_policy=None if admission.policy is None else load_user_policy(admission.policy, "admit", traffic.sample),
    )
    if admission.shed_share is not None and not (spec.max_requests or spec.max_unanswered_tokens or spec.max_ttft_ns):
        raise InputError("--shed-share needs a limit to take a share of. Add --max-num-queued-reqs or --admit-ttft.")
    if spec == GatewaySpec():
        return None
    if traffic.closed_loop and not (traffic.thinks or traffic.workload.retries):
        raise InputError(
            "a closed-loop client that is rejected would send again at once, without end. "
            "Add --retries 1, so that it backs off, or --think-time."
        )
    step_tokens = min(prefill_pool.token_budget, _FULL_STEP_TOKENS)
    return replace(
        spec,
        prompt_token_ps=_step_ps(prefill_pool, step_tokens, 0, prefill_pool.dp) // step_tokens,
        shares_thousandths=tuple(
            max(1, round(1000 * (admission.shed_share or 1) ** level)) for level in range(_SHED_LEVELS)
        ),
        burst_ns=parse_duration_ns(admission.tenant_burst),
    )


def retry_spec(workload: Workload) -> RetrySpec:
    """Returns how long clients wait for an answer, and how they try again."""
    if workload.timeout is None and workload.retries == 0:
        return RetrySpec()
    backoff_ns = parse_duration_ns(workload.retry_backoff)
    return RetrySpec(timeout_ns=_optional_ns(workload.timeout), retries=workload.retries, backoff_ns=backoff_ns)


def _optional_ns(duration: str | None) -> int | None:
    return None if duration is None else parse_duration_ns(duration)
