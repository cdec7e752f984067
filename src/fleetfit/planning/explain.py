"""What a plan says beyond its figures: why a fleet misses, why there is none, what it warns of and what it assumed."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fleetfit.analysis.summary import rejections
from fleetfit.analysis.verdicts import LimitCheck, RejectionCheck
from fleetfit.deploy import launch_warnings
from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.planning.candidates import Layout, PlanQuestion, SizedFleet, rival_style, style_of
from fleetfit.planning.results import Candidate, Cause, PlanResult
from fleetfit.planning.search import Search
from fleetfit.planning.sizing import Sizer
from fleetfit.scenario.keys import as_flags, flatten
from fleetfit.scenario.parsing import SESSION
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.results import ReplayResult
from fleetfit.simulation.run import with_free_prefill
from fleetfit.simulation.simulator import Simulator
from fleetfit.simulation.steady_state import first_sample_size
from fleetfit.simulation.target import Outcome
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import format_count, format_ms


def diagnose(loads: Sequence[Simulator], spec: FleetSpec) -> Cause:
    """Find why a fleet misses under the worst of `loads`, by lifting one constraint at a time to see which cures it."""
    to_hold = loads[0].to_hold(spec)
    if None in to_hold:
        return "no-spare"
    runs = ((load, each, _outcome(load, each)) for load in loads for each in filter(None, to_hold))
    simulator, spec, outcome = max(runs, key=lambda run: (run[2].ceiling == "fail", run[2].share_of_limit))
    if outcome.ceiling == "fail" or not outcome.all_checks:
        roomy = _with_unlimited_memory(simulator, spec)
        return "kv-memory" if roomy and roomy.ceiling != "fail" else "queueing"
    check = binding_check(outcome.all_checks)
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        reasons = rejections(outcome.measurement)
        return "rejections" if reasons.get("too-long", 0) < sum(reasons.values()) / 2 else "request-length"
    index = outcome.checks.index(check)
    # A constraint is the cause if lifting it removes most of the excess, on a log scale.
    cured_below = min(math.sqrt(check.share_of_limit), 0.9 * check.share_of_limit)

    def is_cured(lifted: Outcome | None) -> bool:
        return lifted is not None and not lifted.diverged and lifted.checks[index].share_of_limit < cured_below

    if is_cured(_with_unlimited_memory(simulator, spec)):
        return "kv-memory"
    if check.metric == "ttft":
        return "prefill-speed" if simulator.floor(spec).checks[index].verdict == "fail" else "queueing"
    if check.metric in ("e2e", SESSION) and _mostly_waits(outcome):
        return "queueing"
    colocated = (pool for pool in spec.pools if pool.role == "colocated")
    if any(is_cured(_outcome(simulator, with_free_prefill(pool))) for pool in colocated):
        return "prefill-interference"
    return "decode-speed"


def cause_in_words(cause: Cause | None) -> str:
    return (cause or "").replace("-", " ").replace("kv", "KV")


def binding_check(checks: Sequence[LimitCheck | RejectionCheck]) -> LimitCheck | RejectionCheck:
    return max(checks, key=lambda check: check.share_of_limit)


def _outcome(simulator: Simulator, spec: FleetSpec) -> Outcome:
    if not simulator.traffic.steady:
        return simulator.run(spec)
    if outcome := simulator.probe(spec):
        return outcome
    # A probe gives no figures for an overload, so a short replay does.
    short = simulator.capped(first_sample_size(spec, simulator.traffic)).run(spec)
    return replace(short, stable=False).at_best("fail")


def _with_unlimited_memory(simulator: Simulator, spec: FleetSpec) -> Outcome | None:
    if all(pool.blocks >= UNLIMITED for pool in spec.pools):
        return None
    pools = tuple(replace(pool, blocks=UNLIMITED, swap=None) for pool in spec.pools)
    return _outcome(simulator, replace(spec, pools=pools))


def _mostly_waits(outcome: Outcome) -> bool:
    """Whether the slowest 5% of requests lose more time, beside the fastest, before their first token than after it."""
    measurement = outcome.measurement
    ttft_ns, e2e_ns = (measurement.log.latency_ns(metric, measurement.rows) for metric in ("ttft", "e2e"))
    slowest = e2e_ns >= np.nanpercentile(e2e_ns, 95)
    return bool(2 * (ttft_ns[slowest].mean() - np.nanmin(ttft_ns)) > e2e_ns[slowest].mean() - np.nanmin(e2e_ns))


def no_plan(question: PlanQuestion, reason: str) -> PlanResult:
    return PlanResult(
        best=None,
        reason=reason,
        assumptions=tuple(assumptions(question.layouts[0], question)) if question.layouts else (),
        notes=(*question.notes, *question.simulator.traffic.trace.notes),
        scenario=question.scenario,
    )


def out_of_reach(layouts: Sequence[Layout], sizer: Sizer) -> str | None:
    """Say why no count of replicas can help, if that is so."""
    floors = {layout: sizer.trials.floor(layout.resolved.spec) for layout in layouts}
    if any(floor.in_reach for floor in floors.values()):
        return None
    # The best layout is the one that comes nearest on the limit that it misses most.
    layout = min(floors, key=lambda layout: binding_check(floors[layout].checks).share_of_limit)
    check = binding_check(floors[layout].checks)
    if isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        return _too_many_refused(layout, sizer.simulator.traffic, check.name)
    hardware = " + ".join(f"{pool.gpu} at {pool.parallelism}" for pool in layout.shape if pool.gpu)
    return (
        f"No number of replicas helps: the floor of {check.name} is "
        f"{format_ms(check.share_of_limit * check.limit_ms)}, against a limit of {format_ms(check.limit_ms)}. "
        f"That is with each request alone on {f'the best layout, {hardware}' if hardware else 'a replica'}."
    )


def _too_many_refused(layout: Layout, traffic: Traffic, limit_name: str) -> str:
    """Name the length limit that refuses them. It is the model's or the user's, never one that the search set."""
    longest, model = min(pool.max_model_len for pool in layout.resolved.spec.pools), layout.resolved.model
    share = float(np.mean(traffic.trace.prompt_tokens + traffic.trace.output_tokens > longest))
    allowed = math.ceil(110 * share + 0.5) / 100
    allowance = f", or plan for the others with --max-rejected {allowed:g}" if allowed < 1 else ""
    if model is not None and any(layout.gpu_names) and longest >= model.max_position_tokens:
        limit, remedy = f"{model.name}'s own context of {longest:,} tokens", "Choose a model with a longer one"
    else:
        limit, remedy = f"the length limit of {longest:,} tokens", "Raise --max-model-len or leave it out"
    return (
        f"No number of replicas helps: {share:.1%} of the requests exceed {limit}, too many for {limit_name} to hold. "
        f"{remedy}{allowance}."
    )


def over_quota(layouts: Sequence[Layout], sizer: Sizer) -> str | None:
    """Say what it would take, if only the quotas are in the way."""
    if all(tariff.quota is None for layout in layouts for tariff in layout.resolved.tariffs):
        return None
    originals = {layout.without_quotas(): layout for layout in layouts}
    if (fleet := Search(sizer).cheapest(list(originals))) is None:
        return None
    limited = SizedFleet(originals[fleet.layout], fleet.counts)
    where = f" in {region}" if (region := limited.layout.resolved.scenario.cost.region) else ""
    needs = [
        f"{gpus:,} x {tariff.gpu}{where}, against a quota of {tariff.quota:,}"
        for tariff, gpus in limited.paid_gpus.items()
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


def why_layout(shown: Sequence[tuple[SizedFleet, Candidate]], layouts: Sequence[Layout], sizer: Sizer) -> str | None:
    """Set the best fleet, which is shown first, against the next best on its GPUs: one of another style, if any."""
    (best, lead), *others = shown
    own = best.layout
    if len({layout.shape for layout in layouts if layout.gpu_names == own.gpu_names}) < 2 or not all(own.gpu_names):
        return None
    rivals = [
        (fleet, candidate)
        for fleet, candidate in others
        if candidate.verdict == "pass" and fleet.layout.gpu_names == own.gpu_names and fleet.layout.shape != own.shape
    ]
    kv_tokens, batch = _per_gpu(lead.result)
    figures = f"Per GPU it holds {kv_tokens} KV tokens and decodes {batch} request{'s' * (batch != '1')} at once"
    if not rivals:
        # After a search on a stand-in, few rivals are shown.
        return f"{figures}{'' if sizer.simulator.stands_in else ', and no other layout came near its cost'}."
    rival, candidate = min(
        rivals,
        key=lambda each: (
            each[0].cost < best.cost,
            style_of(each[0].layout.shape) != rival_style(own.shape),
            each[0].cost,
        ),
    )
    name = " + ".join(f"{pool.role} {pool.parallelism}".removeprefix("colocated ") for pool in rival.layout.shape)
    against = " and ".join(_per_gpu(candidate.result))
    return f"{figures}, against {against} for {name}, which {_why_behind(rival, best, sizer)}."


def _per_gpu(result: ReplayResult) -> tuple[str, str]:
    """Word the KV tokens and, by Little's law, the requests in the batch, for each GPU of the pool that decodes."""
    pool = next(pool for role, pool in result.pools.items() if role != "prefill")
    batch = (result.throughput.output_tokens_per_s or 0) * (result.tpot_ms.mean or 0) / 1e3 / pool.gpus
    return f"{(pool.kv_tokens or 0) * pool.dp // pool.gpus_per_replica:,}", f"{float(f'{batch:.2g}'):,g}"


