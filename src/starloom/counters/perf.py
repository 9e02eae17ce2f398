"""`perf_event_open`: which events can be counted, in which groups, and their scaled counts."""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.counters import events
from starloom.counters.errors import CounterError, out_of_files
from starloom.counters.events import Event

_SYSCALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}
_ATTRIBUTES = struct.Struct("<IIQQQQQIIQQ")  # perf_event_attr, as far as config2
_TIMES, _GROUP = 1 | 2, 8  # read formats
_DISABLED, _INHERIT, _ENABLE_ON_EXEC = 1, 1 << 1, 1 << 12
_NOT_USER, _NOT_KERNEL, _NOT_HYPERVISOR = 1 << 4, 1 << 5, 1 << 6
_CLOSE_ON_EXEC = 8
_ENABLE = 0x20002400 if os.uname().machine == "ppc64le" else 0x2400
_DENIED = (errno.EACCES, errno.EPERM)
_UNSUPPORTED = (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP, errno.EINVAL)
_PARANOID = Path("/proc/sys/kernel/perf_event_paranoid")

NEVER_RAN = CounterError(
    "it never got a hardware counter",
    "Ask for fewer events, measure for longer, or stop other profilers",
    "busy",
)


def attributes(event: Event, flags: int = 0, read_format: int = _TIMES) -> bytes:
    flags |= 0 if event.user else _NOT_USER | _NOT_HYPERVISOR
    flags |= _NOT_KERNEL | _NOT_HYPERVISOR if event.kernel is False else 0
    head = event.type, _ATTRIBUTES.size, event.config
    return _ATTRIBUTES.pack(*head, 0, 0, read_format, flags, 0, 0, event.config1, event.config2)


@cache
def _syscall() -> Any:
    call = ctypes.CDLL(None, use_errno=True).syscall
    call.argtypes = [ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 4]
    return call


