"""The one way in which the regional planner runs simulations."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Task = TypeVar("Task")
Answer = TypeVar("Answer")


def run_each(work: Callable[[Task], Answer], tasks: Iterable[Task]) -> list[Answer]:
    """In order. `work` is a module's own function, and no task depends on another."""
    return [work(task) for task in tasks]
