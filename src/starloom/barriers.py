"""What `energy.measure` and `counters.measure` wait for. The runtime adds a wait for its tasks."""

from collections.abc import Callable

barriers: list[Callable[[], None]] = []


def wait_at_barriers() -> None:
    for barrier in list(barriers):
        barrier()
