"""What the fleet looked like over time. It exists only in runs that ask for it."""

from typing import final

from mypy_extensions import i64

from fleetfit.engine.replica import Replica
from fleetfit.engine.request import Request
from fleetfit.engine.spec import FleetSpec


@final
class Timeline:
    def __init__(self, spec: FleetSpec) -> None:
        self.spec = spec

    def observe(self, replica: Replica, now_ns: i64) -> None:
        """The replica has planned, been given a request, or is about to hand out the tokens of its jump."""

    def observe_queues(self, entry_queue: i64, decode_queue: i64, now_ns: i64) -> None:
        """The requests that wait for a router, after each instant."""

    def record(self, request: Request) -> None:
        """The request has ended."""
