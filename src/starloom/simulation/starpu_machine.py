"""A machine from StarPU's model and bus files."""

from pathlib import Path
from typing import Any

from starloom.models import Link, Model
from starloom.models.model import cheapest_by_size
from starloom.models.starpu.bus import read_bus
from starloom.models.starpu.model_file import MICROSECOND, VERSIONS, entries_of, read_model
from starloom.simulation.hardware import MachineDevice
from starloom.simulation.machine_costs import Cost, CostTable


def read_starpu(models_dir: Path, bus_dir: Path, host: str) -> dict[str, Any]:
    """The fields of a `Machine`."""
    bus = read_bus(bus_dir, host)
    # A host with both kinds lists the same GPUs twice.
    kind = "cuda" if "cuda0" in bus.memories else "opencl"
    names = [name for name in bus.memories if name.startswith(kind)]
    devices = [MachineDevice(kind, n, bus.links["ram0", n], bus.links[n, "ram0"]) for n in names]
    # As in StarPU's own simulations: as fast as the fastest copy to or from a GPU, with no latency.
    rates = [link.bytes_per_s for device in devices for link in (device.upload, device.download)]
    return {
        "cpus": max(bus.cores - len(devices), 0),
        "devices": tuple(devices),
        "peer_links": bus.links if kind == "cuda" else {},  # OpenCL's go through the host
        "host_link": Link(0.0, max(rates)) if rates else None,
        "peers_share_host_link": True,
        "name": host,
        "costs": _costs(models_dir.absolute(), host),
    }


def _costs(folder: Path, host: str) -> CostTable:
    """A task's name is looked up in the folder's listing, and never made into a path."""
    by_version = [folder / sub / str(v) for v in reversed(VERSIONS) for sub in ("codelets", "")]
    folder = next((other for other in by_version if other.is_dir()), folder)
    files = {path.name.removesuffix(".gz"): path for path in sorted(folder.iterdir(), reverse=True)}
    suffix = f".{host}"

    def read(task: str) -> list[Cost]:
        # StarPU 1.4 adds no host to a symbol that has a dot.
        path = files.get(task + suffix) or (files.get(task) if "." in task else None)
        if path is None:
            return []
        file, costs = read_model(path), []
        for architecture in file.architectures:
            blocks = architecture.implementations
            entries = cheapest_by_size(entries_of(b, MICROSECOND, keep_hash=False) for b in blocks)
            label = file.label(architecture)
            if entries:
                costs.append(Cost(label, models={"time": Model(entries)}))
        return costs

    return CostTable(lambda: [n.removesuffix(suffix) for n in files if n.endswith(suffix)], read)
