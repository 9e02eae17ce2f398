"""Stores which calls a real run found to be serial, and their times, for later simulations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from starloom.models import Footprint, Key, Store, Summary
from starloom.models.records import SERIAL

_FEWEST_CALLS = 10
_USUAL_HANDLING_S = 5e-6
_LONGEST_HANDLING_S = 30e-6  # beyond this, the program did other things between its calls


class Measured(NamedTuple):
    key: Key
    footprint: Footprint
    time: Summary
    is_serial: bool


def serial_updates(
    store: Store, measured: list[Measured], makespan_s: float, tasks: int, cpus: int
) -> Iterator[tuple[Key, Footprint, Summary, bool]]:
    """A serial call's time includes submitting and starting it. Zero says that it is parallel.

    Those need the GIL too, so they take the part of the makespan that no body accounts for. How
    much that is depends on whether the parallel calls ran beside the serial ones or between them.
    """
    # An estimate forgets its samples when it jumps, as those of short calls often do.
    serial = [m.time for m in measured if m.is_serial]
    parallel = [m.time for m in measured if not m.is_serial]
    serial_calls = tasks - sum(time.count for time in parallel)
    mean_s = _total_s(serial) / max(sum(time.count for time in serial), 1)
    busy_s = serial_calls * mean_s
    scale = makespan_s / busy_s if busy_s > makespan_s else 1  # some samples are from fights
    most_s = max(makespan_s - busy_s, 0) / max(tasks, 1)
    least_s = most_s - _total_s(parallel) / cpus / max(tasks, 1)
    is_plausible = _USUAL_HANDLING_S < least_s < _LONGEST_HANDLING_S
    handling_s = least_s if is_plausible else min(_USUAL_HANDLING_S, most_s)
    stored: dict[Key, dict[Footprint, Summary]] = {}
    for time_key, footprint, time, is_serial in measured:
        if (serial_calls if is_serial and time.count else time.count) < _FEWEST_CALLS:
            continue
        key = replace(time_key, quantity=SERIAL)
        if key not in stored:
            stored[key] = store.entries(key)
        was_serial = stored[key].get(footprint, Summary(0, 0.0)).mean > 0
        if is_serial or was_serial:
            seconds = scale * time.mean + handling_s if is_serial else 0.0
            yield key, footprint, Summary(1, seconds), True


def _total_s(times: list[Summary]) -> float:
    return sum(time.count * time.mean for time in times)