def _why_behind(rival: SizedFleet, best: SizedFleet, sizer: Sizer) -> str:
    if rival.cost < best.cost:
        return "is cheaper only as simulated"
    if rival.cost == best.cost:
        return "costs the same"
    takes = f"takes {format_count(rival.gpus, 'GPU')}"
    # It is made smaller, in the pool that can best bear it, until it costs no more.
    while rival.cost > best.cost and not rival.layout.fixed and (smaller := rival.with_one_fewer()):
        share = best.cost / rival.cost
        scaled = SizedFleet(rival.layout, tuple(math.ceil(count * share) for count in rival.counts))
        rival = scaled if scaled != rival else min(smaller, key=lambda fleet: sizer.trial(fleet).share_of_limit)
    if rival.cost > best.cost or sizer.trial(rival).passes:
        return takes
    return f"{takes}, and on {rival.gpus:,} misses through {cause_in_words(diagnose(sizer.trials.loads, rival.spec))}"


def gpus_without_fleet(layouts: Sequence[Layout], candidates: Sequence[Candidate]) -> Iterator[str]:
    shown = {candidate.gpu for candidate in candidates if candidate.verdict == "pass"}
    searched = dict.fromkeys(layout.gpu_names[0] for layout in layouts if len(layout.gpu_names) == 1)
    if len(searched) > 1 and (missing := [gpu for gpu in searched if gpu not in shown]):
        yield f"No fleet in this search passes on {', '.join(missing)}."


