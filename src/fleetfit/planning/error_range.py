"""The GPUs that a fleet needs at either end of the step-time model's error."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import call

from fleetfit.execution import run_each
from fleetfit.planning.searching.layouts import LEAST_SAVING, Fleet, Layout
from fleetfit.planning.searching.search import Search
from fleetfit.planning.searching.sizing import Sizer
from fleetfit.planning.searching.trials import Trials
from fleetfit.scenario.languages.slo import Limit
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.simulator import Simulator


class GpuRanges:
    """TPOT shows how fast steps really are, so its error applies to every limit. TTFT may be worse than that alone."""

    def __init__(self, scenario: Scenario, simulator: Simulator) -> None:
        self._scenario = scenario
        self._simulator = simulator
        self._trials: dict[tuple[Limit, ...], Trials] = {}

    def of(self, fleet: Fleet, headroom: float | None, fallbacks: Sequence[Layout]) -> tuple[int | None, int | None]:
        """`fallbacks` are searched if the fleet's own layout cannot pass at any size. None: nothing passes."""
        error = fleet.layout.setup.model_error
        if error is None:
            return fleet.gpus, fleet.gpus
        limits = self._simulator.target.limits
        ttft_limits = tuple(limit for limit in limits if limit.metric == "ttft")
        factors = (error.tpot.low, error.tpot.high)
        ends = (partial(self._gpus, fleet, limits, factor, headroom, fallbacks) for factor in factors)
        low, high = run_each(call, ends, "ends of the GPU range")
        if high and ttft_limits and error.ttft.high > error.tpot.high:
            for_ttft = self._gpus(fleet, ttft_limits, error.ttft.high, headroom, fallbacks)
            high = for_ttft and max(high, for_ttft)
        return low and min(low, fleet.gpus), high and max(high, fleet.gpus)

    def _gpus(
        self,
        fleet: Fleet,
        limits: tuple[Limit, ...],
        factor: float,
        headroom: float | None,
        fallbacks: Sequence[Layout],
    ) -> int | None:
        min_headroom = self._scenario.slo.min_headroom
        if limits not in self._trials:
            target = replace(self._simulator.target, limits=limits)
            self._trials[limits] = Trials(replace(self._simulator, target=target), min_headroom)
        sizer = Sizer(self._trials[limits], self._scenario.fleet.max_gpus)
        found = sizer.rescaled(
            Fleet(fleet.layout.at_speed(factor), fleet.counts), factor * min_headroom / (headroom or 1)
        )
        if found and fallbacks and found.layout.is_split:
            # For the winner it is worth sizing each pool on its own.
            found = sizer.cheapest(found.layout, found.cost - LEAST_SAVING) or found
        found = found or Search([layout.at_speed(factor) for layout in fallbacks], sizer).cheapest()
        return found.gpus if found else None
