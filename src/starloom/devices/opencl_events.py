"""Waiting for OpenCL's events and timing them, for the queues of tasks and of array kernels."""

import pyopencl

from starloom.devices.base import Event


class OpenCLEvents:
    def wait(self, event: Event) -> None:
        event.wait()
        if (status := event.command_execution_status) < 0:
            raise RuntimeError(pyopencl.status_code.to_string(status, "OpenCL error %d"))

    def seconds_between(self, start: Event, end: Event) -> float:
        return max(float(end.profile.end - start.profile.end), 0) * 1e-9
