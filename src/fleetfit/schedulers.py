"""Schedulers that form the batch, to run and to copy. They use only what docs/python.md describes.

Each follows the main idea of a paper, and is not its authors' code.
"""

from bisect import bisect_right
from functools import partial
from random import Random

from fleetfit.policy import LiveRequest, Step


class FCFS:
    """vLLM's scheduler. It gives the same results as the built-in `fcfs`, request by request."""

    only_on_change = True

    def schedule(self, step: Step) -> None:
        while step.free_blocks < 0 or not all(map(step.can_schedule, step.prefilling)):
            step.preempt(step.running[-1])
        for request in step.prefilling:
            step.schedule(request)
        for request in step.waiting:
            if step.has_preempted or not step.can_schedule(request):
                break
            step.schedule(request)


class Sarathi:
    """Sizes each prefill chunk so that the step keeps to the TPOT budget of those that are decoding.

    After Agrawal et al., Sarathi-Serve (arXiv:2403.02310), whose budget is a number of tokens found beforehand.
    The budget here is `tpot_s`, or else the tightest limit on TPOT or ITL among the decoding requests, or else 50 ms.
    """

    only_on_change = True

    def __init__(self, tpot_s: float | None = None) -> None:
        self.tpot_s = tpot_s

    def schedule(self, step: Step) -> None:
        while step.free_blocks < 0 or not all(map(step.can_schedule, step.prefilling)):
            step.preempt(step.running[-1])
        queue = step.prefilling + ([] if step.has_preempted else step.waiting)
        if not queue:
            return
        budget_s = min((self._budget_s(request) for request in step.running if request.is_decoding), default=None)
        for request in queue:
            tokens = min(request.num_tokens, step.token_budget)
            if tokens and budget_s and not request.is_decoding and step.predict_s(request, tokens) > budget_s:
                tokens = bisect_right(range(1, tokens), budget_s, key=partial(step.predict_s, request))
            if tokens == 0 or not step.can_schedule(request, tokens):
                break
            step.schedule(request, tokens)
            if not request.is_decoding and request.num_computed_tokens < request.num_tokens:
                break

    def _budget_s(self, request: LiveRequest) -> float:
        return self.tpot_s or request.tpot_limit_s or 0.05


class Andes:
    """Serves the readers who are about to run out of text, at the cost of those who have plenty left to read.

    After Liu et al., Andes (arXiv:2404.16283). A reader wants the first token within `ttft_s`, and then reads
    `tokens_per_s`. A request's lead is the time until its reader needs a token that has not been made yet.
    """

    only_on_change = True

    def __init__(self, tokens_per_s: float = 5.0, ttft_s: float = 1.0, horizon_s: float = 2.0) -> None:
        self.tokens_per_s, self.ttft_s, self.horizon_s = tokens_per_s, ttft_s, horizon_s

    def schedule(self, step: Step) -> None:
        while step.free_blocks < 0 or not all(map(step.can_schedule, step.prefilling)):
            step.preempt(max(step.running, key=self._due_s))
        for request in step.prefilling + sorted(step.waiting, key=partial(self._order, step.now_s)):
            if step.token_budget > 0 and self._due_s(request) < step.now_s + self.horizon_s:
                self._make_room(step, request)
            if not step.can_schedule(request):
                break
            step.schedule(request)
        if step.waiting and step.running:
            # Leads change as time passes, with nothing else to set off a call.
            step.wake_at(step.now_s + self.horizon_s / 8)

    def _due_s(self, request: LiveRequest) -> float:
        start_s = max(request.arrival_s + self.ttft_s, request.first_token_s or 0)
        return start_s + request.num_output_tokens / self.tokens_per_s

    def _order(self, now_s: float, request: LiveRequest) -> tuple[bool, float, float]:
        """Those that hold blocks go first, and then those that save the most waiting for each token of KV."""
        saved_s = max(now_s + self.horizon_s - self._due_s(request), 0)
        return request.num_blocks == 0, -saved_s / request.num_tokens, self._due_s(request)

    def _make_room(self, step: Step, request: LiveRequest) -> None:
        while step.free_slots == 0 or step.free_blocks < step.blocks_needed(request):
            victim = max(step.running, key=self._due_s, default=request)
            # With less lead than this, it would soon have to come back.
            if self._due_s(victim) < step.now_s + 2 * self.horizon_s:
                return
            step.preempt(victim)


class ShortestPredicted:
    """Admits the request with the shortest predicted output first, and preempts the one with the longest.

    After Qiu et al., "Efficient Interactive LLM Serving with Proxy Model-based Sequence Length Prediction". A
    prediction is the true length times a log-normal error: at a `sigma` of 0.7, two in three are within a factor of 2.
    """

    only_on_change = True

    def __init__(self, sigma: float = 0.7, seed: int = 0) -> None:
        self.sigma, self.seed = sigma, seed

    def schedule(self, step: Step) -> None:
        while step.free_blocks < 0 or not all(map(step.can_schedule, step.prefilling)):
            step.preempt(max(step.running, key=self._predicted_tokens))
        for request in step.prefilling:
            step.schedule(request)
        while step.free_slots > 0 and not step.has_preempted and (waiting := step.waiting):
            # One that holds its blocks already is at the front, and goes first.
            request = waiting[0] if waiting[0].num_blocks else min(waiting, key=self._predicted_tokens)
            if not step.can_schedule(request):
                break
            step.schedule(request)

    def _predicted_tokens(self, request: LiveRequest) -> float:
        if "prediction" not in vars(request):
            # Seeded by its number, a request has the same error on any replica and in any fleet.
            error = Random(f"{self.seed} {request.number}").lognormvariate(0, self.sigma)
            vars(request)["prediction"] = request.oracle_output_tokens * error
        return float(vars(request)["prediction"])
