"""What a scenario takes from its profile, and then from the bundled default."""

from fleetfit.scenario.loading import with_defaults
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.profile_use import with_profile
from fleetfit.simulation.traffic import for_the_long_run


def completed(scenario: Scenario, *, planning: bool) -> tuple[Scenario, list[str]]:
    """With notes on what was filled in. A plan's generated traffic becomes the lasting load that it stands for."""
    scenario, notes = with_defaults(with_profile(scenario), planning=planning)
    return for_the_long_run(scenario) if planning else scenario, notes
