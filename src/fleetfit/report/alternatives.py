"""What a plan says of the fleets that it did not choose, in a terminal and on a page."""

import math
from collections.abc import Callable, Iterator

from fleetfit.analysis.verdicts import RejectionCheck
from fleetfit.planning.explain import cause_in_words
from fleetfit.planning.results import Candidate, PlanResult
from fleetfit.report import phrases
from fleetfit.scenario.parsing import CACHE_AWARE_ROUTERS
from fleetfit.units import format_count

WORTH_MEASURING = (
    "Those worth measuring cost less as simulated, but not at the slow end of their range, "
    "and few such fleets were measured. Calibrating one settles it."
)


def has_given_counts(plan: PlanResult) -> bool:
    """The search then kept to them, so a smaller fleet may pass too."""
    fleet = plan.scenario.fleet
    return bool(fleet.replicas or fleet.prefill or fleet.decode)


def best_of_other_gpus(plan: PlanResult) -> list[Candidate]:
    """A type's best fleet may be listed in another role, such as holding the worst five minutes."""
    roles = ("best", "best-of-gpu", "holds-worst-window")
    cheapest: dict[str | None, Candidate] = {}
    for other in sorted(plan.candidates, key=lambda other: (other.role != "best", other.cost_per_hour or 0)):
        if other.role in roles and (other.gpu or other.role == "best"):
            cheapest.setdefault(other.gpu, other)
    return [other for other in cheapest.values() if other.role != "best"]


def shortfall(candidate: Candidate, limit_name: Callable[[str], str] = str) -> str:
    """Why a candidate with a `cause` does not pass."""
    result = candidate.result
    check = result.binding_check()
    if candidate.cause == "no-spare":
        return "it has too few replicas for --spare"
    if not (result.stable or result.scenario.workload.one_off):
        what = "it cannot keep up"
    elif result.verdict == "pass":
        what = "it does not hold in the long run"
    elif check.verdict == "pass":
        what = (
            f"its headroom is {phrases.headroom(candidate)}{' with the spare gone' * bool(result.scenario.slo.spare)}"
        )
    elif isinstance(check, RejectionCheck) or check.share_of_limit == math.inf:
        what = f"it rejects {format_count(result.requests.rejected, 'request')}"
    else:
        doubt = ", too close to call" * (check.verdict == "marginal")
        what = f"{limit_name(check.name)} is {phrases.latency(check.share_of_limit * check.limit_ms)}{doubt}"
    return f"{what}. Cause: {cause_in_words(candidate.cause)}"


def worst_window_remedy(plan: PlanResult) -> str:
    """Where the best fleet misses in its worst five minutes."""
    steadier = next((other for other in plan.candidates if other.role == "holds-worst-window"), None)
    if steadier is None:
        return "no fleet in this search holds them"
    price = "" if steadier.cost_per_hour is None else f", {phrases.dollars(steadier.cost_per_hour)} an hour"
    return f"holding them takes {phrases.gpu_count(steadier.result)}, as {phrases.fleet(steadier.result)}{price}"


def routing_lines(plan: PlanResult) -> Iterator[str]:
    fleets = [other for other in plan.candidates if other.role in ("best", "other-router")]
    # One replica leaves a router no choice.
    if len(fleets) < 2 or all(fleet.replicas == 1 for fleet in fleets):
        return
    for fleet in fleets:
        takes = f"{phrases.gpu_count(fleet.result)}, with headroom {phrases.headroom(fleet)}"
        yield (
            f"Routed {fleet.router}, {fleet.result.prefix_hit_rate or 0:.1%} of prompt tokens are cached: "
            f"{takes if fleet.verdict == 'pass' else 'that misses the SLO'}."
        )
    aware = next((fleet for fleet in fleets if fleet.router in CACHE_AWARE_ROUTERS), None)
    blind = next((fleet for fleet in fleets if fleet.router == "round-robin"), None)
    if aware and blind and aware.verdict == blind.verdict == "pass":
        yield _saving(aware, blind)


def _saving(aware: Candidate, blind: Candidate) -> str:
    if aware.gpus >= blind.gpus:
        return f"Against round-robin, {aware.router} saves no GPU here."
    money = (blind.cost_per_month or 0) - (aware.cost_per_month or 0)
    price = f", {phrases.dollars(money)} a month" if money else ""
    return f"Against round-robin, {aware.router} saves {format_count(blind.gpus - aware.gpus, 'GPU')}{price}."
