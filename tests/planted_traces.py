"""Trace files of runs that never happened, with every time chosen by the test.

`Plan` schedules each task on the worker that can start it first, and writes the records that the
runtime would. Times are in milliseconds.
"""

import json
from unittest.mock import patch

import numpy as np

from starloom.trace.recording import layout
from starloom.trace.recording.writer import Writer

MS = 1_000_000


def records(kind, count, **fields):
    made = np.zeros(count, layout.RECORDS[kind][1])
    for name, values in fields.items():
        made[name] = values
    return made


def ns(milliseconds):
    return round(milliseconds * MS)


class Plan:
    def __init__(self, folder, workers=("cpu", "cpu"), rank=0, ranks=1, capacity=None, gil=True):
        self.folder = folder
        with patch("sys._is_gil_enabled", lambda: gil, create=True):
            self.writer = Writer(folder, rank, ranks, "planted" if ranks > 1 else None)
        devices = [index for index, kind in enumerate(workers) if kind != "cpu"]
        self.writer.workers(
            (f"{kind}{index}", kind, devices.index(index) + 1 if index in devices else 0)
            for index, kind in enumerate(workers)
        )
        self.writer.memories([("host", None), *((f"{workers[d]}{d}", capacity) for d in devices)])
        self.writer.declare("site", id=0, where="/home/user/main.py:7")
        self.clock = 0.0  # the submitter's
        self.free = [0.0] * len(workers)
        self.ends = {}
        self.footprints = {}  # by the name of a task
        self._entries = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.writer.close()

    def task(self, name, takes, after=(), worker=None, delay=0.002, uses=(), flops=None, **fields):
        """`takes` may be a function of the worker. `delay` passes before the body starts."""
        self.clock += 0.002
        ready = max([self.clock, *(self.ends[earlier] for earlier in after)])
        if worker is None:
            worker = min(range(len(self.free)), key=lambda w: max(self.free[w], ready))
        self.taken = max(self.free[worker], ready)
        self.start = self.taken + delay
        self.free[worker] = self.start + (takes(worker) if callable(takes) else takes)
        if name not in self._entries:
            self._entries[name] = len(self._entries)
            footprint = self.footprints.get(name, "1")
            self.writer.declare(
                "entry", id=self._entries[name], name=name, footprint=footprint, flops=flops
            )
        fields = {"predicted_s": np.nan, "cpu_s": np.nan, "entry": self._entries[name], **fields}
        times = self.clock, ready, self.taken, self.start, self.free[worker]
        return self._add(times, after, uses, worker=worker, **fields)

    def _add(self, times, after, uses=(), **fields):
        task = len(self.ends) + 1
        self.ends[task] = times[-1]
        named = dict(zip(("submitted", "ready", "taken", "start", "end"), times, strict=True))
        fields |= {name: ns(time) for name, time in named.items()}
        self.writer.write_records("tasks", records("tasks", 1, id=task, **fields))
        for mode, value in [*uses, *((layout.AFTER, task - earlier) for earlier in after)]:
            access = records("accesses", 1, task_and_mode=task << 3 | mode, value=value)
            self.writer.write_records("accesses", access)
        return task

    def wait(self, what, start, end, thread=layout.PROGRAM):
        self.writer.write_records(
            "waits", records("waits", 1, start=ns(start), end=ns(end), thread=thread, what=what)
        )

    def stop_until(self, time, what=layout.PROGRAM_WAIT):
        self.wait(what, self.clock, time)
        self.clock = time

    def send(self, task, to, to_rank, from_rank, takes, size=8000):
        """Gives the job on the plan `to` that tasks there must follow."""
        sent = self.ends[task]
        job = self._add([self.clock, *[sent] * 4], [task], outcome=layout.INTERNAL)
        self.writer.sent(to_rank, 0, size, ns(sent), job)
        job = to._add([to.clock, *[sent + takes] * 4], [], outcome=layout.INTERNAL)
        to.writer.received(from_rank, 0, size, ns(sent + takes), job)
        return job


