"""Scheduling policies written in Python."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol, runtime_checkable


class ReadyTask(NamedTuple):
    """A task whose predecessors have all ended."""

    name: str
    id: int  # rises in the order of submission
    priority: int


class Worker(NamedTuple):
    """A worker that can run the task, and what is predicted if it does."""

    number: int
    name: str  # such as "cpu3" or "cuda0"
    kind: str
    free_in_s: float  # until it has run all that it has been given
    transfer_s: float  # to bring the task's data there
    run_s: float | None  # None if nothing is known yet


@runtime_checkable
class Policy(Protocol):
    def place(self, task: ReadyTask, workers: Sequence[Worker]) -> Worker | tuple[Worker, float]:
        """Choose one of `workers`, and optionally the task's priority in that worker's queue."""


def decider(policy: Policy, all_workers: Sequence[tuple[str, str, int]]) -> Callable[..., Any]:
    """The function through which the extension puts its questions to a policy."""

    def decide(name: str, number: int, priority: int, places: int, *times: list[float]) -> Any:
        seconds, transfer_s, free_in_s = times  # by place, by place and by worker
        run_s = [None if math.isnan(value) else value for value in seconds]
        workers = tuple(
            Worker(index, label, kind, free_in_s[index], transfer_s[place], run_s[place])
            for index, (label, kind, place) in enumerate(all_workers)
            if places >> place & 1
        )
        choice: Any = policy.place(ReadyTask(name, number, priority), workers)
        is_pair = type(choice) is tuple and len(choice) == 2
        worker, order = choice if is_pair else (choice, priority)
        if not (worker in workers and isinstance(order, Real) and not math.isnan(order)):
            raise ValueError(
                f"{type(policy).__name__}.place() must return one of the workers that it "
                f"was given, alone or with a priority, not {choice!r}"
            )
        return workers[workers.index(worker)].number, float(order)

    return decide
