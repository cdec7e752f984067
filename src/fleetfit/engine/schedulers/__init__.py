"""Orders of service, one a file."""

from collections.abc import Callable

from fleetfit.engine.schedulers.base import Scheduler
from fleetfit.engine.schedulers.earliest_deadline import EarliestDeadline
from fleetfit.engine.schedulers.fair import Fair
from fleetfit.engine.schedulers.fcfs import FirstComeFirstServed
from fleetfit.engine.schedulers.mlfq import MultiLevelFeedback
from fleetfit.engine.schedulers.oracle import OracleShortestRemaining
from fleetfit.engine.schedulers.priority import Priority
from fleetfit.engine.schedulers.program_las import ProgramLeastAttained
from fleetfit.engine.schedulers.shortest_prompt import ShortestPrompt
from fleetfit.engine.schedulers.user import UserScheduler
from fleetfit.engine.spec import PoolSpec

# Each is built from its pool, and whether that pool only prefills.
SCHEDULERS: dict[str, Callable[[PoolSpec, bool], Scheduler]] = {
    "fcfs": FirstComeFirstServed,
    "priority": Priority,
    "shortest-prompt": ShortestPrompt,
    "earliest-deadline": EarliestDeadline,
    "program-las": ProgramLeastAttained,
    "fair": Fair,
    "round-robin": MultiLevelFeedback,
    "mlfq": MultiLevelFeedback,
    "oracle-shortest-remaining": OracleShortestRemaining,
    "user": UserScheduler,
}
