"""Reads and puts back what a body can change, so that it can run again from the same state."""

import pickle
import random
from typing import Any

import numpy as np

from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.devices.base import Device


class GivenArray:
    """An array as a body gets it. `device` is None for the host."""

    def __init__(self, array: Any, device: Device | None) -> None:
        self.array, self.device = array, device

    def read(self) -> np.ndarray:
        """A copy of its elements, on the host."""
        if self.device is None:
            return np.array(self.array)
        if not self.array.size:
            return np.empty(self.array.shape, self.array.dtype)
        self.device.mark()  # starts any launches that are being held back
        return self.device.read(self.array)

    def write(self, values: np.ndarray) -> None:
        if self.device is None:
            np.asarray(self.array)[...] = values
        elif values.size:
            self.device.mark()
            self.device.write(self.array, np.array(values, order="C", copy=None))


def given_array(node: Node, device: Device | None) -> tuple[Any, Device | None]:
    """What a body on this device gets for an array or a resident, and where that is."""
    if node.kind == Kind.RESIDENT and not node.is_direct:
        return node.object.array, node.object.home
    is_on_host = isinstance(node.given, np.ndarray) and not (device and node.is_argument)
    return node.given, None if is_on_host else device


class RandomState:
    """Saves and restores a random generator, with the methods of a `_core.Holder`."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def read(self) -> tuple[Any, ...]:
        source = self._source
        is_bits = isinstance(source, np.random.BitGenerator)  # whose pickle has its seeds too
        return (pickle.dumps(source.state if is_bits else source.__getstate__()),)

    def holds(self, parts: tuple[Any, ...]) -> bool:
        return self.read() == parts

    def restore(self, parts: tuple[Any, ...]) -> None:
        if isinstance(self._source, np.random.BitGenerator):
            self._source.state = pickle.loads(parts[0])
        else:
            self._source.__setstate__(pickle.loads(parts[0]))


def random_source(node: Node) -> object:
    """What a `RandomState` takes for this node. None if it is no generator that can be put back."""
    if node.kind != Kind.GENERATOR:
        return None
    if isinstance(node.object, np.random.RandomState):  # it caches a normal deviate too
        return node.object
    state = node.detail
    return state if isinstance(state, random.Random | np.random.BitGenerator) else None
