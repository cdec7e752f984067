"""The public measurements as cases, read as their own notes say."""

import csv
import math
import tempfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from fleetfit import InputError
from fleetfit.analysis.intervals import Floats
from fleetfit.calibration.case import Case, load_figures
from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.measurements import LoadPoint
from fleetfit.calibration.scenarios import scenario_of
from fleetfit.hardware import CostConstants, load_gpu, load_model
from fleetfit.hardware.bias import Correction, FleetKind, gpu_family
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import at_speed

DEFAULT_DATA = Path(__file__).parents[2] / "shared" / "data"
# This source's runs draw each length uniformly from 0.8 to 1 of the nominal one, which its rows do not say.
_SPREAD_SOURCE, _SHORTEST_SHARE = "aiconfigurator-dump", 0.8
# This source's runs are so short that their start sets the mean TTFT, so the median stands for it.
_SHORT_RUNS_SOURCE = "cloudrift"
_SKETCH_REQUESTS = 1_280
_DEPLOYMENT_SETTINGS = ("hardware.model", "hardware.gpu", "hardware.tp", "fleet.prefill_tp", "fleet.decode_tp")
_DEPLOYMENT_TAGS = ("ep", "dtype", "engine", "version")
# That edition has 12% more bandwidth than the catalogue's, so these rows can only understate how slow it is.
_HARMLESS_CAUTIONS = ("", "RTX PRO 6000 edition is Workstation or not stated")
_PARALLELISM = ("dp", "pp", "prefill_dp", "decode_dp")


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

    @cached_property
    def kind(self) -> FleetKind:
        settings = self.load.settings
        has_experts = load_model(settings["hardware.model"]).experts is not None
        return FleetKind(gpu_family(load_gpu(settings["hardware.gpu"])), has_experts, "fleet.decode" in settings)

    def predict(
        self, constants: CostConstants, factor: float = 1, *, correction: Correction | None = None, sketch: bool = False
    ) -> Floats:
        """Each figure in ms, or NaN if the row cannot be simulated as it is stated."""
        try:
            if self.case:
                fleet = self.case.fleet_spec(None, constants)
                if correction:
                    pools = (replace(pool, cost=correction.applied_to(pool.cost)) for pool in fleet.pools)
                    fleet = replace(fleet, pools=tuple(pools))
                return self.case.predict(
                    fleet if factor == 1 else at_speed(fleet, factor), _SKETCH_REQUESTS if sketch else None
                )
        except InputError:
            pass
        return np.full(len(load_figures(self.load)), math.nan)


def read_rows(data: Path, *, as_written: bool = False) -> list[Row]:
    loads = read_measurements(data / "sweeps.csv")
    return [Row(load if as_written else _with_spread(load)) for load in loads if isinstance(load, LoadPoint)]


def read_more_rows(data: Path) -> list[Row]:
    """The rows of sweeps_more.csv with neither ranks, stages, drafts nor routers, that their source does not doubt."""
    with (data / "sweeps_more.csv").open(newline="") as file:
        records = [
            _with_local_hardware(record, data) for record in csv.DictReader(file) if _is_plain_and_undoubted(record)
        ]
    usable = [_without_start(record) for record in records if _loads(record["model"], record["gpu"])]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sweeps_more.csv")
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(usable[0]))
            writer.writeheader()
            writer.writerows(usable)
        return [Row(load) for load in read_measurements(path) if isinstance(load, LoadPoint)]


def read_undoubted_rows(data: Path) -> list[Row]:
    """The rows of sweeps_more.csv that their source does not doubt, in any layout."""
    loads = (load for load in read_measurements(data / "sweeps_more.csv") if isinstance(load, LoadPoint))
    return [Row(load) for load in loads if load.tags.get("caution", "") in _HARMLESS_CAUTIONS]


def _is_plain_and_undoubted(record: dict[str, str]) -> bool:
    is_plain = all(record[name] in ("", "1") for name in _PARALLELISM) and record["speculative"] in ("", "none")
    # A sweep of routers ran on one warm cache, so its rows depend on each other.
    return is_plain and not record["routing"] and record["caution"] in _HARMLESS_CAUTIONS


def _with_local_hardware(record: dict[str, str], data: Path) -> dict[str, str]:
    model = data / "models_more" / record["model"].rpartition("/")[2]
    return record | {"model": str(model)} if model.exists() else record


def _without_start(record: dict[str, str]) -> dict[str, str]:
    return record | {"ttft_mean_ms": ""} if record["source"] == _SHORT_RUNS_SOURCE and record["ttft_p50_ms"] else record


@cache
def _loads(model: str, gpu: str) -> bool:
    try:
        load_gpu(gpu)
        load_model(model)
    except InputError:
        return False
    return True


def _with_spread(load: LoadPoint) -> LoadPoint:
    if load.tags["source"] != _SPREAD_SOURCE:
        return load
    nominal = {key: int(load.settings[key]) for key in ("workload.prompt_tokens", "workload.output_tokens")}
    spread = {key: f"{int(_SHORTEST_SHARE * length)}..{length}" for key, length in nominal.items()}
    return replace(load, settings=load.settings | spread)
