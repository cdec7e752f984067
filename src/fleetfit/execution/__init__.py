"""Runs independent simulations in this process, a pool of processes, any `Executor` or a Dask cluster."""

from fleetfit.execution.batch import run_each, spreading

__all__ = ["run_each", "spreading"]
