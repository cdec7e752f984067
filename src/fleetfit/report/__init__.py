"""Results, as a person reads them in a terminal."""

from fleetfit.calibration.results import CalibrationResult, ValidationResult
from fleetfit.planning.compare import CompareResult
from fleetfit.planning.regions.results import RegionsResult
from fleetfit.planning.results import PlanResult
from fleetfit.planning.sweep import SweepResult
from fleetfit.report.calibration import show_calibration, show_validation
from fleetfit.report.compare import show_comparison
from fleetfit.report.page import Page
from fleetfit.report.plan import show_plan
from fleetfit.report.regions import show_regions
from fleetfit.report.replay import show_replay
from fleetfit.report.sweep import show_sweep
from fleetfit.report.traffic import show_traffic
from fleetfit.simulation.results import InspectResult, ReplayResult, Result


def show(result: Result, *, ticks: bool = False) -> None:
    page = Page()
    match result:
        case PlanResult():
            show_plan(page, result)
        case ReplayResult():
            show_replay(page, result)
        case SweepResult():
            show_sweep(page, result)
        case CompareResult():
            show_comparison(page, result, ticks=ticks)
        case RegionsResult():
            show_regions(page, result)
        case InspectResult():
            show_traffic(page, result)
        case CalibrationResult():
            show_calibration(page, result)
        case ValidationResult():
            show_validation(page, result)
