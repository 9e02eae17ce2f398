"""The run that a trace holds: its tasks, its settings and its machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.models import Link
from starloom.replay.consistency import require_consistent
from starloom.replay.gil import serial_tasks
from starloom.replay.graph.links import USUAL_LINK
from starloom.runtime.options import DEFAULT_WINDOW
from starloom.simulation import Machine, MachineDevice
from starloom.trace import disk
from starloom.trace.errors import TraceError
from starloom.trace.recording import layout
from starloom.trace.recording.container import Recording, latest_run, read_file
from starloom.trace.recording.fields import Malformed
from starloom.trace.source import Source


def one_rank(path: Path) -> tuple[Recording, list[str]] | None:
    """The file and its notes, if this is Starloom's trace of calls on one rank and one node."""
    files, note = latest_run(sorted(path.iterdir())) if path.is_dir() else ([path], None)
    ours = [f for f in files if f.is_file() and Source(f).head.startswith(layout.MAGIC)]
    if not ours:
        return None
    file = read_file(ours[0])
    if file.header["ranks"] > 1 or file.metadata.get("nodes") not in (None, 1):
        return None
    if len(ours) > 1:
        raise TraceError(f"The folder {path} holds several traces. Name one of its files.")
    if any(each.get("runs_arrays") for each in file.declared("worker").values()):
        return None  # those kernels were no calls, so only the graph has them
    return file, [note.message] if note else []


class RecordedRun:
    """`tasks` are the records of all that completed, in order of submission."""

    def __init__(self, path: Path, file: Recording, notes: list[str]) -> None:
        self.file, self.notes = file, notes
        require_consistent(file)
        facts = {key: value for key, value in file.metadata.items() if value is not None}
        self.notes += [file.note.message] if file.note else []
        self.simulated = bool(facts.get("simulated"))
        self.scheduler = str(facts.get("scheduler", "auto"))
        self.objective = str(facts.get("objective", "time"))
        self.window = int(facts.get("window", DEFAULT_WINDOW))
        self._disk_s = facts["spill"]["seconds"] if disk.is_whole(facts.get("spill")) else 0
        if self._disk_s:
            self.notes.append(
                "The run spilled to the disk, which is not simulated. Its waits for that are "
                "shared among all tasks, as overhead, so more workers may gain less than shown."
            )

        tasks = file.records("tasks")
        self.tasks = tasks = tasks[tasks["id"].argsort(kind="stable")]
        own = tasks[tasks["outcome"] != layout.INTERNAL]
        if not len(own):
            raise TraceError(f"{path} holds no finished task, so there is nothing to replay.")
        self.ran = own[own["outcome"] <= layout.FAILED]
        self.makespan_s = int(own["end"].max() - own["submitted"].min()) / 1e9
        if not set(np.unique(self.ran["entry"]).tolist()) <= {0, *file.declared("way")}:
            raise TraceError(f"{path} does not say where its tasks could run. Record it again.")

        self.serial = serial_tasks(file, tasks)  # for each of `tasks`
        self._workers = [worker for _, worker in sorted(file.declared("worker").items())]
        self.cpus = sum(worker["kind"] == "cpu" for worker in self._workers)
        self.machine = self._machine()
        # The number that the trace's ways know each place by.
        numbers = facts.get("hardware") or range(len(self.machine.devices) + 1)
        self.hardware = {self.machine.place_name(at): int(n) for at, n in enumerate(numbers)}

    def _machine(self) -> Machine:
        facts, memories = self.file.metadata, self.file.declared("memory")
        workers = self._workers[self.cpus :]
        devices, peers = [], {}
        for worker, (upload, download, *direct) in zip(
            workers, facts.get("links", ()), strict=True
        ):
            name, memory = worker["name"], worker["memory"]
            links = self._link(upload, 0, memory), self._link(download, memory, 0)
            devices.append(
                MachineDevice(worker["kind"], name, *links, memories[memory]["capacity"])
            )
            for other, link in zip(workers, direct, strict=True):
                if link is not None:
                    peers[name, other["name"]] = self._link(link, memory, other["memory"])
        shared = facts.get("host_bytes_per_s")
        overhead_s = facts.get("task_overhead_s") if self.simulated else self._gap_s()
        return Machine(
            self.cpus,
            tuple(devices),
            peers,
            host_link=Link(0.0, shared) if shared else None,
            peers_share_host_link=bool(facts.get("peers_share_host_link")),
            task_overhead_s=overhead_s or 0.0,
        )

    def _link(self, stated: Any, source: int, target: int) -> Link:
        """Real copies meet page faults and contention, so their own speed comes first."""
        link = USUAL_LINK if stated is None else Link(*stated)
        copies = self.file.records("transfers")
        copies = copies[(copies["source"] == source) & (copies["target"] == target)]
        seconds, moved = int((copies["end"] - copies["start"]).sum()) / 1e9, copies["bytes"].sum()
        if self.simulated or seconds <= 0 or moved <= 0:
            return link
        latency_s = min(link.latency_s, seconds / len(copies) / 2)
        return Link(latency_s, float(moved / (seconds - latency_s * len(copies))))

    def _gap_s(self) -> float:
        """The mean time from when a task could start until it did: the runtime's overhead."""
        tasks = self.ran
        parallel = ~np.isin(tasks["id"], self.tasks["id"][self.serial])  # the others have their own
        if not parallel.any():
            return 0.0
        copies = self.file.records("transfers")
        rows = tasks["id"].searchsorted(copies["task"]).clip(max=len(tasks) - 1)
        known = tasks["id"][rows] == copies["task"]
        ready = tasks["ready"].copy()
        np.maximum.at(ready, rows[known], copies["end"][known])
        order = np.lexsort((tasks["start"], tasks["worker"]))
        follows = tasks["worker"][order[1:]] == tasks["worker"][order[:-1]]
        np.maximum.at(ready, order[1:][follows], tasks["end"][order[:-1]][follows])
        gaps = (tasks["start"] - ready).clip(0)[parallel].sum()
        for_copies = max(self._waits_ns(layout.TRANSFER_WAIT) - self._disk_s * 1e9, 0)
        gaps = max(float(gaps) - for_copies, 0)
        return gaps / int(parallel.sum()) / 1e9

    def _waits_ns(self, what: int) -> int:
        waits: NDArray[np.void] = self.file.records("waits")
        waits = waits[(waits["what"] == what) & (waits["thread"] < self.cpus)]
        return int((waits["end"] - waits["start"]).sum())


@contextmanager
def as_trace_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except Malformed as error:
        raise TraceError(f"{path} is damaged: {error}.") from None
    except OSError as error:
        raise TraceError(f"Can't read {error.filename or path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise TraceError(f"{path} holds a malformed record: {error!r}") from None
