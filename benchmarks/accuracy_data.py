"""The public measurements as cases, read as their own notes say."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fleetfit import InputError
from fleetfit.analysis.samples import Floats
from fleetfit.calibration.case import Case
from fleetfit.calibration.figures import load_figures
from fleetfit.calibration.measurements import LoadPoint, read_measurements
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.hardware import CostConstants, load_model
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.resolving.fleet_setup import at_speed

DEFAULT_DATA = Path(__file__).parents[2] / "shared" / "data"
# This source's runs draw each length uniformly from 0.8 to 1 of the nominal one, which its rows do not say.
_SPREAD_SOURCE, _SHORTEST_SHARE = "aiconfigurator-dump", 0.8
_SKETCH_REQUESTS = 1_280
_DEPLOYMENT_SETTINGS = ("hardware.model", "hardware.gpu", "hardware.tp", "fleet.prefill_tp", "fleet.decode_tp")
_DEPLOYMENT_TAGS = ("ep", "dtype", "engine", "version")


@dataclass(frozen=True, eq=False)
class Row:
    load: LoadPoint

    @property
    def group(self) -> str:
        return self.load.tags["group"]

    @cached_property
    def deployment(self) -> tuple[str, ...]:
        settings = (str(self.load.settings.get(key, "")) for key in _DEPLOYMENT_SETTINGS)
        return self.load.tags["source"], *settings, *(self.load.tags.get(name, "") for name in _DEPLOYMENT_TAGS)

    @cached_property
    def pair(self) -> tuple[int, str]:
        """Model and GPU. A model is known by its size, so that its fine-tunes and quantised copies go with it."""
        settings = self.load.settings
        return round(load_model(settings["hardware.model"]).parameters, -9), settings.get("hardware.gpu", "")

    @cached_property
    def case(self) -> Case | None:
        try:
            return Case(self.load, scenario_of(self.load, Scenario())[0])
        except InputError:
            return None

    def predict(self, constants: CostConstants, factor: float = 1, *, sketch: bool = False) -> Floats:
        """Each figure in ms, or NaN if the row cannot be simulated as it is stated."""
        try:
            if self.case:
                fleet = self.case.fleet(None, constants)
                return self.case.predict(
                    fleet if factor == 1 else at_speed(fleet, factor), _SKETCH_REQUESTS if sketch else None
                )
        except InputError:
            pass
        return np.full(len(load_figures(self.load)), math.nan)


def read_rows(data: Path, *, as_written: bool = False) -> list[Row]:
    loads = read_measurements(data / "sweeps.csv")
    return [Row(load if as_written else _with_spread(load)) for load in loads if isinstance(load, LoadPoint)]


def _with_spread(load: LoadPoint) -> LoadPoint:
    if load.tags["source"] != _SPREAD_SOURCE:
        return load
    nominal = {key: int(load.settings[key]) for key in ("workload.prompt_tokens", "workload.output_tokens")}
    spread = {key: f"{int(_SHORTEST_SHARE * length)}..{length}" for key, length in nominal.items()}
    return replace(load, settings=load.settings | spread)