def plan_warnings(best: Candidate) -> Iterator[str]:
    yield from best.result.warnings
    yield from launch_warnings(best.result, best.launch)
    yield from missing_limit_warnings(best.result)


def missing_limit_warnings(result: ReplayResult) -> Iterator[str]:
    limited = {check.metric for check in result.limits}
    if "ttft" not in limited:
        yield "TTFT has no limit, so the plan does nothing to keep it low."
    if not limited & {"tpot", "itl"}:
        yield "TPOT has no limit, so the plan does nothing to keep it low."


def sample_warning(sampled: int, requests: int, load: float, *, has_own_headroom: bool) -> str:
    """Warn that the search ran on a sample, which at `load` was as hard as the whole trace."""
    unlike = "" if load == 1 else f", which took {load:g}x its load to be as hard as the whole"
    figures = (
        "size and headroom come from the whole trace"
        if has_own_headroom
        else "size comes from the whole trace, and its headroom from a larger sample"
    )
    return (
        f"Layouts were compared on a sample of {sampled:,} requests{unlike}, so another may be cheaper. "
        f"This fleet's {figures}. --sample-above {requests} searches on all of it."
    )


def not_replayed(fleet: SizedFleet) -> str:
    return f"On the sample, a kind with few measurements cost less, though not at its slow end: {_described(fleet)}."


