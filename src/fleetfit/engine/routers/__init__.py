"""Ways to pick a replica, one a file."""

from collections.abc import Callable

from fleetfit.engine.routers.base import Members, Router
from fleetfit.engine.routers.kv_aware import KvAware
from fleetfit.engine.routers.least_loaded import LeastLoaded
from fleetfit.engine.routers.llm_d import LlmD
from fleetfit.engine.routers.power_of_two import PowerOfTwo
from fleetfit.engine.routers.round_robin import RoundRobin
from fleetfit.engine.routers.session_affinity import SessionAffinity
from fleetfit.engine.routers.shared_queue import SharedQueue
from fleetfit.engine.routers.user import UserRouter
from fleetfit.engine.spec import PoolSpec

ROUTERS: dict[str, Callable[[PoolSpec, Members], Router]] = {
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "shared-queue": SharedQueue,
    "power-of-two": PowerOfTwo,
    "session-affinity": SessionAffinity,
    "kv-aware": KvAware,
    "llm-d": LlmD,
    "user": UserRouter,
}
