"""The public measurements as rows that can be simulated under any constants."""

import math
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from annotate_tables import annotate

from fleetfit import InputError
from fleetfit.calibration.case import Case, ConstantsFor, load_figures
from fleetfit.calibration.formats import read_measurements
from fleetfit.calibration.measurements import LoadPoint
from fleetfit.calibration.scenarios import uncalibrated_scenario_of
from fleetfit.engine import FleetSpec
from fleetfit.hardware import load_model
from fleetfit.scenario.settings import Scenario
from fleetfit.simulation.fleet import Fleet
from fleetfit.workload.trace import Floats

DEFAULT_DATA = Path(__file__).parents[2] / "shared" / "data"
# TPOT and TTFT are means, or medians where a source has no mean. The median TTFT beside a mean tells of a slow start.
METRICS = ("tpot", "ttft", "median_ttft")
# That edition has 12% more bandwidth than the catalogue's, so these rows can only understate how slow it is.
_HARMLESS_CAUTIONS = ("", "RTX PRO 6000 edition is Workstation or not stated", "work-in-progress run")
_DOUBTED_SOURCE = "inferencex-experimental"
_DEPLOYMENT_SETTINGS = ("hardware.model", "hardware.gpu", "hardware.tp", "fleet.prefill_tp", "fleet.decode_tp")
_DEPLOYMENT_TAGS = ("ep", "dp", "prefill_dp", "decode_dp", "dtype", "engine", "version")


@dataclass(frozen=True, eq=False)
class Row:
    load: LoadPoint
    table: str
    line: int

    @property
    def group(self) -> str:
        return self.load.tags["group"]

    @property
    def is_doubted(self) -> bool:
        """Whether its source doubts the run, or does not know what ran. Such a row is scored, but not fitted."""
        tags = self.load.tags
        return tags["source"] == _DOUBTED_SOURCE or tags.get("caution", "") not in _HARMLESS_CAUTIONS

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
    def series(self) -> Hashable:
        """The rows of one series have the same source, engine, pair and precision, and are all colocated or not."""
        tags = self.load.tags
        return self.pair, tags["source"], tags["engine"], tags.get("dtype"), "fleet.decode" in self.load.settings

    @cached_property
    def figures(self) -> dict[str, int]:
        """Where each of `METRICS` is, among those of its case."""
        names = (
            figure.metric if figure.is_primary else f"median_{figure.metric}" * (figure.statistic == "p50")
            for figure in load_figures(self.load)
        )
        return {name: index for index, name in enumerate(names) if name in METRICS}

    @cached_property
    def measured_ms(self) -> Floats:
        return self.leading(np.array([figure.measured_ms for figure in load_figures(self.load)]))

    @cached_property
    def resolved(self) -> tuple[Case, Fleet] | None:
        """It is None if `validate` refuses the row."""
        try:
            case = Case(self.load, uncalibrated_scenario_of(self.load, Scenario())[0])
            return case, case.resolve(None)[0]
        except InputError:
            return None

    def leading(self, values: Floats) -> Floats:
        """Picks `METRICS` from a value for each figure. One that was not measured is NaN."""
        return np.array([values[self.figures[metric]] if metric in self.figures else math.nan for metric in METRICS])

    def spec(self, constants: ConstantsFor) -> FleetSpec:
        assert self.resolved
        case, fleet = self.resolved
        return case.with_constants(fleet, constants)

    def predict(self, constants: ConstantsFor) -> Floats:
        """`METRICS` in ms, as `validate` predicts them but under these constants. They are NaN if it refuses."""
        try:
            if self.resolved:
                case, fleet = self.resolved
                return self.leading(case.predict(self.spec(constants), assumed=case.assumptions(fleet, constants)))
        except InputError:
            pass
        return np.full(len(METRICS), math.nan)


def read_rows(data: Path) -> list[Row]:
    """Every row of both tables, with the notes of their sources written in."""
    with tempfile.TemporaryDirectory() as folder:
        return [
            Row(load, table.name, int(load.origin.split()[-1]))
            for table in annotate(data, Path(folder))
            for load in read_measurements(table)
            if isinstance(load, LoadPoint)
        ]
