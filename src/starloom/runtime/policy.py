"""Scheduling policies written in Python."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol, runtime_checkable


class ReadyTask(NamedTuple):
    """A task whose predecessors have all ended.

    Attributes:
        name: As the program gave it.
        id: It rises in the order of submission.
        priority: As the program gave it.
    """

    name: str
    id: int
    priority: int


class Worker(NamedTuple):
    """A worker that can run the task, and what is predicted if it does.

    Attributes:
        number: Its position among all workers.
        name: Such as `"cpu3"` or `"cuda0"`.
        kind: Such as `"cpu"` or `"cuda"`.
        free_in_s: The time until it has run all that it has been given.
        transfer_s: The time to bring the task's data there.
        run_s: The task's time there. It is `None` until it has been measured, which needs the
            policy to choose that worker.
    """

    number: int
    name: str
    kind: str
    free_in_s: float
    transfer_s: float
    run_s: float | None


@runtime_checkable
class Policy(Protocol):
    """A scheduler of your own: any object with this method, given as `Runtime(scheduler=...)`.

    It works in real runs, and in simulations of one node.
    """

    def place(self, task: ReadyTask, workers: Sequence[Worker]) -> Worker | tuple[Worker, float]:
        """Choose one of `workers`, and optionally the task's priority in that worker's queue.

        It is called once for each task, when that becomes ready, and calls never overlap. Higher
        priorities go first. It must not submit or wait, and an exception in it fails that task. If
        a task's body waits for a future, the tasks in its worker's queue are placed again.
        """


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