def open_event(packed: bytes, thread: int, leader: int) -> int:
    number = _SYSCALLS.get(os.uname().machine)
    if number is None or sys.platform != "linux":
        raise OSError(errno.ENOSYS, "not on this system")
    buffer = ctypes.create_string_buffer(packed)  # the kernel may write to it
    descriptor: int = _syscall()(number, buffer, thread, -1, leader, _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def open_group(group: Sequence[Event], thread: int, flags: int, closing: ExitStack) -> list[int]:
    """The leader starts disabled: members that join a running group may stay out for a while."""
    opened: list[int] = []
    for event in group:
        packed = attributes(event, flags & _INHERIT if opened else flags | _DISABLED)
        opened.append(open_event(packed, thread, opened[0] if opened else -1))
        closing.callback(os.close, opened[-1])
    if not flags & _ENABLE_ON_EXEC:
        enable(opened[0])
    return opened


def enable(leader: int) -> None:
    fcntl.ioctl(leader, _ENABLE, 0)


def read_event(descriptor: int) -> tuple[int, ...]:
    """The count, the time enabled and the time running."""
    return struct.unpack("QQQ", os.read(descriptor, 24))


def explain(error: OSError, alone: Event | None = None) -> CounterError:
    """`alone` is the event, if it was tried by itself. Otherwise each has opened before."""
    code = error.errno
    if refusal := out_of_files(error):
        return refusal
    if code == errno.ENOSYS:
        return CounterError("this system has no perf_event_open", "Use Linux", "absent")
    # The kernel checks permission first, but no permission would help here.
    no_pmu = alone and alone.needs_core_pmu and events.has_core_pmu() is False
    if no_pmu and code in _DENIED + _UNSUPPORTED:
        remedy = "In a virtual machine, turn on its virtual PMU. See `starloom counters list`"
        return CounterError("this machine has no PMU for hardware events", remedy, "absent")
    if code in _DENIED:
        return _denial(alone)
    # A group that does not fit gives EINVAL on x86 and Arm, and E2BIG if it can't be read at once.
    if code in (errno.ENOSPC, errno.E2BIG) or (code == errno.EINVAL and alone is None):
        remedy = "Ask for fewer events, or stop other profilers"
        return CounterError("there are too many events for the free counters", remedy, "busy")
    if code == errno.EINVAL and alone and not (alone.user and alone.kernel is not False):
        why = "the kernel refuses it, perhaps because its PMU can't tell user from kernel"
        return CounterError(why, "Leave out the :u or :k", "absent")
    if code in _UNSUPPORTED:
        remedy = "See `starloom counters list`"
        return CounterError("this CPU or kernel has no such counter", remedy, "absent")
    if code == errno.EBUSY:
        return CounterError("another profiler holds the counters", "Stop it", "busy")
    return CounterError(f"perf_event_open failed ({error.strerror})")


def _denial(event: Event | None) -> CounterError:
    needed, level = 2 if event and event.kernel is False else 1, None
    with suppress(OSError, ValueError):
        level = int(_PARANOID.read_text())
    if level is not None and level <= needed:
        why = (
            f"a filter or security module denies permission, though perf_event_paranoid is {level}"
        )
        return CounterError(why, "In a container, grant CAP_PERFMON", "permission")
    return CounterError(
        f"counting it needs permission (perf_event_paranoid is {level or 'unknown'})",
        "Grant CAP_PERFMON, which also opens a container's filter, or: "
        f"sudo sysctl kernel.perf_event_paranoid={needed}",
        "permission",
    )


@dataclass
class Plan:
    """Names, tried on the calling thread and packed into groups that the hardware can hold."""

    groups: list[list[Event]] = field(default_factory=list)
    parts: dict[str, list[Event]] = field(default_factory=dict)  # of each countable name
    missing: dict[str, CounterError] = field(default_factory=dict)
    user_only: list[str] = field(default_factory=list)  # for want of permission

    @classmethod
    def of(cls, names: Iterable[str]) -> "Plan":
        plan = cls()
        for name in names:
            try:
                asked = events.parse(name)
                plan.parts[name] = [_allowed(event) for event in asked]
            except CounterError as error:
                plan.missing[name] = error
                continue
            if plan.parts[name] != asked:
                plan.user_only.append(name)
            for event in plan.parts[name]:
                plan._place(event)
        return plan

    def _place(self, event: Event) -> None:
        if any(event in group for group in self.groups):
            return
        for group in self.groups:
            if group[0].pmu == event.pmu and _runs_together([*group, event]):
                group.append(event)
                return
        self.groups.append([event])

    def unit(self, name: str) -> str:
        return self.parts[name][0].unit if name in self.parts else ""

    def group_attributes(self) -> list[list[bytes]]:
        """What a worker passes to the kernel to open its own groups, each read with one call."""
        return [
            [attributes(e, 0 if i else _DISABLED, _TIMES | _GROUP) for i, e in enumerate(group)]
            for group in self.groups
        ]

    def scaled(self, name: str, raw: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Estimates, NaN where never counted, and the share of the time that they rest on.

        `raw[..., event, :]` holds differences of count, time enabled and time running, with the
        events in the order of the groups.
        """
        order = [event for group in self.groups for event in group]
        parts = raw[..., [order.index(event) for event in self.parts[name]], :].astype(float)
        count, running = parts[..., 0].sum(-1), parts[..., 2].sum(-1)
        enabled = np.maximum(parts[..., 1].max(-1), running)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.where(running > 0, running / enabled, 0.0)
            return np.where(running > 0, count / share * self.parts[name][0].scale, np.nan), share


def _allowed(event: Event) -> Event:
    """The event, without the kernel's side if that is not allowed."""
    if event.kernel is False and event.only_in_kernel:
        raise CounterError("it happens only in the kernel", "Leave out the :u", "absent")
    if (error := _refusal_of(event)) is None:
        return event
    if error.errno in _DENIED and event.kernel is None and not event.only_in_kernel:
        in_user_space = replace(event, kernel=False)
        if (second := _refusal_of(in_user_space)) is None:
            return in_user_space
        # This may show that it does not exist. But some PMUs just can't leave the kernel out.
        if second.errno in _DENIED:
            event = in_user_space
        elif event.needs_core_pmu or second.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            error = second
    raise explain(error, event)


def _refusal_of(event: Event) -> OSError | None:
    try:
        os.close(open_event(attributes(event, _DISABLED), 0, -1))
    except OSError as error:
        return error.with_traceback(None)
    return None


def _runs_together(group: list[Event]) -> bool:
    """The kernel accepts a group that never runs when, say, its watchdog holds one counter."""
    with ExitStack() as closing:
        try:
            leader = open_group(group, 0, 0, closing)[0]
            if read_event(leader)[2] > 0:
                return True
            # Alone it may not run either, on the other kind of core: then trust the kernel.
            return read_event(open_group(group[:1], 0, 0, closing)[0])[2] == 0
        except OSError:
            return False


class OpenCounters:
    """A plan's groups on the calling "thread", the whole "process", or its next "command"."""

    def __init__(self, plan: Plan, scope: str, closing: ExitStack) -> None:
        self._closing = closing
        self._descriptors: list[tuple[int, int]] = []  # each with its event's place in the plan
        self.failed: dict[Event, CounterError] = {}
        flags = {"thread": 0, "process": _INHERIT, "command": _INHERIT | _ENABLE_ON_EXEC}[scope]
        threads = [0]
        if scope == "process" and plan.groups:
            try:
                threads = list(map(int, os.listdir("/proc/self/task")))
            except OSError as error:
                if not (refusal := out_of_files(error)):
                    raise
                threads = []
                self.failed = {event: refusal for group in plan.groups for event in group}
        self._count = 0
        for group in plan.groups:
            self._open(group, threads, flags)
            self._count += len(group)
        self._start = self._read()

    def _open(self, group: list[Event], threads: list[int], flags: int) -> None:
        opened: list[tuple[int, int]] = []
        with ExitStack() as closing:
            for thread in threads:
                try:
                    opened += enumerate(open_group(group, thread, flags, closing), self._count)
                except ProcessLookupError:  # it ended meanwhile
                    continue
                except OSError as error:  # a count without one thread would be wrong
                    closing.close()
                    self.failed.update(dict.fromkeys(group, explain(error)))
                    return
            self._descriptors += opened
            self._closing.push(closing.pop_all())

    def _read(self) -> NDArray[np.int64]:
        readings = [(place, read_event(descriptor)) for place, descriptor in self._descriptors]
        totals = np.zeros((self._count, 3), np.int64)
        for place, reading in readings:
            totals[place] += reading
        return totals

    def differences(self) -> NDArray[np.int64]:
        return self._read() - self._start
