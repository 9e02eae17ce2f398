"""Finds where a graph has too few steps at a time to fill the workers.

There BLAS should keep its threads, as it does under Dask's own schedulers. Each function takes
steps in an order in which they could run.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from starloom.dask.steps import Step

_STEPS_PER_WORKER = 4  # many steps only slice or add, and the last of a wave leave workers idle


def is_chain(steps: list[Step]) -> bool:
    return all(one in other.producers() for one, other in pairwise(steps))


def is_narrow(steps: list[Step], workers: int) -> bool:
    """Whether the average depth of the graph has too few steps to fill the workers."""
    depths: dict[Step, int] = {}
    for step in steps:
        depths[step] = 1 + max([depths.get(each, 0) for each in step.producers()], default=0)
    return len(steps) < _STEPS_PER_WORKER * workers * max(depths.values(), default=0)


def lone_steps(steps: list[Step]) -> Iterator[Step]:
    """The steps that need every step before them, and that every step after them needs."""
    count = len(steps)
    places = {step: place for place, step in enumerate(steps)}
    first_use, last_input = [count] * count, [-1] * count
    for place, step in enumerate(steps):
        for earlier in step.producers():
            if (source := places.get(earlier)) is not None:
                first_use[source] = min(first_use[source], place)
                last_input[place] = max(last_input[place], source)
    used_by = [0, *accumulate(first_use, max)]  # where all the steps before a place have been used
    reach = [*accumulate(reversed(last_input), min, initial=count)][::-1]
    for place, step in enumerate(steps):
        if used_by[place] <= place <= reach[place + 1]:
            yield step
