"""The order of what the recorded program did, and the time that it spent in between."""

import numpy as np
from numpy.typing import NDArray

from starloom.replay.recorded import RecordedRun
from starloom.trace.analysis.spans import Spans
from starloom.trace.recording import layout

SUBMIT = 15  # after the kinds of request
Times = NDArray[np.int64]


def events(run: RecordedRun) -> tuple[Times, Times, Times, NDArray[np.float64]]:
    """Columns of the next task's id, what was done, its value, and the pause before it.

    The value of a submission is its row in `run.tasks`.
    """
    requests, tasks = run.file.records("requests"), run.tasks
    packed = requests["next_and_what"].astype(np.int64)
    ids = np.concatenate([packed >> 4, tasks["id"].astype(np.int64)])
    what = np.concatenate([packed & 15, np.full(len(tasks), SUBMIT)])
    values = np.concatenate([requests["value"].astype(np.int64), np.arange(len(tasks))])
    times = np.concatenate([requests["time"], tasks["submitted"]])

    # A free gets no pause: the last task that used the array may have caused it.
    order = ids.argsort(kind="stable")
    steps = order[what[order] != layout.FREE]
    pauses = np.zeros(len(ids))
    if not run.simulated:
        pauses[steps] = _pauses_s(run, np.maximum.accumulate(times[steps]), what[steps])
    return ids[order], what[order], values[order], pauses[order]


def _pauses_s(run: RecordedRun, times: Times, what: Times) -> NDArray[np.float64]:
    """The time between events, less the waits, which the simulator works out anew."""
    waits = run.file.records("waits")
    waits = np.sort(waits[waits["thread"] == layout.PROGRAM], order="end")
    starts, ends = waits["start"], waits["end"]
    # Waking up is the program's own time, and comes after the request.
    released = np.maximum(starts, _latest(np.sort(run.tasks["end"]), ends))
    if len(waits):
        previous = np.concatenate([times[:1], times[:-1]])
        wait = (ends.searchsorted(times, "right") - 1).clip(0)
        waited = (what != SUBMIT) & (previous < ends[wait]) & (ends[wait] <= times)
        times = np.where(waited, np.maximum(released[wait], previous), times)

    # A real run brings data home just after it has recorded the request.
    copies = run.file.records("transfers")
    arrivals = np.sort(copies["end"][copies["target"] == 0])
    fetching = np.flatnonzero((what[:-1] < layout.OUTCOME) | (what[:-1] == layout.HAND_BACK))
    fetched = np.maximum(times[fetching], _latest(arrivals, times[fetching + 1]))
    starts, ends = np.concatenate([starts, times[fetching]]), np.concatenate([released, fetched])
    # The program stands still in the simulator while a serial task runs.
    serial = run.tasks[run.serial]
    starts, ends = np.concatenate([starts, serial["start"]]), np.concatenate([ends, serial["end"]])
    # Counted from the first event, since a float can't hold a whole clock reading.
    waiting, times = Spans.of(starts - times[0], ends - times[0]), times - times[0]
    previous = np.concatenate([[0], times[:-1]])
    return np.asarray((times - previous - waiting.within(previous, times)).round().clip(0) / 1e9)


def _latest(instants: Times, times: Times) -> Times:
    """The last of the sorted instants up to each time, or 0."""
    return np.concatenate([[0], instants])[instants.searchsorted(times, "right")]
