"""`sl.Stats`."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starloom.runtime.cluster import Cluster

if TYPE_CHECKING:
    from starloom.runtime.assembly import Assembly

_LONGEST_SIMULATION_S = 3.8e9  # the clock stops at 4e9, in native/sim/timeline.hpp


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a runtime has done so far."""

    makespan_s: float  # from the first submission to the end of the last task
    tasks_by_device: dict[str, int]  # tasks that ran, by kind of device
    bytes_moved: int
    messages_sent: int
    device_time_s: dict[str, float]  # by kind of accelerator; estimated for short tasks
    joules: float | None = None  # predicted by a simulation whose machine gives power


NOTHING_YET = Stats(
    makespan_s=0.0, tasks_by_device={"cpu": 0}, bytes_moved=0, messages_sent=0, device_time_s={}
)


def gather_stats(parts: "Assembly", cluster: Cluster | None) -> Stats:
    _, _, ran, makespan_s = parts.session.counts()
    setup, joules = parts.setup, None
    if setup.simulated is not None:
        if makespan_s >= _LONGEST_SIMULATION_S:
            raise ValueError(
                "the simulated run takes over 120 years, which is beyond its clock. "
                "Are the machine's times in seconds, and its bandwidths in bytes per second?"
            )
        moved, messages, task_joules, (_, *busy_s) = parts.session.simulated_totals()
        if parts.costs.knows_joules and (task_joules or setup.idle_watts):
            joules = task_joules + setup.idle_watts * setup.nodes * makespan_s
    else:
        moved, messages = (cluster.bytes_sent, cluster.messages_sent) if cluster else (0, 0)
        moved += parts.offload.bytes_moved if parts.offload else 0
        busy_s = [worker.busy_s for worker in parts.offload.workers] if parts.offload else []
    tasks, device_time_s = Counter(cpu=ran[0]), dict[str, float]()
    for device, count, seconds in zip(setup.devices, ran[1:], busy_s, strict=True):
        tasks[device.kind] += count
        device_time_s[device.kind] = device_time_s.get(device.kind, 0.0) + seconds
    return Stats(
        makespan_s=makespan_s,
        tasks_by_device=dict(tasks),
        bytes_moved=moved,
        messages_sent=messages,
        device_time_s=device_time_s,
        joules=joules,
    )
