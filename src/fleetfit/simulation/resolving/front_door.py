"""Resolves what stands before the replicas: clients' patience, the gateway and the routers."""

from dataclasses import replace

from fleetfit.engine import GatewaySpec, PoolSpec, RetrySpec, RouterSpec
from fleetfit.engine.steps.cost import StepTimer
from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.languages.policy_names import is_user_policy
from fleetfit.scenario.languages.weights import parse_score_weights, parse_tenant_weights
from fleetfit.scenario.settings import Admission, Scenario, Workload
from fleetfit.simulation.resolving.user_policies import load_user_policy
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import PS_PER_S, parse_duration_ns
from fleetfit.workload.streams import Stream, random_stream

DEFAULT_ROUTER = "least-loaded"
_SHED_LEVELS = 9
_FULL_STEP_TOKENS = 8_192
_PRICE_AT_WEIGHT_1 = 1_000_000


def tenant_weights(admission: Admission, traffic: Traffic) -> dict[str, float]:
    """Of every tenant. Traffic without tenants has one, with no name."""
    names = traffic.names("tenant")
    given = parse_tenant_weights(admission.tenant_weights) if admission.tenant_weights else {}
    if given and not names:
        raise InputError("--tenant-weights: this traffic has no tenants. Add a tenant column, or one to each class.")
    for name in given.keys() - set(names):
        raise InputError(f"--tenant-weights: {unknown_name('tenant', name, names)}")
    return {name: given.get(name, 1.0) for name in names or ("",)}


def token_prices(admission: Admission, traffic: Traffic) -> tuple[int, ...]:
    return tuple(round(_PRICE_AT_WEIGHT_1 / weight) for weight in tenant_weights(admission, traffic).values())


def with_router(spec: PoolSpec, scenario: Scenario, traffic: Traffic) -> PoolSpec:
    fleet, routing = scenario.fleet, RouterSpec()
    if fleet.router_refresh is not None:
        routing = replace(routing, refresh_ns=parse_duration_ns(fleet.router_refresh))
    if spec.router == "kv-aware":
        routing = replace(routing, overlap_weight_thousandths=round(1000 * fleet.kv_overlap_weight))
    elif spec.router == "llm-d":
        routing = replace(routing, llm_d_weights=parse_score_weights(fleet.llm_d_weights))
    elif spec.router == "power-of-two":
        routing = replace(
            routing, seed=int(random_stream(scenario.workload.seed, Stream.ROUTING).integers(1, 2**31 - 1))
        )
    elif is_user_policy(spec.router):
        spec = replace(spec, router="user", user_router=load_user_policy(spec.router, "pick", traffic))
    return replace(spec, routing=routing)


def gateway_spec(admission: Admission, first_pool: PoolSpec, traffic: Traffic) -> GatewaySpec | None:
    """None if it would let everything in."""
    weights = tenant_weights(admission, traffic).values()
    rate = admission.tenant_rate
    spec = GatewaySpec(
        max_requests=admission.max_num_queued_reqs,
        max_unanswered_tokens=admission.max_num_queued_tokens,
        max_ttft_ns=None if admission.admit_ttft is None else parse_duration_ns(admission.admit_ttft),
        earn_token_ps=() if rate is None else tuple(round(PS_PER_S / (rate * weight)) for weight in weights),
        user_policy=None if admission.policy is None else load_user_policy(admission.policy, "admit", traffic),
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
    step_tokens = min(first_pool.token_budget, _FULL_STEP_TOKENS)
    return replace(
        spec,
        prompt_token_ps=StepTimer(first_pool).token_terms_ps(step_tokens, 0) // step_tokens,
        shares_thousandths=tuple(
            max(1, round(1000 * (admission.shed_share or 1) ** level)) for level in range(_SHED_LEVELS)
        ),
        burst_ns=parse_duration_ns(admission.tenant_burst),
    )


def retry_spec(workload: Workload) -> RetrySpec:
    if workload.timeout is None and workload.retries == 0:
        return RetrySpec()
    return RetrySpec(
        timeout_ns=None if workload.timeout is None else parse_duration_ns(workload.timeout),
        retries=workload.retries,
        backoff_ns=parse_duration_ns(workload.retry_backoff),
    )
