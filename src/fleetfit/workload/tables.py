"""Where `calibration.live` looks for `quoted`."""

from fleetfit.text import quoted

__all__ = ["quoted"]
