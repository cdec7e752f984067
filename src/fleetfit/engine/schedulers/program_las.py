"""The request whose session has had the least service."""

from mypy_extensions import i64

from fleetfit.engine.request import Request
from fleetfit.engine.schedulers.base import Scheduler


class ProgramLeastAttained(Scheduler):
    def rank(self, request: Request) -> i64:
        return request.attained_ns
