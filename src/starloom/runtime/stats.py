"""`sl.Stats`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a runtime has done so far. Under MPI, the figures are this rank's.

    Attributes:
        makespan_s: From the first submission to the end of the last task.
        tasks_by_device: The tasks that ran, by kind of device.
        bytes_moved: To and from devices, and in messages.
        messages_sent: To other ranks.
        disk_bytes_written: What this process has moved to its spill file.
        disk_bytes_read: What it has moved back. The page cache may have served some of it.
        disk_s: The workers' time for both.
        device_time_s: By kind of accelerator, from the devices' events. For tasks under 200 µs it
            is an estimate, from one in every 2,048.
        joules: What a simulation predicts: idle power for the makespan, plus what each task draws
            above it. It is `None` unless every task has a known energy or power.
    """

    makespan_s: float = 0.0
    tasks_by_device: dict[str, int] = field(default_factory=lambda: {"cpu": 0})
    bytes_moved: int = 0
    messages_sent: int = 0
    disk_bytes_written: int = 0
    disk_bytes_read: int = 0
    disk_s: float = 0.0
    device_time_s: dict[str, float] = field(default_factory=dict)
    joules: float | None = None
