"""vLLM's rule: drop the KV, and compute it again later. The swapping rules extend it."""

from typing import Final

from mypy_extensions import i64

from fleetfit.engine.batching.roster import Roster
from fleetfit.engine.containers.min_tree import NEVER
from fleetfit.engine.request import Request


class Recompute:
    def __init__(self, roster: Roster) -> None:
        self.roster: Final = roster
        # Whether the hooks around a plan do anything.
        self.swaps = False
        # When the next copy ends or request returns.
        self.alarm_ns: i64 = NEVER
        self.swapped_out_tokens: i64 = 0
        self.swapped_in_tokens: i64 = 0

    def evict(self, request: Request, now_ns: i64) -> None:
        self.roster.take(request)
        request.preemptions += 1
        request.interrupt(now_ns)
        self.roster.discard_kv(request, now_ns)

    def finish_swaps(self, now_ns: i64) -> None:
        """At the start of a plan, let what has come back or gone out take effect."""

    def shed_excess(self, now_ns: i64) -> None:
        """Then, once abandoned requests have been dropped, end any overflow."""

    def forget(self, request: Request) -> None:
        """A request that is dropped gives up its host memory."""

    def can_page_in(self) -> bool:
        return False

    def page_in(self, request: Request, now_ns: i64) -> None:
        """The request has been taken from the waiting queue, and holds its blocks."""
        raise NotImplementedError

    def evict_ahead(self, now_ns: i64) -> bool:
        """After admission, make room that nobody needs yet. True if any request was evicted."""
        return False

    def stall_ns(self, now_ns: i64) -> i64:
        """How long the step just planned must wait for its memory."""
        return 0

    def steps_undisturbed(self, steps: i64) -> i64:
        """How many of these decode steps can run before this rule would act on their growth."""
        return steps
