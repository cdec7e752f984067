"""What the engine asks of a policy that is not compiled into it. Policies see plain values, and no output length."""

from typing import Protocol

from fleetfit.engine.request import Request

# index, arrival_ns, prompt_tokens, priority, class_index, tenant, session, attained_ns, attempts
RequestFacts = tuple[int, int, int, int, int, int, int, int, int]
# index, load, queue, unprefilled_tokens, used_blocks, blocks, hit_tokens
ReplicaFacts = tuple[int, int, int, int, int, int, int]
# now_ns, requests, unanswered, unanswered_tokens, replicas, predicted_ttft_ns
BacklogFacts = tuple[int, int, int, int, int, int]


class SchedulerPolicy(Protocol):
    takes_turns: bool

    def rank(self, request: RequestFacts) -> int: ...

    def quantum(self, rank: int) -> int: ...

    def demote(self, rank: int) -> int: ...


class RouterPolicy(Protocol):
    def pick(self, request: RequestFacts, replicas: list[ReplicaFacts]) -> int:
        """The index of one of the replicas."""


class AdmissionPolicy(Protocol):
    def admit(self, request: RequestFacts, backlog: BacklogFacts) -> bool: ...


def request_facts(request: Request) -> RequestFacts:
    return (
        request.index,
        request.arrival_ns,
        request.prompt_tokens,
        request.priority,
        request.class_index,
        request.tenant,
        request.session,
        request.attained_ns,
        request.attempts,
    )
