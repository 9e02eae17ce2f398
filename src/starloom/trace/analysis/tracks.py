"""Curves that a trace holds, and the energy that its power curves add up to."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Rate
from starloom.trace.arrays import Ints, Reals, rows_by_key
from starloom.trace.model import known, numbers, texts


@dataclass(frozen=True)
class Track:
    """Each value holds until the next time."""

    rank: int
    name: str
    unit: str
    times: Ints
    values: Reals

    def until(self, end: int) -> Rate:
        return Rate(np.r_[self.times, max(end, self.times[-1])], self.values)


def read_tracks(run: Run, table: pa.Table) -> list[Track]:
    samples = known(table, "time", "value")
    samples = samples.filter(np.isfinite(numbers(samples["value"]))).sort_by("time")
    ranks, values = numbers(samples["rank"]), numbers(samples["value"])
    (name, names), (unit, units) = texts(samples, "name", "unnamed"), texts(samples, "unit")
    times = run.times(samples, "time")
    tracks = [
        Track(int(ranks[r[0]]), names[name[r[0]]], units[unit[r[0]]], times[r], values[r])
        for r in rows_by_key(ranks, name)
    ]
    return sorted(tracks, key=lambda track: (track.name, track.rank))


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
    return [replace(t, values=t.values / neighbours) if t.name in shared else t for t in mine]


def joules_of_run(run: Run, tracks: list[Track]) -> float | None:
    """`None` unless the power curves span nearly all of the run."""
    curves = [track for rank in run.ranks for track in power_tracks(run, tracks, rank)]
    if not curves or any(track.times[0] > 0.05 * run.makespan for track in curves):
        return None
    whole = np.array([0]), np.array([run.makespan])
    return float(sum(track.until(run.makespan).over(*whole)[0] for track in curves)) / 1e9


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
            energy = track.until(run.makespan).over(*steps) / 1e9
            task_time = Rate.summing(starts, ends, np.ones(len(rows))).over(*steps)
            each = Rate(edges, energy / np.maximum(task_time, 1)).over(starts, ends)
            joules[rows] += np.where(starts >= track.times[0], each, np.nan)
            metered[rows] = True
    return np.where(metered, joules, np.nan)
