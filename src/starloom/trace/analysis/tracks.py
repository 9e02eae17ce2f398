"""Curves that a trace holds, and the energy that its power curves add up to."""

import numpy as np
import pyarrow as pa

from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Rate
from starloom.trace.arrays import Reals
from starloom.trace.timeline import Track, series


def read_tracks(run: Run, table: pa.Table) -> list[Track]:
    tracks = (track._replace(times=run.clock(track.times)) for track in series(table))
    return sorted(tracks, key=lambda track: (track.name, track.rank))


def rate_of(track: Track, run: Run) -> Rate:
    """The last value holds to the end of the run."""
    return Rate(np.r_[track.times, max(run.makespan, track.times[-1])], track.values)


def power_tracks(run: Run, tracks: list[Track], rank: int) -> list[Track]:
    """A rank's part of the power, with nothing counted twice."""
    mine = [t for t in tracks if t.rank == rank and t.unit == "W" and t.name.startswith("power")]
    mine = [track for track in mine if track.name == "power"] or mine
    facts = run.trace.metadata
    if not mine or facts.simulated or not (host := facts.by_rank.get(rank, {}).get("host")):
        return mine
    # Ranks on one node have their own devices, and all read the same processors' meter.
    neighbours = sum(other.get("host") == host for other in facts.by_rank.values())
    shared = ("power", "power cpu")
    return [t._replace(values=t.values / neighbours) if t.name in shared else t for t in mine]


def joules_of_run(run: Run, tracks: list[Track]) -> float | None:
    """`None` unless the power curves span nearly all of the run."""
    curves = [track for rank in run.ranks for track in power_tracks(run, tracks, rank)]
    if not curves or any(track.times[0] > 0.05 * run.makespan for track in curves):
        return None
    whole = np.array([0]), np.array([run.makespan])
    return float(sum(rate_of(track, run).over(*whole)[0] for track in curves)) / 1e9


def joules_shared_out(run: Run, tracks: list[Track]) -> Reals:
    """An estimate for each task: at every instant, the running tasks share the power equally."""
    joules, metered = np.zeros(len(run)), np.zeros(len(run), bool)
    for rank, workers in run.workers_of_rank().items():
        for track in power_tracks(run, tracks, rank):
            device = track.name.removeprefix("power ")
            own = [
                w for w in workers if device in (run.workers[w].kind, run.workers[w].lanes[0][1])
            ]
            rows = run.rows_of(own or workers)
            starts, ends = run.start[rows], run.end[rows]
            edges = np.unique(np.concatenate([starts, ends, track.times]))
            steps = edges[:-1], edges[1:]
            energy = rate_of(track, run).over(*steps) / 1e9
            task_time = Rate.summing(starts, ends, np.ones(len(rows))).over(*steps)
            each = Rate(edges, energy / np.maximum(task_time, 1)).over(starts, ends)
            joules[rows] += np.where(starts >= track.times[0], each, np.nan)
            metered[rows] = True
    return np.where(metered, joules, np.nan)
