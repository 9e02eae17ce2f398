"""An implementation of a task, together with arguments that it can take."""

from functools import partial
from typing import Any

import numpy as np

from starloom.devices.base import Device
from starloom.runtime.checking import fills, findings
from starloom.runtime.checking.byte_sets import Array
from starloom.runtime.checking.calls import Call
from starloom.runtime.checking.findings import Name
from starloom.runtime.checking.guard_zones import call_guarded
from starloom.runtime.checking.ports import Port, leaves, overlaps
from starloom.runtime.checking.reach import Via
from starloom.runtime.checking.rebinding import rebinds
from starloom.runtime.checking.twins import call_body
from starloom.runtime.checking.watch import Watch
from starloom.runtime.modes import MODES

# Other subclasses, such as masked arrays, have state besides their elements.
_PLAIN_ARRAYS = (np.ndarray, np.memmap, np.recarray, np.matrix)


class Binding:
    """One implementation, with arguments in the memory that it works in."""

    def __init__(self, call: Call, number: int, values: list[Any], device: Device | None) -> None:
        self.call, self.number, self.values, self.device = call, number, values, device
        self.implementation = call.task._implementations[number]
        self.ports = [
            Port(name, mode, leaf, device)
            for outer, mode, value in zip(call.names, call.modes, values, strict=True)
            for name, leaf in leaves(outer, value)
            if (device.is_array(leaf) if device else isinstance(leaf, np.ndarray))
        ]
        self.shared = overlaps(self.ports) if len(self.ports) > 1 else {}
        self.is_plain = device is not None or all(
            type(p.array) in _PLAIN_ARRAYS for p in self.ports
        )
        # One that shares memory with another argument may hold an input.
        self.outs = [
            port
            for port in self.ports
            if port.is_out and port.array.size and not self.shared.get(port)
            if device is not None or type(port.array) in _PLAIN_ARRAYS
        ]
        inside = [found for found in call.reach.arrays if found.via is Via.WRITTEN]
        self.inner = [Port(n, MODES["InOut"], a, None) for n, a, _ in inside if a.flags.writeable]
        self.written = [port for port in self.ports if port.is_written] + self.inner

    def __str__(self) -> str:
        return f"{self.implementation.label} on {self.implementation.kind}"

    def run(self) -> object:
        call, native = self.call, self.implementation.native
        body = partial(call_body, call.task, self.number, call.plan)
        if native is None:
            return body(self.values)
        return call_guarded(body, native, self.values, self.ports, call.site)

    def fill(self, port: Port, fill: fills.Fill) -> Array:
        # The seed varies, lest a task copy an earlier call's poison out of recycled memory.
        seed = self.call.serial << 20 | self.outs.index(port) % 2**20
        return fills.filled(tuple(port.array.shape), port.array.dtype, fill, seed)

    def watch(self, everything: bool) -> Watch:
        if not everything:
            return Watch(self.ports + self.inner, beside=False)
        reach = self.call.reach
        reachable = [
            Port(name, None, array, None)
            for name, array, via in reach.arrays
            if via is not Via.WRITTEN and array.flags.writeable
        ]
        if reach.residents and not self.call.has_resident():  # which might be the same memory
            reachable += [
                Port(n, None, r._array, r.home)
                for n, r, v in reach.residents
                if v is not Via.WRITTEN
            ]
        return Watch(self.ports + self.inner, reachable, self.call.in_scope)

    def require_written(self, poisons: dict[Port, Array], after: dict[Port, Array]) -> None:
        """What a single run shows."""
        for port, poison in poisons.items():
            masks = fills.surely_unwritten(after[port], poison)
            if where := fills.describe(masks, poison.shape):
                self.require_no_rebinding(port.name, all(mask.all() for mask in masks))
                raise findings.unwritten(self.call.site, port.name, where, or_read=True)

    def require_no_rebinding(self, name: Name, is_untouched: bool) -> None:
        if is_untouched and self.rebinds(name):
            raise findings.lost_write(self.call.site, name)

    def rebinds(self, name: Name) -> bool:
        return rebinds(self.implementation.source, name.path)
