"""Measurements of real servers, read from whichever tool wrote them."""

from pathlib import Path

from fleetfit.calibration.formats import read_any
from fleetfit.calibration.formats.measured import LoadPoint, Measured, RequestRun
from fleetfit.scenario.settings import TraceReading

__all__ = ["LoadPoint", "Measured", "RequestRun", "read_measurements"]


def read_measurements(path: str | Path, settings: TraceReading | None = None) -> list[Measured]:
    """Everything that a file measured: at least one item. The format is found from the content.

    Bad input raises `InputError`. What was assumed or left out is in each item's `notes`.
    """
    return read_any(str(path), settings)