def many_tasks(folder, count, workers=8):
    """Independent chains of about 100 µs a task, made without a loop over the tasks."""
    rng = np.random.default_rng(0)
    takes = rng.integers(50_000, 150_000, (count // workers, workers))
    end = np.cumsum(takes + 2000, axis=0)
    ids = np.arange(1, takes.size + 1)
    with Writer(folder) as writer:
        writer.workers((f"cpu{w}", "cpu", 0) for w in range(workers))
        for entry in range(5):
            writer.declare("entry", id=entry, name=f"step{entry}")
        start = (end - takes).ravel()
        tasks = records("tasks", len(ids), id=ids, start=start, end=end.ravel(), cpu_s=np.nan)
        tasks["ready"] = tasks["taken"] = start - 2000
        tasks["worker"], tasks["entry"] = (ids - 1) % workers, ids // 40_000 % 5
        tasks["predicted_s"] = 1e-4
        writer.write_records("tasks", tasks)
        chains = records("accesses", len(ids), task_and_mode=ids << 3 | 2, value=tasks["worker"])
        writer.write_records("accesses", chains)
    return writer.path


class Profile:
    """What PyTorch's profiler would write for one process. Times are in milliseconds."""

    def __init__(self, origin=0.0, pid=50, api="cuda"):
        self.events, self.origin, self.pid, self.api = [], 1.7e12 + origin, pid, api

    def host(self, name, start, takes, category="user_annotation", thread=0, **args):
        self._span(category, name, start, takes, self.pid, self.pid + thread, args)

    def kernel(self, name, start, takes, launched=None, stream=7, device=0, thread=0, **args):
        """It is launched just in time, unless `launched` says when."""
        category = {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}.get(name[:6], "kernel")
        args |= {"correlation": len(self.events), "device": device, "stream": stream}
        launched = start - 0.004 if launched is None else launched
        call = self.api + ("LaunchKernel" if category == "kernel" else "MemcpyAsync")
        self.host(call, launched, 0.002, "cuda_runtime", thread, correlation=len(self.events))
        self._span(category, name, start, takes, device, stream, args)

    def _span(self, category, name, start, takes, pid, tid, args):
        times = {"ts": round(self.origin * 1000) + round(start * 1000), "dur": round(takes * 1000)}
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events.append(event | times | {"args": args})

    def save(self, path, rank=None, ranks=None):
        job = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": ranks}}
        path.write_text(json.dumps({**job, "traceEvents": self.events}))
        return path


def mpi_paje(path, states, messages=()):
    """`states` has each rank's (name, start, end), and a message is (from, to, sent, received)."""
    kinds = {
        "DefineContainerType": "Alias Type Name",
        "DefineStateType": "Alias Type Name",
        "CreateContainer": "Time Alias Type Container Name",
        "PushState": "Time Type Container Value",
        "PopState": "Time Type Container",
        "StartLink": "Time Type Container Value StartContainer Key",
        "EndLink": "Time Type Container Value EndContainer Key",
    }
    lines = []
    for number, (kind, fields) in enumerate(kinds.items()):
        rows = (f"% {field} string" for field in fields.split())
        lines += [f"%EventDef Paje{kind} {number}", *rows, "%EndEventDef"]
    lines += ["0 P 0 MPI", "1 S P MPI_STATE"]
    for rank, calls in reversed(list(enumerate(states))):
        lines.append(f"2 0 r{rank} P 0 rank-{rank}")
        for name, start, end in calls:
            lines += [f"3 {start} S r{rank} {name}", f"4 {end} S r{rank}"]
    for key, (sender, receiver, sent, received) in enumerate(messages):
        lines += [f"5 {sent} L 0 8 r{sender} {key}", f"6 {received} L 0 8 r{receiver} {key}"]
    path.write_text("\n".join(lines) + "\n")
    return path
