"""Writes the trace of a run."""

from starloom._core.setup import NO_LIMIT
from starloom.data.arguments.nodes import Name
from starloom.data.arguments.origins import package_of
from starloom.runtime.extension import Extension, Run
from starloom.runtime.hooks import source_line
from starloom.runtime.options import StrPath
from starloom.runtime.records import Records
from starloom.trace.recording.writer import Writer

_RANDOM_PACKAGES = ("numpy", "random", "torch")


class TraceRecorder(Extension):
    """It comes after whatever adds devices to the setup."""

    def __init__(self, folder: StrPath) -> None:
        self._folder = folder
        self._declared: set[int] = set()

    def configure(self, run: Run) -> None:
        self._run = run
        setup, resources = run.setup, run.resources
        processes = resources.ranks if run.is_distributed else 1
        writer = Writer(self._folder, resources.rank, processes, resources.run_id, _metadata(run))
        self._trace = run.trace = trace = run.on_close.enter_context(writer)
        setup.traces = True
        memories: list[tuple[str, int | None]] = [("host", None)]
        memories += [
            (d.name, None if d.capacity == NO_LIMIT else d.capacity) for d in setup.devices
        ]
        prefixes = [f"node{node} " for node in range(setup.nodes)] if setup.nodes > 1 else [""]
        trace.memories((prefix + name, size) for prefix in prefixes for name, size in memories)
        trace.workers(
            (prefix + name, kind, node * len(memories) + place)
            for node, prefix in enumerate(prefixes)
            for name, kind, place in setup.workers()
        )

    def record(self, records: Records) -> None:
        trace = self._trace
        self._declare_entries()
        for number, code, instruction in records.sites:
            trace.declare("site", id=number, where=source_line(code, instruction))
        for name, state, number in records.regions:
            trace.declare("region", id=number, name=_region_name(name, state))
        for table, data in records.tables.items():
            trace.write_records(table, data)
        for memory, time, nbytes in records.memory_uses:
            trace.memory_used(memory, time, nbytes)
        trace.flush()

    def _declare_entries(self) -> None:
        entries, trace = self._run.costs.entries, self._trace
        if len(entries) == len(self._declared):
            return
        for number in sorted(set(entries) - self._declared):
            key, footprint, flops = entries[number]
            names = {"name": key.task, "implementation": key.implementation}
            sizes = {"footprint": str(footprint), "bytes": footprint.size_bytes, "flops": flops}
            trace.declare("entry", id=number, **names, **sizes, cores=footprint.cores)
            trace.declare("way", id=number, **self._run.costs.ways[number])
            self._declared.add(number)


def _metadata(run: Run) -> dict[str, object]:
    options, setup, scheduler = run.options, run.setup, run.options.scheduler
    metadata: dict[str, object] = {
        "scheduler": scheduler if isinstance(scheduler, str) else type(scheduler).__name__,
        "objective": options.objective,
        "simulated": setup.simulated is not None,
        "window": options.window,
        "nodes": setup.nodes,
        "hardware": [0, *(d.hardware for d in setup.devices)],
        "links": [
            [None if link is None else [link.latency_s, link.bytes_per_s] for link in links]
            for links in ((d.upload, d.download, *d.direct[1:]) for d in setup.devices)
        ],
    }
    if setup.simulated is not None:
        rate = setup.host_bytes_per_s
        metadata["host_bytes_per_s"] = None if rate == float("inf") else rate
        metadata["peers_share_host_link"] = setup.peers_share_host_link
        metadata["task_overhead_s"] = setup.simulated.task_overhead_s
    return metadata


def _region_name(name: Name, state: type) -> str:
    """`state` is the type of what keeps a generator's state."""
    is_random = any(package_of(base.__module__) in _RANDOM_PACKAGES for base in state.__mro__)
    if is_random and "iter" not in state.__name__:
        own = f"`{name.path}`" if name.role != "callable" else f"of the process, in `{name.path}`"
        return f"random generator {own}"
    return f"{name.role} `{name.path}`" if name.role != "body" else str(name)
