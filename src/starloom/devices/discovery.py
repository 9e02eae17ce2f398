"""Finds the devices of the registered back ends, and chooses those that a runtime uses."""

import warnings
from collections.abc import Mapping, Sequence

from starloom.devices.base import Device, Unavailable
from starloom.devices.registry import back_end_of, back_ends

Counts = Mapping[str, int]  # the devices asked for, by kind; other kinds have their defaults

_LEAST_FREE_BYTES = 64 << 20  # with less, a library can't even load its kernels

_found: dict[str, list[Device]] = {}
_already_said: set[object] = set()


def find(kind: str) -> list[Device]:
    """Every device of a kind: the same objects each time. Raises Unavailable if there is none."""
    back_end = back_end_of(kind)
    if kind not in _found:
        if not (devices := list(back_end.devices())):
            raise Unavailable(f"no {kind} device was found", "Check its driver")
        for device in devices:
            device.kind = kind
        _found.setdefault(kind, devices)
    return list(_found[kind])


def exists(kind: str) -> bool:
    try:
        return bool(find(kind))
    except Unavailable:
        return False


def no_devices() -> dict[str, int]:
    """The counts that leave a runtime with CPUs alone."""
    return dict.fromkeys(back_ends(), 0)


def select(counts: Counts) -> list[Device]:
    """The first so many of each kind; with no count, those that its back end finds worth using."""
    chosen: list[Device] = []
    for kind, back_end in back_ends().items():
        if counts.get(kind):
            chosen += _first(kind, counts[kind])
        elif kind not in counts and back_end.may_have_devices():
            try:
                chosen += [device for device in find(kind) if back_end.is_wanted(device, chosen)]
            except Unavailable as missing:
                if missing.is_fault:
                    _say_once(kind, str(missing))
    return chosen


def _first(kind: str, count: int) -> list[Device]:
    try:
        found = find(kind)
    except Unavailable as missing:
        raise RuntimeError(f"{kind}={count} asks for a device, but {missing}") from None
    if count > len(found):
        raise RuntimeError(f"{kind}={count} asks for more than the {len(found)} device(s) found")
    return found[:count]


def open_devices(devices: Sequence[Device], counts: Counts) -> dict[Device, int]:
    """The free bytes of each that opens. One that does not is an error if its kind has a count."""
    free = {}
    for device in devices:
        count = counts.get(device.kind)
        try:
            if (nbytes := device.open()) < _LEAST_FREE_BYTES and count is None:
                raise MemoryError(f"only {nbytes >> 20} MiB of its memory are free")
        except Exception as error:  # each library has its own kinds
            label = f"{device.kind}:{find(device.kind).index(device)}"
            why = f"{label} ({device.name}) can't be opened: {error}"
            if count is not None:
                raise RuntimeError(f"{device.kind}={count} asks for a device, but {why}") from error
            _say_once(device, why)
        else:
            free[device] = nbytes
    return free


def _say_once(subject: object, why: str) -> None:
    if subject not in _already_said:
        _already_said.add(subject)
        warnings.warn(f"{why}. Starloom carries on without it.", RuntimeWarning, stacklevel=2)