def size_and_cost(fleet: SizedFleet) -> str:
    gpus = " and ".join(filter(None, fleet.layout.gpu_names))
    size = f"{fleet.gpus:,} x {gpus}" if gpus else format_count(fleet.gpus, "GPU")
    return size + (f" at ${fleet.cost:,.2f} an hour" if fleet.layout.resolved.cost_per_hour else "")


def unfinished(best: SizedFleet, scenario: Scenario, *, is_replayed: bool) -> str:
    """Word the best fleet of a search that was interrupted. `scenario` replays it."""
    evidence = "It passed a full replay" if is_replayed else "It has passed only a trial, and may miss in a full replay"
    return (
        f"The search is unfinished, so a cheaper fleet may pass. The best so far is {_described(best)}. "
        f"{evidence}: fleetfit replay {shlex.join(as_flags(flatten(scenario)))}"
    )


def unfinished_savings(best: Candidate) -> str:
    cost = f" at ${best.cost_per_hour:,.2f} an hour" if best.cost_per_hour else ""
    return (
        f"The look for savings is unfinished (--no-savings leaves it out). The best fleet is "
        f"{format_count(best.gpus, 'GPU')}{cost}. It passed a full replay: fleetfit replay {shlex.join(best.flags)}"
    )


def _described(fleet: SizedFleet) -> str:
    pools = (f"{fleet.replicas[pool.role]:,} {pool.role} ({pool.parallelism})" for pool in fleet.layout.shape)
    return f"{size_and_cost(fleet)}, as {' + '.join(pools)}"


def assumptions(chosen: Layout, question: PlanQuestion) -> Iterator[str]:
    resolved, layouts, traffic = chosen.resolved, question.layouts, question.simulator.traffic
    prices = {pool.gpu.name: pool.gpu.price_per_hour for pool in resolved.pools if pool.gpu}
    searched = {(pool.gpu, pool.parallelism) for layout in layouts for pool in layout.shape}
    if traffic.steady or traffic.without_end():
        yield "a load that lasts (--one-off)"
    if any(tariff.reserved and tariff.reserved == tariff.steady_rate for tariff in resolved.tariffs):
        yield "reserved rates for GPUs that run all the time"
    if prices and resolved.tariffs[0].is_indicative:
        listed = ", ".join(f"{gpu} ${price:.2f}/h" for gpu, price in prices.items() if price)
        yield f"indicative prices, {listed} (--gpu-price)" if listed else "no price (--gpu-price)"
    elif resolved.scenario.hardware.gpu_price and len({gpu for gpu, _ in searched}) > 1:
        yield "the one --gpu-price for every GPU type"
    if resolved.calibrated and len(searched) == 1:
        yield "the profile's GPU and tensor parallelism (--gpu, --tp)"
    disaggregated = [layout for layout in layouts if layout.is_disaggregated]
    if len(disaggregated) == len(layouts):
        yield "split pools only, as the settings ask"
    if disaggregated:
        # A colocated fleet has no link, but it was set against disaggregated ones on its GPUs.
        rivals = [layout for layout in disaggregated if layout.gpu_names == chosen.gpu_names] or disaggregated
        linked = [chosen] if chosen.is_disaggregated else rivals
        links = dict.fromkeys(str(layout.resolved.scenario.fleet.kv_transfer) for layout in linked)
        yield f"KV link {' or '.join(links)} (--kv-transfer)"
    if lowered := [pool.spec.max_model_len for pool in resolved.pools if pool.length_lowered]:
        yield f"no request over {min(lowered):,} tokens (--max-model-len, lowered to fit the KV cache)"
    if prices:
        yield f"{resolved.prefill_pool.server.engine} defaults (--engine)"
    rate = traffic.workload.prefix_hit_rate
    if not resolved.spec.prefill_pool.prefix_caching or not traffic.sample.tells_of_reuse:
        yield "no prefix reuse"
    elif traffic.sample.prefixes is None:
        yield "the log's own cache hits" if rate is None else f"{rate:.0%} of every prompt cached (--prefix-hit-rate)"
