"""Where the recorded program waited for its tasks, and the time that it spent itself."""

import numpy as np

from starloom.replay.graph.recorded import GraphRun
from starloom.trace.arrays import Ints, Reals, groups
from starloom.trace.model import known, matching, numbers
from starloom.trace.recording.reader import HELD_BACK, PROGRAM_WAIT
from starloom.trace.schemas import SUBMITTER


def program_steps(run: GraphRun) -> tuple[Ints, Ints, Reals]:
    """The tasks by their ends, and for each of `run.order`, what comes before its submission.

    That is a wait for so many of the first of those, and then a pause.
    """
    by_end = np.flatnonzero(run.ran)
    by_end = by_end[run.end[by_end].argsort(kind="stable")]
    ends, times = np.r_[0, run.end[by_end]], run.released[run.order]
    previous = np.r_[times[:1], times[:-1]]
    if run.is_ours:
        wakes = np.r_[-1, np.sort(_states(run, PROGRAM_WAIT)[2])]
        woke = wakes[wakes.searchsorted(times, "right") - 1]
        awaited = (ends.searchsorted(woke, "right") - 1).clip(0) * (woke > previous)
    else:
        # It waited if all that it had submitted was over, and it went on soon after that.
        over = ends.searchsorted(times, "right") - 1
        earlier = np.cumsum(run.ran[run.order]) - run.ran[run.order]
        awaited = over * ((over >= earlier) & (times - ends[over] < ends[over] - previous))
    resumed = np.maximum(previous, ends[awaited])
    return by_end, awaited, (times - resumed - _held_back(run, resumed, times)).clip(0)


def _states(run: GraphRun, state: str) -> tuple[Ints, Reals, Reals]:
    states = known(run.trace.states, "start", "end", "worker")
    states = states.filter(
        matching(states, "state", state) & (numbers(states["worker"]) == SUBMITTER)
    )
    nodes = run.node_of_rank(numbers(states["rank"]))
    return nodes, run.times(states, "start"), run.times(states, "end")


def _held_back(run: GraphRun, start: Reals, end: Reals) -> Reals:
    """How much of each pause a full window took, which the simulator works out anew."""
    held = np.zeros(run.size)
    if not run.is_ours:
        return held
    nodes, starts, ends = _states(run, HELD_BACK)
    of_task = run.node_of_rank(run.padded(numbers(run.trace.tasks["rank"])))[run.order]
    for (node,), rows in groups(nodes):
        edges = np.sort(np.r_[starts[rows], ends[rows]])
        sums = np.r_[0, np.cumsum(np.diff(edges) * (np.arange(len(edges) - 1) % 2 == 0))]
        own = of_task == node
        held[own] = np.interp(end[own], edges, sums) - np.interp(start[own], edges, sums)
    return held
