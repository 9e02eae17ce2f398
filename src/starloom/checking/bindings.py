"""An implementation of a task, together with arguments that it can take."""

import copy
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking import fills, findings
from starloom.checking.byte_sets import Array
from starloom.checking.calls import Call
from starloom.checking.findings import Name
from starloom.checking.guard_zones import call_guarded
from starloom.checking.nodes import Node, Reach
from starloom.checking.ports import Port, overlaps, port_of
from starloom.checking.rebinding import rebinds
from starloom.checking.watch import Watch
from starloom.data.arguments.kinds import Kind
from starloom.devices.base import Device
from starloom.tasks.definition import Implementation


class Binding:
    """One implementation, with arguments in the memory that it works in."""

    def __init__(
        self, call: Call, number: int, roots: list[Any], nodes: list[Node], device: Device | None
    ) -> None:
        """`roots` are the arguments and then the task's functions."""
        self.call, self.number, self.device = call, number, device
        self.nodes, self._roots = nodes, roots
        self.ports = {
            node: port_of(node, device)
            for node in nodes
            if node.kind in (Kind.ARRAY, Kind.RESIDENT) and (node.is_written or not node.may_move)
        }
        self.arguments = [node for node in self.ports if node.has(Reach.ARGUMENT)]
        self.written = [node for node in self.ports if node.is_written]
        self.reduced = [node for node in self.written if node.reduction and node.given.size]
        self.shared = overlaps(list(self.ports.values())) if self.written else {}
        # One that shares memory with something else in the call may hold an input.
        self.outs = [
            node
            for node in self.written
            if node.is_out and node.has(Reach.DIRECT) and node.is_plain and not node.may_move
            if node.given.size and not self.shared[self.ports[node]]
        ]

    @property
    def implementation(self) -> Implementation:
        return self.call.task.definition.implementations[self.number]

    def __str__(self) -> str:
        return f"{self.implementation.label} on {self.implementation.kind}"

    def for_implementation(self, number: int, device: Device | None) -> "Binding":
        """With copies of the arguments, if that is another device."""
        other = copy.copy(self)
        other.number, other.device = number, device
        if device is self.device:
            return other
        other.ports = dict(self.ports)
        copies: dict[object, Any] = {}
        for node in self.arguments:
            port = self.ports[node]
            if (key := key_of(port.array)) not in copies:
                copies[key] = _copied_to(device, port)
            other.ports[node] = port.moved_to(copies[key], device)
        given = self._roots[: len(self.call.plan.slots)]
        function = self._roots[len(given) + number]
        *given, function = _core.replace_arrays(
            (*given, function), lambda array: copies.get(key_of(array), array)
        )
        other._roots = [*given, *[function] * len(self.call.task.definition.implementations)]
        return other

    def run(self) -> object:
        values, native = self._roots[: len(self.call.plan.slots)], self.implementation.native
        if native is None:
            return self._call(values)
        return call_guarded(self._call, native, values, [*self.ports.values()], self.call.site)

    def _call(self, values: list[Any]) -> object:
        if self.number == 0 and self.implementation.native:
            return self.call.task(*values).result()  # inside a task, so it runs at once
        keywords = self.call.plan.keywords
        function, count = self._roots[len(values) + self.number], len(values) - len(keywords)
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    def fill(self, node: Node, fill: fills.Fill, original: Array) -> Array:
        # The seed varies, lest a task copy an earlier call's poison out of recycled memory.
        return fills.filled(original, fill, self.call.serial << 32 | self.outs.index(node))

    def watch(self, everything: bool) -> Watch:
        declared = [p for n, p in self.ports.items() if n.is_written or n.has(Reach.ARGUMENT)]
        if not everything:
            return Watch(declared, beside=False)
        has_resident = any(node.kind == Kind.RESIDENT for node in self.arguments)
        reachable = [
            port
            for node, port in self.ports.items()
            if not (node.is_written or node.has(Reach.ARGUMENT))
            # A resident might be the same memory as another.
            if (node.object.flags.writeable if node.kind == Kind.ARRAY else not has_resident)
        ]
        if any(node.kind == Kind.OPAQUE for node in self.nodes):  # it may stand for any memory
            return Watch(declared, reachable, beside=False)
        return Watch(declared, reachable, self.call.in_scope)

    def require_written(self, poisons: dict[Node, Array]) -> None:
        """What a single run shows."""
        for node, poison in poisons.items():
            masks = fills.surely_unwritten(self.ports[node].read(), poison)
            if where := fills.describe(masks, poison.shape):
                self.require_no_rebinding(node.name, all(mask.all() for mask in masks))
                raise findings.unwritten(self.call.site, node.name, where, or_read=True)

    def require_no_rebinding(self, name: Name, is_untouched: bool) -> None:
        if is_untouched and self.rebinds(name):
            raise findings.lost_write(self.call.site, name)

    def rebinds(self, name: Name) -> bool:
        return rebinds(self.implementation.source, name.path)


def key_of(array: object) -> object:
    """On a device, arrays are the same object or else apart."""
    return _core.view_key(array) if isinstance(array, np.ndarray) else id(array)


def _copied_to(device: Device | None, port: Port) -> Any:
    values = np.array(port.read(), order="C")
    if device is None:
        return values
    buffer = device.allocate(values.nbytes) if values.size else None
    made = port.moved_to(device.array(buffer, values.shape, values.dtype), device)
    made.write(values)
    return made.array
