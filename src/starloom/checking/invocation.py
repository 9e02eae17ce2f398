"""One implementation of a task, together with the arguments of one call."""

from typing import Any

import numpy as np

from starloom.checking import fills
from starloom.checking.arrays import PLAIN_ARRAYS, BodyArray, may_move, overlaps
from starloom.checking.byte_sets import Array
from starloom.checking.calls import Call
from starloom.checking.side_effects import can_be_repeated
from starloom.checking.stray_writes import Watch, call_with_guard_zones
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.devices.base import Device
from starloom.runtime.retries import Attempts
from starloom.tasks.definition import Implementation


class Invocation:
    def __init__(
        self, call: Call, number: int, roots: list[Any], nodes: list[Node], device: Device | None
    ) -> None:
        """`number` chooses the implementation. `roots` are the arguments and then the functions."""
        self.call, self.number, self.nodes, self.device = call, number, nodes, device
        self.values, self.functions = roots[: len(call.plan.slots)], roots[len(call.plan.slots) :]
        self.arrays = {
            node: BodyArray.of(node, device)
            for node in nodes
            if node.kind in (Kind.ARRAY, Kind.RESIDENT) and (node.is_written or not may_move(node))
        }
        self.arguments = [node for node in self.arrays if node.is_argument]
        self.written = [node for node in self.arrays if node.is_written]
        self.reduced = [node for node in self.written if node.reduction and node.given.size]
        self.shared = overlaps(list(self.arrays.values())) if self.written else {}
        self.outs = list(filter(self._can_be_filled, self.written))

    @property
    def implementation(self) -> Implementation:
        return self.call.task.definition.implementations[self.number]

    def __str__(self) -> str:
        return f"{self.implementation.label} on {self.implementation.kind}"

    def run(self) -> object:
        retries = self.call.task.definition.retries
        if not retries.most or (self.number == 0 and self.implementation.native):  # see `_call`
            return self._attempt()
        attempts = Attempts(self.call.task.name, retries, self.nodes, self.device)
        while True:
            try:
                return self._attempt()
            except BaseException as error:
                if not attempts.start_again(error):
                    raise

    def _attempt(self) -> object:
        if (native := self.implementation.native) is None:
            return self._call(self.values)
        arrays = list(self.arrays.values())
        return call_with_guard_zones(self._call, native, self.values, arrays, self.call.site)

    def can_be_repeated(self) -> bool:
        """Whether a check needs extra runs, and their effects can be undone."""
        task = self.call.task
        return (
            bool(self.outs or self.reduced or len(self.functions) > 1)
            and self.number not in task.unrepeatable
            and can_be_repeated(task, self.nodes)
        )

    def fill(self, node: Node, fill: fills.Fill, original: Array) -> Array:
        # The seed varies, lest a task copy an earlier call's poison out of recycled memory.
        return fills.filled(original, fill, self.call.serial << 32 | self.outs.index(node))

    def watch(self, everything: bool) -> Watch:
        """Watches the inputs. `everything` adds the memory that other threads might write too."""
        declared = [a for node, a in self.arrays.items() if node.is_written or node.is_argument]
        if not everything:
            return Watch(declared, beside=False)
        has_resident = any(node.kind == Kind.RESIDENT for node in self.arguments)
        captured = [
            array
            for node, array in self.arrays.items()
            if not (node.is_written or node.is_argument)
            # A resident might be the same memory as another.
            if (node.object.flags.writeable if node.kind == Kind.ARRAY else not has_resident)
        ]
        if any(node.kind == Kind.OPAQUE for node in self.nodes):  # it may stand for any memory
            return Watch(declared, captured, beside=False)
        return Watch(declared, captured, self.call.in_scope)

    def _call(self, values: list[Any]) -> object:
        if self.number == 0 and self.implementation.native:
            return self.call.original(*values).result()  # inside a task, so it runs at once
        keywords = self.call.plan.keywords
        count = len(values) - len(keywords)
        named = dict(zip(keywords, values[count:], strict=True))
        return self.functions[self.number](*values[:count], **named)

    def _can_be_filled(self, node: Node) -> bool:
        outer = node.parent and node.parent.object
        if isinstance(outer, np.ndarray) and type(outer) not in PLAIN_ARRAYS:
            return False
        is_out = node.is_out and node.is_direct and not may_move(node) and node.given.size
        # One that shares memory with something else in the call may hold an input.
        return bool(is_out and not self.shared[self.arrays[node]])
