"""Trace-replay simulator and capacity planner for LLM serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fleetfit.api import calibrate, compare, generate, inspect, plan, regions, replay, sweep, validate
    from fleetfit.calibration.results import CalibrationResult, ValidationResult
    from fleetfit.errors import InputError
    from fleetfit.planning.compare import CompareResult
    from fleetfit.planning.regions.plan import RegionsResult
    from fleetfit.planning.results import PerModelResult, PlanResult
    from fleetfit.planning.sweep import SweepResult
    from fleetfit.policy import BacklogView, LiveRequest, ReplicaView, RequestView, Step
    from fleetfit.scenario.settings import Scenario
    from fleetfit.simulation.results import InspectResult, ReplayResult

__all__ = [
    "BacklogView",
    "CalibrationResult",
    "CompareResult",
    "InputError",
    "InspectResult",
    "LiveRequest",
    "PerModelResult",
    "PlanResult",
    "RegionsResult",
    "ReplayResult",
    "ReplicaView",
    "RequestView",
    "Scenario",
    "Step",
    "SweepResult",
    "ValidationResult",
    "calibrate",
    "compare",
    "generate",
    "inspect",
    "plan",
    "regions",
    "replay",
    "sweep",
    "validate",
]

# Names load on first use, because importing NumPy is most of a short run.
_HOMES = {
    **dict.fromkeys(("BacklogView", "ReplicaView", "RequestView", "LiveRequest", "Step"), "policy"),
    "CalibrationResult": "calibration.results",
    "CompareResult": "planning.compare",
    "InputError": "errors",
    "InspectResult": "simulation.results",
    **dict.fromkeys(("PerModelResult", "PlanResult"), "planning.results"),
    "RegionsResult": "planning.regions.plan",
    "ReplayResult": "simulation.results",
    "Scenario": "scenario.settings",
    "SweepResult": "planning.sweep",
    "ValidationResult": "calibration.results",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fleetfit' has no attribute {name!r}")
    return getattr(import_module(f"fleetfit.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
