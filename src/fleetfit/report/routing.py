"""What a plan says of its router, where requests share prefixes."""

from collections.abc import Iterator

from fleetfit.planning.results import Candidate, PlanResult
from fleetfit.report import phrases
from fleetfit.scenario.languages.policy_names import CACHE_AWARE_ROUTERS
from fleetfit.units import format_count


def routing_lines(plan: PlanResult) -> Iterator[str]:
    fleets = [other for other in plan.candidates if other.role in ("best", "other-router")]
    if len(fleets) < 2:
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
