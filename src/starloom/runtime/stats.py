"""`sl.Stats`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a runtime has done so far."""

    makespan_s: float  # from the first submission to the end of the last task
    tasks_by_device: dict[str, int]  # tasks that ran, by kind of device
    bytes_moved: int
    messages_sent: int
    device_time_s: dict[str, float]  # by kind of accelerator; estimated for short tasks
    joules: float | None = None  # predicted by a simulation whose machine gives power
