"""What routers go by: the requests on a replica that a client is waiting for."""

from typing import final

from mypy_extensions import i64

from fleetfit.engine.request import Request


@final
class Load:
    def __init__(self) -> None:
        self.requests: i64 = 0
        self.prompt_tokens: i64 = 0
        self.unprefilled_tokens: i64 = 0
        self.pending_tokens: i64 = 0
        # Since the fleet last looked.
        self.has_fallen = False

    def add(self, request: Request) -> None:
        self.requests += 1
        self.prompt_tokens += request.prompt_tokens
        if not request.prefilled:
            self.unprefilled_tokens += request.prompt_tokens
            self.pending_tokens += request.pending_tokens

    def drop_prefill(self, request: Request) -> None:
        self.unprefilled_tokens -= request.prompt_tokens
        self.pending_tokens -= request.pending_tokens
        self.has_fallen = True

    def drop(self, request: Request) -> None:
        self.requests -= 1
        self.prompt_tokens -= request.prompt_tokens
        self.has_fallen = True
