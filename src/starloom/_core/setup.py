"""What the extension is told when a runtime opens. native/python/session/setup.hpp reads it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from starloom.devices.registry import number_of

if TYPE_CHECKING:
    from starloom.models import Link

OBJECTIVES = ("time", "energy", "edp")
NO_LIMIT = 2**63 - 1


class VirtualClock(Protocol):
    @property
    def task_overhead_s(self) -> float: ...
    @property
    def noise(self) -> float: ...
    @property
    def seed(self) -> int: ...


# Each method that a dataclass generates adds to the time that opening the first runtime takes.
@dataclass(kw_only=True, eq=False, repr=False)
class DeviceSetup:
    """An accelerator, real or simulated."""

    kind: str
    name: str
    hardware: int = 0  # devices with the same number share their costs; the CPUs' is 0
    upload: "Link | None"  # None if it is not known
    download: "Link | None"
    direct: "Sequence[Link | None]"  # to each place
    capacity: int
    largest_buffer: int = NO_LIMIT
    refused_dtypes: str = ""  # NumPy's characters for the types that it can't compute with
    launch_s: float = 0.0
    worker: Any = None  # launches bodies on it; None in a simulation

    @property
    def kind_code(self) -> int:
        return number_of(self.kind)


@dataclass(kw_only=True, eq=False, repr=False)
class Setup:
    """A *place* is 0 for the CPUs, and counts the devices from 1."""

    cpus: int
    cores: Sequence[list[list[int]]] = ()  # that workers may run on, by NUMA node and by cache
    devices: list[DeviceSetup] = field(default_factory=list)
    host_bytes_per_s: float = math.inf
    peers_share_host_link: bool = False
    nodes: int = 1
    network: "Link | None" = None
    idle_watts: float = 0.0
    coherence: object = None  # keeps track of the devices' copies of arrays
    simulated: VirtualClock | None = None

    policy: str = "auto"
    objective: int = 0  # an index into OBJECTIVES
    window: int = 1
    serial_queue: bool = False  # tasks that would only fight for the GIL run one at a time
    records: bool = False  # finished tasks
    traces: bool = False  # everything else too
    lends_cores: bool = True  # to tasks with no `threads=`
    limit_threads: Callable[[bool], None] = lambda on_worker: None
    describe: Callable[..., int] | None = None
    decide: Callable[..., Any] | None = None

    def workers(self) -> list[tuple[str, str, int]]:
        """The name, kind and place of each of a node's workers, in the order of their numbers."""
        workers = [(f"cpu{index}", "cpu", 0) for index in range(self.cpus)]
        for place, device in enumerate(self.devices, 1):
            index = sum(kind == device.kind for _, kind, _ in workers)
            workers.append((f"{device.kind}{index}", device.kind, place))
        return workers
