"""What a replay warns of, and what it notes."""

from collections.abc import Iterator

from fleetfit.analysis import summary
from fleetfit.hardware.constants import MEASURED_GPUS
from fleetfit.scenario.catalogue import flatten
from fleetfit.scenario.languages.policy_names import CACHE_AWARE_ROUTERS
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.fleet_setup import FleetSetup
from fleetfit.simulation.running.steady import PRECISION
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import SESSIONS_A_USER
from fleetfit.units import format_count
from fleetfit.workload import Trace

# Settings that matter only with one scheduler, router, preemption mode, kind of pool or feature.
_NEEDS = {
    "quantum": "round-robin",
    **dict.fromkeys(("mlfq_quanta", "mlfq_skip_join", "mlfq_boost"), "mlfq"),
    **dict.fromkeys(("swap_space", "swap_watermark"), "swap"),
    "swap_link": "host link",
    "kv_overlap_weight": "kv-aware",
    "llm_d_weights": "llm-d",
    "router_refresh": "polling",
    **dict.fromkeys(("draft_acceptance", "draft_cost"), "drafts"),
    "tenant_burst": "buckets",
    "retry_backoff": "retries",
    "retries": "failing",
    **dict.fromkeys(("autoscale_period", "cooldown", "min_replicas", "max_replicas"), "tracking"),
    "replace_failed": "failures",
    "cold_start": "scaling",
    "system_prompts": "system prompt",
    "swap_delay": "fixed-delay",
    "kv_transfer": "decode",
}
_TIGHT_KV_SHARE = 0.12


def replay_warnings(setup: FleetSetup, outcome: Outcome, counts: summary.RequestCounts, stable: bool) -> Iterator[str]:
    max_model_len = min(pool.spec.max_model_len for pool in setup.pools)
    rejections = summary.rejections(outcome.measurement)
    consequence = (
        "None is in the latency figures."
        if outcome.rejections
        else "Each misses every limit, and none is in the latency figures."
    )
    if too_long := rejections.pop("too-long", 0):
        requests = format_count(too_long, "request")
        yield f"{requests} rejected as too long for --max-model-len {max_model_len}. {consequence}"
    if rejections:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in rejections.items())
        yield f"Not served: {reasons}. {consequence}"
    workload = setup.scenario.workload
    if workload.users and workload.count and not workload.trace and workload.count < SESSIONS_A_USER * workload.users:
        yield (
            "Each user runs so few sessions that they are seldom all active at once, which flatters the fleet. "
            f"Use --duration, or a --count of {SESSIONS_A_USER * workload.users:,} or more."
        )
    if any(pool.spec.draft for pool in setup.pools) and setup.model_error:
        yield "The model's error was measured without speculation, and may be larger with it."
    if counts.truncated:
        yield f"{format_count(counts.truncated, 'output')} cut short at --max-model-len {max_model_len}."
    if not stable:
        yield "The fleet cannot keep up: its backlog keeps growing, so latencies would be worse in a longer run."
    tight = [pool for pool in setup.pools if (pool.estimated_kv_share or 1) < _TIGHT_KV_SHARE]
    if tight:
        yield (
            f"Only about {tight[-1].server.kv_tokens:,} KV tokens fit, so 1 GB either way matters. "
            "Pass the server's logged figure as --kv-tokens."
        )
    unmeasured = sorted({pool.gpu.name for pool in setup.pools if pool.gpu} - set(MEASURED_GPUS))
    if unmeasured and setup.profile is None:
        yield (
            f"The model's error was measured on {', '.join(MEASURED_GPUS)}, "
            f"and may be larger on {', '.join(unmeasured)}. `fleetfit calibrate` settles it."
        )
    if outcome.capped:
        yield (
            f"Sampling stopped at {counts.offered:,} requests, before the intervals were within "
            f"{PRECISION:.0%}. --max-requests raises that cap."
        )


