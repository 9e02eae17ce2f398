"""Chooses the devices to test, and finds the numbers by which RVS knows them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from starloom.devices import discovery
from starloom.devices.base import Device, Unavailable
from starloom.energy.meter import canonical_pci, read_number, read_text, sysfs
from starloom.validate.engines.base import Engine
from starloom.validate.engines.cpu import CpuEngine
from starloom.validate.errors import BadInput

_CLASSES = {"cuda": "CudaEngine", "opencl": "OpenCLEngine"}
_LINK_TYPES = {"2": 2, "11": 4}  # PCIe and xGMI, as AMD's driver and as RVS number them
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")


def find(kinds: Sequence[str], cpu_beside_gpus: bool) -> list[Engine]:
    """The devices of these kinds or, with none given, the GPUs. The CPU comes last."""
    if kinds:
        try:
            devices = [d for kind in _CLASSES if kind in kinds for d in discovery.find(kind)]
        except Unavailable as missing:
            raise BadInput(f"--device {','.join(kinds)}: {missing}") from None
    else:
        devices = [device for device in discovery.select({}) if device.kind in _CLASSES]
    engines = [_engine(device) for device in devices]
    if "cpu" in kinds if kinds else cpu_beside_gpus or not devices:
        engines.append(CpuEngine())
    for index, engine in enumerate(engines):
        engine.index = engine.gpu_id = index
        if engine.device and (address := canonical_pci(engine.device.details.get("pci_bus_id"))):
            _read_ids(engine, address, engines[:index])
    return engines


def unreachable_gpus(found: Sequence[Engine]) -> str | None:
    """Why no GPU was found on a machine that has a GPU's driver."""
    if any(engine.kind != "cpu" for engine in found) or not any(map(os.path.exists, _DRIVERS)):
        return None
    try:
        discovery.find("cuda")
    except Unavailable as missing:
        return f"a GPU driver is loaded, but {missing}"
    return None


def _engine(device: Device) -> Engine:
    module = import_module(f"starloom.validate.engines.{device.kind}")
    ordinal = discovery.find(device.kind).index(device)
    engine: Engine = getattr(module, _CLASSES[device.kind])(device, ordinal)
    return engine


def _read_ids(engine: Engine, address: str, earlier: Sequence[Engine]) -> None:
    engine.pci_address = address
    with suppress(OSError, ValueError):
        engine.pci_device = int(read_text(sysfs() / "bus/pci/devices" / address / "device"), 16)
    taken = {other.gpu_id for other in earlier}
    for node in sorted(sysfs().glob("class/kfd/kfd/topology/nodes/*")):  # AMD's driver
        with suppress(OSError, ValueError, KeyError):
            facts = _properties(node)
            domain, location = int(facts.get("domain", 0)), int(facts["location_id"])
            found = f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}"
            if found == address and (gpu_id := read_number(node / "gpu_id")) not in {0, *taken}:
                engine.gpu_id, engine.link_type = gpu_id, _link_to_host(node)
                return


def _link_to_host(node: Path) -> int | None:
    for link in sorted(node.glob("io_links/*")):
        with suppress(OSError, ValueError, KeyError):
            facts = _properties(link)
            if not read_number(node.parent / facts["node_to"] / "gpu_id"):
                return _LINK_TYPES.get(facts["type"])
    return None


def _properties(folder: Path) -> dict[str, str]:
    return dict(line.split() for line in read_text(folder / "properties").splitlines())
