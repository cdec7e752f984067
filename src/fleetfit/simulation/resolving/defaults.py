"""What a scenario takes from its profile, and then from the bundled default."""

from fleetfit.scenario.loading import with_defaults
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.profile_use import with_profile


def completed(scenario: Scenario, *, planning: bool) -> tuple[Scenario, list[str]]:
    """With notes on what was filled in."""
    return with_defaults(with_profile(scenario), planning=planning)
