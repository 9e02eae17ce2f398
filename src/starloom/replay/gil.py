"""Finds the recorded tasks that took turns with the GIL, and how long each had it."""

import numpy as np
from numpy.typing import NDArray

from starloom.trace.analysis.gil import contended_tasks, gil_inside_bodies, shares
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Spans
from starloom.trace.loading import load
from starloom.trace.recording import layout
from starloom.trace.recording.container import Recording

_NOTABLE_SHARE = 0.1  # of the time in tasks


def serial_tasks(file: Recording, tasks: NDArray[np.void]) -> NDArray[np.bool_]:
    """Which of these records a replay runs one at a time. Those of one entry are alike."""
    if file.metadata.get("simulated"):
        serial = tasks["flags"] & layout.SERIAL != 0
    elif ((tasks["flags"] & layout.NEEDS_GIL != 0) & (tasks["outcome"] <= layout.FAILED)).any():
        run = Run(load(file.path))
        serial = np.isin(tasks["id"], run.id[contended_tasks(run, gil_inside_bodies(run))])
    else:
        return np.zeros(len(tasks), bool)
    # The engine keeps a call with its scheduler if that could choose a device for it.
    ways = file.declared("way")
    free = {w["profile"] for w in ways.values() if w["kind"] != "cpu" and w.get("allowed", True)}
    on_cpu = [entry for entry, way in ways.items() if way["profile"] not in free]
    entries = np.intersect1d(tasks["entry"][serial], on_cpu)
    return np.isin(tasks["entry"], entries) & (tasks["outcome"] <= layout.FAILED)


def turns_ns(
    file: Recording, tasks: NDArray[np.void], serial: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """The time of each serial task, such that these and the program's own add up to the run's.

    Tasks that overlapped divide that time. The delay before a task counts while the program was
    waiting; otherwise it is the program's own time.
    """
    own = tasks[serial]
    order = np.lexsort((tasks["start"], tasks["worker"]))
    follows = tasks["worker"][order[1:]] == tasks["worker"][order[:-1]]
    able = tasks["ready"].copy()
    np.maximum.at(able, order[1:][follows], tasks["end"][order[:-1]][follows])
    waits = file.records("waits")
    waits = waits[waits["thread"] == layout.PROGRAM]
    idle = Spans.of(waits["start"], waits["end"]) - Spans.of(own["start"], own["end"])
    starts, ends = own["start"], np.maximum(own["start"], own["end"])
    delays = shares(np.minimum(able[serial], starts), starts, idle)
    return shares(starts, ends) + delays


def gil_notes(
    file: Recording,
    tasks: NDArray[np.void],
    serial: NDArray[np.bool_],
    recorded: tuple[int, str],
    replayed: tuple[int, str],
) -> list[str]:
    """Says where the replay may mislead. Each run is given by its CPU workers and scheduler."""
    if file.metadata.get("simulated"):
        return []
    lengths = (tasks["end"] - tasks["start"]).clip(0) * (tasks["outcome"] <= layout.FAILED)
    notable, notes = _NOTABLE_SHARE * lengths.sum(), []
    fought, fights = (cpus > 1 and scheduler != "auto" for cpus, scheduler in (recorded, replayed))
    if fought != fights and lengths[serial].sum() > notable:
        notes.append(
            "Tasks that contend for the GIL keep their recorded times. With these settings they "
            + (
                "would fight for it, and may take several times as long."
                if fights
                else "would no longer fight for it, and may be several times as fast."
            )
        )
    python = (tasks["flags"] & layout.NEEDS_GIL != 0) & ~serial
    if recorded[0] == 1 < replayed[0] and lengths[python].sum() > notable:
        notes.append(
            "A run on one CPU worker does not show whether long Python bodies hold the GIL. "
            "The replay assumes that they release it."
        )
    return notes