def _unused_flags(scenario: Scenario, setup: FleetSetup) -> list[str]:
    in_use = {
        choice for pool in setup.pools for choice in (pool.name, pool.server.scheduler, pool.server.preemption_mode)
    }
    in_use |= {pool.spec.router for pool in setup.pools}
    features = {
        "host link": any(pool.spec.swap or pool.spec.host_cache for pool in setup.pools),
        "polling": any(pool.spec.router not in ("round-robin", "shared-queue") for pool in setup.pools),
        "drafts": any(pool.spec.draft for pool in setup.pools),
        "tracking": any(pool.scaling and pool.scaling.tracking for pool in setup.spec.pools),
        "failures": scenario.scaling.fail,
        "scaling": scenario.scaling.by or any(pool.scaling for pool in setup.spec.pools),
        "system prompt": scenario.workload.system_prompt_tokens
        or any(kind.system_prompt_tokens for kind in scenario.workload.classes.values()),
        "buckets": scenario.admission.tenant_rate,
        "retries": scenario.workload.retries,
        "failing": setup.spec.gateway or scenario.workload.timeout,
    }
    in_use |= {name for name, is_on in features.items() if is_on}
    given = {key.rpartition(".")[2] for key in flatten(scenario)}
    return [f"--{name.replace('_', '-')}" for name, needs in _NEEDS.items() if name in given and needs not in in_use]


def replay_notes(scenario: Scenario, setup: FleetSetup, trace: Trace) -> Iterator[str]:
    hardware, workload = scenario.hardware, scenario.workload
    if workload.seeds > 1 and workload.trace and workload.load_scale == 1:
        yield "Nothing in this replay is random, so --seeds has no effect."
    elif workload.seeds > 1:
        yield f"Figures are means over {workload.seeds} seeds, a verdict is the worst, and requests are the first's."
    if hardware.step_time and (hardware.model or hardware.gpu):
        yield "--step-time replaces the model and GPU: they set no step cost and no memory limit."
    for pool in setup.pools:
        where = "" if len(setup.pools) == 1 else f" of the {pool.name} pool"
        if pool.length_lowered:
            yield (
                f"--max-model-len{where} is lowered to {pool.spec.max_model_len}: its KV cache of "
                f"{pool.server.kv_tokens:,} tokens leaves no safe room for the model's full length."
            )
        elif setup.model and pool.gpu and pool.spec.max_model_len > setup.model.max_position_tokens:
            yield f"--max-model-len{where} is over the model's own {setup.model.max_position_tokens:,} tokens."
    if unused := _unused_flags(scenario, setup):
        yield f"These have no effect with the other settings: {', '.join(unused)}."
    yield from _reuse_notes(scenario, setup, trace)
    yield from _policy_notes(setup, trace)


def _policy_notes(setup: FleetSetup, trace: Trace) -> Iterator[str]:
    if any(
        pool.spec.scheduler == "earliest-deadline" and len(set(pool.spec.deadlines_ns)) == 1 for pool in setup.pools
    ):
        yield "All requests have the same time allowed, so earliest-deadline is fcfs. Give classes their own --slo."
    if any(pool.spec.scheduler == "priority" for pool in setup.pools) and trace.priority is None:
        yield "This traffic has no priorities, so the priority scheduler is fcfs."
    in_use = {name for pool in setup.pools for name in (pool.spec.scheduler, pool.spec.router)}
    for name, label, fallback in (
        ("fair", "tenant", "fcfs"),
        ("program-las", "session", "fcfs"),
        ("session-affinity", "session", "least-loaded"),
    ):
        if name in in_use and label not in trace.labels:
            yield f"This traffic has no {label}s, so {name} is {fallback}."
    if setup.scenario.admission.shed_share and trace.priority is None:
        yield "This traffic has no priorities, so --shed-share has no effect."
    if setup.scenario.workload.fan_out and trace.calls is None:
        yield "--fan-out has no effect without --turns."
    if setup.scenario.workload.think_time and trace.calls is None and not setup.scenario.workload.trace:
        yield "--think-time has no effect without --turns or --users."


def _reuse_notes(scenario: Scenario, setup: FleetSetup, trace: Trace) -> Iterator[str]:
    shares = trace.tells_of_reuse
    first = setup.pools[0].spec
    if not shares and (
        scenario.server.enable_prefix_caching or first.host_cache or first.router in CACHE_AWARE_ROUTERS
    ):
        yield "Nothing says that these requests share prefixes, so every prompt is computed in full."
    elif shares and not first.prefix_caching:
        yield "Prefix caching is off, so every prompt is computed in full."
    elif shares and first.sequence_blocks:
        yield "This model's sliding windows or recurrent state are taken to be cached for free, which flatters hits."
