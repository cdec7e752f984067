"""Requests in, timestamps out. No I/O, no global state, and no import from the rest of fleetfit."""

from fleetfit.engine import fleet
from fleetfit.engine.fleet import Engine
from fleetfit.engine.request import REASON_NAMES, STATUS_NAMES
from fleetfit.engine.spec import (
    UNLIMITED,
    DraftSpec,
    FleetSpec,
    GatewaySpec,
    HostCacheSpec,
    HybridSpec,
    LinkSpec,
    PoolSpec,
    RetrySpec,
    Role,
    RouterSpec,
    ScalingSpec,
    StepCost,
    SwapSpec,
    TrackingSpec,
)

COMPILED = not str(fleet.__file__).endswith(".py")

__all__ = [
    "COMPILED",
    "REASON_NAMES",
    "STATUS_NAMES",
    "UNLIMITED",
    "DraftSpec",
    "Engine",
    "FleetSpec",
    "GatewaySpec",
    "HostCacheSpec",
    "HybridSpec",
    "LinkSpec",
    "PoolSpec",
    "RetrySpec",
    "Role",
    "RouterSpec",
    "ScalingSpec",
    "StepCost",
    "SwapSpec",
    "TrackingSpec",
]
