"""Gives a call to its task's other implementations, and compares their outcomes with its own."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.arrays import BodyArray
from starloom.checking.comparison import Tolerance
from starloom.checking.findings import DISAGREEMENT
from starloom.checking.invocation import Invocation
from starloom.checking.reruns import Abandoned, Outcome, Reruns
from starloom.devices.base import Device
from starloom.devices.registry import number_of


def check(reruns: Reruns, devices: Sequence[Device]) -> None:
    own, stated = reruns.body, reruns.body.call.task.definition.tolerance
    if stated == math.inf or reruns.drew_numbers:
        return
    tolerance = Tolerance(stated, reruns.inputs)
    for other in _alternatives(own, devices):
        with suppress(Abandoned):
            outcome = _declared_part(reruns.run({}, other), other.device is own.device)
            found = reruns.real.difference(outcome, tolerance)
            if found is None or (outcome.error and not _is_allowed(own, other.implementation.kind)):
                continue
            reruns.confirm(outcome, tolerance, {}, other)
            advice = "" if outcome.error else " If that is rounding, raise sl.task(tolerance=...)."
            raise own.call.site.finding(
                DISAGREEMENT,
                found[0],
                first=str(own),
                second=str(other),
                how=f"{found[1]}.{advice}",
            ) from outcome.error


def _declared_part(outcome: Outcome, is_on_same_device: bool) -> Outcome:
    """Implementations need not change the same variables. Another device gets copied holders."""
    compared = {
        node: value
        for node, value in outcome.values.items()
        if node is None or (node.is_declared and (is_on_same_device or not node.holder))
    }
    return Outcome(compared, outcome.error)


def _is_allowed(own: Invocation, kind: str) -> bool:
    return bool(own.call.allowed_kinds >> number_of(kind) & 1)


def _alternatives(own: Invocation, devices: Sequence[Device]) -> Iterator[Invocation]:
    """Those for the CPU serve as the reference even for a call that `on=` keeps off it."""
    for number, implementation in enumerate(own.call.task.definition.implementations):
        kind = implementation.kind
        if number == own.number or number in own.call.task.unrepeatable:
            continue
        if kind == own.implementation.kind:
            yield _moved(own, number, own.device)
        elif kind == "cpu":
            yield _moved(own, number, None)
        elif _is_allowed(own, kind):
            device = next((each for each in devices if each.kind == kind), None)
            if device is not None and _fits(own, device):
                with suppress(MemoryError):
                    yield _moved(own, number, device)


def _fits(own: Invocation, device: Device) -> bool:
    """Whether the runtime could have run the call on that device."""
    refused = device.refused_dtypes
    for node in own.arguments:
        array, others = own.arrays[node].array, own.shared.get(own.arrays[node], ())
        if node.stays_on_host or array.nbytes > device.largest_buffer:
            return False
        if array.dtype.hasobject or not array.dtype.isnative or array.dtype.char in refused:
            return False
        if node.is_written and any(_key_of(other.array) != _key_of(array) for other in others):
            return False
    return True


def _moved(own: Invocation, number: int, device: Device | None) -> Invocation:
    """The call for another implementation, with copies of the arguments if on another device."""
    other = copy.copy(own)
    other.number, other.device = number, device
    if device is own.device:
        return other
    other.arrays = dict(own.arrays)
    copies: dict[object, Any] = {}
    for node in own.arguments:
        if (key := _key_of(own.arrays[node].array)) not in copies:
            copies[key] = _copied_to(device, own.arrays[node])
        other.arrays[node] = BodyArray(node, copies[key], device)
    *other.values, function = _core.replace_arrays(
        (*own.values, own.functions[number]), lambda array: copies.get(_key_of(array), array)
    )
    other.functions = [function] * len(own.functions)
    return other


def _key_of(array: object) -> object:
    """On a device, arrays are the same object or else apart."""
    return _core.view_key(array) if isinstance(array, np.ndarray) else id(array)


def _copied_to(device: Device | None, source: BodyArray) -> Any:
    values = np.array(source.read(), order="C")
    if device is None:
        return values
    buffer = device.allocate(values.nbytes) if values.size else None
    made = BodyArray(source.origin, device.array(buffer, values.shape, values.dtype), device)
    made.write(values)
    return made.array
