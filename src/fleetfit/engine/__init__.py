"""The simulator: requests go in and timestamps come out. It has no I/O, no global state and no import from the rest.

Read `loop`, `replica`, `scheduler`, `decode_batch` and `step_time` first, in that order. They are the core, and
follow vLLM's V1 engine in its words. The other modules are what the core calls, or plug into it:

- `request`, `spec` and `heaps` are the data that all of them share.
- `clients`, `gateway`, `pool` and `routers` take a request to a replica. `autoscaler` adds and removes replicas.
- `kv_cache` and `kv_transfer` hold and move the KV.
- `servers`, `hybrid` (with `block_pool`) and `user_scheduler` are other schedulers.
- `data_parallel` and `pipeline` are replicas with several ranks or stages.
- `queue_order`, `policies` and `swapping` are what a scheduler is given.
- `metrics` and `timeline` record what happened.

mypyc compiles all but `spec` and `training`; docs/contributing.md has the rules that this imposes.
"""

from fleetfit.engine import loop
from fleetfit.engine.loop import Engine
from fleetfit.engine.request import REASON_NAMES, STATUS_NAMES
from fleetfit.engine.spec import UNLIMITED, FleetSpec, LinkSpec, PoolSpec, Role, StepCost

COMPILED = not str(loop.__file__).endswith(".py")

__all__ = [
    "COMPILED",
    "REASON_NAMES",
    "STATUS_NAMES",
    "UNLIMITED",
    "Engine",
    "FleetSpec",
    "LinkSpec",
    "PoolSpec",
    "Role",
    "StepCost",
]
