"""Keeps a run as our table of requests."""

from pathlib import Path

from fleetfit.calibration.formats.measured import RequestRun
from fleetfit.workload import write_trace


def write_run(run: RequestRun, path: str | Path) -> None:
    """The file appears whole or not at all, and is both a measurement and a trace."""
    write_trace(run.trace, path, {"ttft_ms": run.ttft_ms, "e2e_ms": run.e2e_ms})
