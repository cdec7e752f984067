"""Why a fleet misses: replay it with one constraint lifted, and see whether that was the one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fleetfit.analysis.summary import rejections
from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.deploy.launch import launch_warnings
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.planning.candidates import Fleet, Layout
from fleetfit.planning.results import Candidate, Cause, PlanResult
from fleetfit.planning.search import Search
from fleetfit.planning.sizing import Sizer, Trials
from fleetfit.scenario.parsing import SESSION
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.run import with_free_prefill
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import format_ms

Check = TypeVar("Check", bound=LimitCheck | RejectionCheck)


def cause_in_words(cause: Cause | None) -> str:
    return (cause or "").replace("-", " ").replace("kv", "KV")


def binding_check(checks: Sequence[Check]) -> Check:
    return max(checks, key=lambda check: check.share_of_limit)


def diagnose(loads: Sequence[Simulator], spec: FleetSpec) -> Cause:
    """Under the worst of `loads`."""
    specs = [each for each in loads[0].to_hold(spec) if each is not None]
    if len(specs) < len(loads[0].to_hold(spec)):
        return "no-spare"
    runs = ((load, each, _outcome(load, each)) for load in loads for each in specs)
    simulator, spec, outcome = max(runs, key=lambda run: (run[2].ceiling == "fail", run[2].share_of_limit))
    if outcome.ceiling == "fail" or not outcome.all_checks:
        roomy = _with_unlimited_memory(simulator, spec)
        return "kv-memory" if roomy and roomy.ceiling != "fail" else "queueing"
    check = binding_check(outcome.all_checks)
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        reasons = rejections(outcome.measurement)
        return "rejections" if reasons.get("too-long", 0) < sum(reasons.values()) / 2 else "request-length"
    position = outcome.checks.index(check)

    def is_cured(lifted: Outcome | None) -> bool:
        """Lifting the constraint removes most of the excess, on a log scale."""
        enough = min(math.sqrt(check.share_of_limit), 0.9 * check.share_of_limit)
        return lifted is not None and not lifted.diverged and lifted.checks[position].share_of_limit < enough

    if is_cured(_with_unlimited_memory(simulator, spec)):
        return "kv-memory"
    if check.metric == "ttft" or (check.metric in ("e2e", SESSION) and _mostly_waits(outcome)):
        too_slow_alone = simulator.floor(spec).checks[position].verdict == "fail"
        return "prefill-speed" if too_slow_alone and check.metric == "ttft" else "queueing"
    if len(spec.pools) == 1 and is_cured(_outcome(simulator, with_free_prefill(spec.pools[0]))):
        return "prefill-interference"
    return "decode-speed"


def _with_unlimited_memory(simulator: Simulator, spec: FleetSpec) -> Outcome | None:
    if all(pool.blocks >= UNLIMITED for pool in spec.pools):
        return None
    pools = tuple(replace(pool, blocks=UNLIMITED, swap=None) for pool in spec.pools)
    return _outcome(simulator, replace(spec, pools=pools))


def _outcome(simulator: Simulator, spec: FleetSpec) -> Outcome:
    if not simulator.traffic.steady:
        return simulator.run(spec)
    if outcome := simulator.probe(spec):
        return outcome
    # A probe gives no figures for an overload.
    short = simulator.capped(first_sample_size(spec, simulator.traffic)).run(spec)
    return replace(short, stable=False).at_best("fail")


def _mostly_waits(outcome: Outcome) -> bool:
    """Whether the slowest twentieth lose more time, beside the typical request, before their first token than after."""
    measurement = outcome.measurement
    ttft_ns, e2e_ns = (measurement.log.latency_ns(metric, measurement.rows) for metric in ("ttft", "e2e"))
    slowest = e2e_ns >= np.nanpercentile(e2e_ns, 95)
    return bool(2 * (ttft_ns[slowest].mean() - np.nanmin(ttft_ns)) > e2e_ns[slowest].mean() - np.nanmin(e2e_ns))


def out_of_reach(layouts: Sequence[Layout], trials: Trials) -> str | None:
    """Why no count of replicas can help, if that is so."""
    floors = {layout: trials.floor(layout.setup.spec) for layout in layouts}
    if any(floor.in_reach for floor in floors.values()):
        return None
    # The layout that comes nearest on the limit that it misses most.
    layout = min(floors, key=lambda layout: binding_check(floors[layout].checks).share_of_limit)
    check = binding_check(floors[layout].checks)
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        return _too_many_refused(layout, trials.simulator.traffic, check.name)
    hardware = " + ".join(f"{gpu} at tp {tp}" for gpu, tp in layout.shape if gpu)
    return (
        f"No number of replicas helps: the floor of {check.name} is "
        f"{format_ms(check.share_of_limit * check.limit_ms)}, against a limit of {format_ms(check.limit_ms)}. "
        f"That is with each request alone on {f'the best layout, {hardware}' if hardware else 'a replica'}."
    )


def _too_many_refused(layout: Layout, traffic: Traffic, limit_name: str) -> str:
    """The search refuses none by itself, so the length limit is the model's or the user's."""
    longest, model = min(pool.max_model_len for pool in layout.setup.spec.pools), layout.setup.model
    trace = traffic.trace
    share = float(np.mean(trace.prompt_tokens + trace.output_tokens > longest))
    allowed = math.ceil(110 * share + 0.5) / 100
    allowance = f", or plan for the others with --max-rejected {allowed:g}" if allowed < 1 else ""
    if model is not None and layout.shape[0][0] and longest >= model.max_position_tokens:
        limit, remedy = f"{model.name}'s own context of {longest:,} tokens", "Choose a model with a longer one"
    else:
        limit, remedy = f"the length limit of {longest:,} tokens", "Raise --max-model-len or leave it out"
    return (
        f"No number of replicas helps: {share:.1%} of the requests exceed {limit}, too many for {limit_name} to hold. "
        f"{remedy}{allowance}."
    )


def no_plan(
    scenario: Scenario, traffic: Traffic, layouts: Sequence[Layout], notes: Sequence[str], reason: str
) -> PlanResult:
    return PlanResult(
        best=None,
        reason=reason,
        candidates=(),
        fleets_tried=0,
        tried=(),
        warnings=(),
        assumptions=tuple(assumptions(layouts[0], layouts, traffic)) if layouts else (),
        notes=(*notes, *traffic.trace.notes),
        scenario=scenario,
    )


def over_quota(layouts: Sequence[Layout], sizer: Sizer) -> str | None:
    """What it would take, if only the quotas are in the way."""
    if all(tariff.quota is None for layout in layouts for tariff in layout.setup.tariffs):
        return None
    fleet = Search([layout.without_quotas() for layout in layouts], sizer).cheapest()
    if fleet is None:
        return None
    limited = next(layout for layout in layouts if layout.choices == fleet.layout.choices)
    where = f" in {region}" if (region := limited.setup.scenario.cost.region) else ""
    needs = [
        f"{gpus:,} x {tariff.gpu}{where}, against a quota of {tariff.quota:,}"
        for tariff, gpus in Fleet(limited, fleet.counts).paid_gpus.items()
        if tariff.quota is not None and gpus > tariff.quota
    ]
    return f"No fleet within the quotas meets the SLO. The cheapest takes {' and '.join(needs)}." if needs else None


def closest_miss(closest: Candidate | None, scenario: Scenario) -> str:
    fleet = scenario.fleet
    fixed = fleet.replicas or fleet.prefill or fleet.decode
    scope = f"of up to {fleet.max_gpus:,} GPUs (--max-gpus){' with the replica counts given' if fixed else ''}"
    if closest is None:
        return f"No fleet {scope} has the capacity for this traffic."
    name = closest.result.binding_check().name
    if closest.result.verdict == "pass" and closest.verdict != "pass":
        return f"No fleet {scope} holds in the long run."
    if not closest.result.stable:
        return f"No fleet {scope} keeps up. The closest falls behind, through {cause_in_words(closest.cause)}."
    if closest.verdict == "marginal":
        return f"No fleet {scope} clearly passes. The closest is marginal on {name}."
    return f"No fleet {scope} meets the SLO. The closest misses {name}, through {cause_in_words(closest.cause)}."


def what_binds(best: Candidate, claim: str) -> str:
    check = best.result.binding_check()
    return f"{claim}. {check.name} is nearest its limit, at {check.share_of_limit:.0%}."


def gpus_without_fleet(layouts: Sequence[Layout], candidates: Sequence[Candidate]) -> Iterator[str]:
    shown = {candidate.gpu for candidate in candidates if candidate.verdict == "pass"}
    searched = dict.fromkeys(layout.gpu_names[0] for layout in layouts if len(layout.gpu_names) == 1)
    if len(searched) > 1 and (missing := [gpu for gpu in searched if gpu not in shown]):
        yield f"No fleet in this search passes on {', '.join(missing)}."


def plan_warnings(best: Candidate) -> Iterator[str]:
    yield from best.result.warnings
    yield from launch_warnings(best.result, best.launch)
    yield from unlimited_warnings(best.result)


def unlimited_warnings(result: ReplayResult) -> Iterator[str]:
    limited = {check.metric for check in result.limits}
    if "ttft" not in limited:
        yield "TTFT has no limit, so the plan does nothing to keep it low."
    if not limited & {"tpot", "itl"}:
        yield "TPOT has no limit, so the plan does nothing to keep it low."


def sample_warning(sampled: int, requests: int, load: float) -> str:
    """`load` is that at which the sample was as hard as the whole."""
    unlike = "" if load == 1 else f", which took {load:g}x its load to be as hard as the whole"
    return (
        f"Layouts were compared on a sample of {sampled:,} requests{unlike}, so another may be cheaper. "
        "This fleet's size, headroom and GPU range come from the whole trace. "
        f"--sample-above {requests} searches on all of it."
    )


def assumptions(chosen: Layout, layouts: Sequence[Layout], traffic: Traffic) -> Iterator[str]:
    setup = chosen.setup
    prices = {pool.gpu.name: pool.gpu.price_per_hour for pool in setup.pools if pool.gpu}
    if traffic.steady or traffic.without_end():
        yield "a load that lasts (--one-off)"
    if any(tariff.reserved and tariff.reserved == tariff.steady_rate for tariff in setup.tariffs):
        yield "reserved rates for GPUs that run all the time"
    if prices and setup.tariffs[0].is_indicative:
        listed = ", ".join(f"{gpu} ${price:.2f}/h" for gpu, price in prices.items() if price)
        yield f"indicative prices, {listed} (--gpu-price)" if listed else "no price (--gpu-price)"
    elif setup.scenario.hardware.gpu_price and len({gpu for layout in layouts for gpu, _ in layout.shape}) > 1:
        yield "the one --gpu-price for every GPU type"
    if setup.calibrated and len({part for layout in layouts for part in layout.shape}) == 1:
        yield "the profile's GPU and tensor parallelism (--gpu, --tp)"
    splits = [layout for layout in layouts if layout.is_split]
    if len(splits) == len(layouts):
        yield "split pools only, as the settings ask"
    if splits:
        yield f"KV link {splits[0].setup.scenario.fleet.kv_transfer} (--kv-transfer)"
    if lowered := [pool.spec.max_model_len for pool in setup.pools if pool.length_lowered]:
        yield f"no request over {min(lowered):,} tokens (--max-model-len, lowered to fit the KV cache)"
    if prices:
        yield f"{setup.pools[0].server.engine} defaults (--engine)"
    rate = traffic.workload.prefix_hit_rate
    if not setup.spec.pools[0].prefix_caching or not traffic.sample.tells_of_reuse:
        yield "no prefix reuse"
    elif traffic.sample.prefixes is None:
        yield "the log's own cache hits" if rate is None else f"{rate:.0%} of every prompt cached (--prefix-hit-rate)"
