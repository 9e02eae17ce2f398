"""`sl.Stats`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a runtime has done so far."""

    makespan_s: float = 0.0  # from the first submission to the end of the last task
    # The tasks that ran, by kind of device.
    tasks_by_device: dict[str, int] = field(default_factory=lambda: {"cpu": 0})
    bytes_moved: int = 0
    messages_sent: int = 0
    # What this process has moved to and from its spill file, and the workers' time for that.
    disk_bytes_written: int = 0
    disk_bytes_read: int = 0
    disk_s: float = 0.0
    # By kind of accelerator. It is estimated for short tasks.
    device_time_s: dict[str, float] = field(default_factory=dict)
    joules: float | None = None  # predicted by a simulation whose machine gives power
