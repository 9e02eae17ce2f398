"""Whether other threads of the program have run, and so might have made a change."""

import sys
import threading
import time

# Their threads serve output, debuggers and test runners, and touch no data of the program's.
_BYSTANDERS = {
    "starloom",
    "ipykernel",
    "IPython",
    "tqdm",
    "rich",
    "debugpy",
    "_pydevd_bundle",
    "pytest_timeout",
}


class OtherThreads:
    """Those that exist now. A thread that starts later is taken to be the body's own."""

    def __init__(self, caller: threading.Thread) -> None:
        others = [t for t in threading.enumerate() if t is not caller and _may_touch_data(t)]
        self._clocks = {thread: _cpu_ns(thread.native_id) for thread in others}

    def have_run(self) -> bool:
        return any(
            before is None or _cpu_ns(thread.native_id) != before
            for thread, before in self._clocks.items()
        )


class Activity:
    """Tells a body that computes from one that waits."""

    def __init__(self, is_on_device: bool) -> None:
        self._is_on_device = is_on_device  # then its thread sleeps while it computes
        self._thread = threading.get_native_id()
        self._cpu_ns, self._at_ns = _cpu_ns(self._thread), time.monotonic_ns()

    def has_computed(self) -> bool:
        """Since the last time. The share is low, since the machine may be loaded."""
        cpu_ns, at_ns = _cpu_ns(self._thread), time.monotonic_ns()
        if self._is_on_device or cpu_ns is None or self._cpu_ns is None:
            return self._is_on_device
        computed = cpu_ns - self._cpu_ns > 0.05 * (at_ns - self._at_ns)
        self._cpu_ns, self._at_ns = cpu_ns, at_ns
        return computed


def _may_touch_data(thread: threading.Thread) -> bool:
    if type(thread).__name__ == "_DummyThread":  # a worker
        return False
    work = getattr(thread, "function" if isinstance(thread, threading.Timer) else "_target", None)
    modules = (type(thread).__module__, getattr(work, "__module__", ""))
    return _BYSTANDERS.isdisjoint(str(module).partition(".")[0] for module in modules)


def _cpu_ns(native_id: int | None) -> int | None:
    if native_id is None or sys.platform != "linux":
        return None
    try:
        # The kernel's number for a thread's CPU clock. pthread_getcpuclockid makes the same one,
        # but may crash if the thread has just ended.
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None
