"""A value as one message: its arrays' memory, a pickle of the rest, and then their layout."""

import io
import pickle
import struct
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from starloom.data.arguments.objects import attributes, set_attributes
from starloom.data.host_view import address_of, array_at

Array = NDArray[Any]
Payload = np.ndarray[tuple[int], np.dtype[np.uint8]]
_LENGTHS = struct.Struct("<qq")
_ALIGNMENT = 64
_MOST_COMPARED = 16


class Place(NamedTuple):
    """Where an array is in a payload."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def view(self, payload: Payload) -> Array:
        return np.ndarray(self.shape, self.dtype, payload, self.offset, self.strides)


class Encoder(pickle.Pickler):
    """`refer(object)` may give a tuple that the decoder's `resolve` turns into an object."""

    def __init__(self, refer: Callable[[object], tuple[Any, ...] | None] | None = None) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=4)  # version 5 would keep a view read-only
        self._refer = refer
        self._numbers: dict[int, int] = {}
        self.arrays: list[Array] = []
        self.places: list[Place] = []

    def persistent_id(self, item: Any) -> object:
        if self._refer and (reference := self._refer(item)) is not None:
            return reference
        if type(item) is not np.ndarray or item.dtype.hasobject:
            return None
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self.arrays)
            self.arrays.append(item)
        return self._numbers[id(item)]

    def reducer_override(self, item: Any) -> Any:
        """NumPy's own pickle of a subclass drops its attributes, and copies its memory."""
        if not isinstance(item, np.ndarray) or type(item) in (np.ndarray, type(np.ma.masked)):
            return NotImplemented
        named = {k: None if k == "_mmap" else v for k, v in attributes(item).items()}
        elements = np.ndarray.view(item, np.ndarray)
        return np.ndarray.view, (elements, type(item)), named, None, None, set_attributes

    def encode(self, value: object) -> Payload:
        self.dump(value)
        value_end = self._stream.tell()
        self.places, copies, end = _lay_out(self.arrays)
        pickle.dump([tuple(place) for place in self.places], self._stream)
        self._stream.write(_LENGTHS.pack(value_end, self._stream.tell() - value_end))
        payload = np.zeros(end + self._stream.tell(), np.uint8)
        for place, array in copies:
            place.view(payload)[...] = array
        payload.data[end:] = self._stream.getbuffer()
        return payload


class Decoder(pickle.Unpickler):
    def __init__(self, payload: Payload, resolve: Callable[..., object] | None = None) -> None:
        end = len(payload) - _LENGTHS.size
        value_size, places_size = _LENGTHS.unpack_from(payload.data, end)
        middle = end - places_size
        super().__init__(io.BytesIO(payload.data[middle - value_size : middle]))
        self._resolve = resolve
        self.memory = payload[: middle - value_size]
        self.arrays = [
            Place(*place).view(payload) for place in pickle.loads(payload.data[middle:end])
        ]

    def persistent_load(self, reference: Any) -> object:
        if self._resolve and isinstance(reference, tuple):
            return self._resolve(*reference)
        return self.arrays[reference]


def encode(value: object) -> Payload:
    return Encoder().encode(value)


def decode(payload: Payload) -> Any:
    return Decoder(payload).load()


def _lay_out(arrays: list[Array]) -> tuple[list[Place], list[tuple[Place, Array]], int]:
    """Each array's place, what to copy where, and the size of it all."""
    places: dict[int, Place] = {}
    copies, end = [], 0
    for group in _sharing_memory(arrays):
        if len(group) == 1:
            (source,) = group
            order: Any = "F" if source.flags.fnc else "C"
            strides = np.empty(source.shape, source.dtype, order).strides
            copies.append((Place(end, source.shape, strides, source.dtype), source))
            places[id(source)], size = copies[-1][0], source.nbytes
        else:  # the whole span, so that they share memory as they did
            lows, highs = zip(*map(byte_bounds, group), strict=True)
            low, size = min(lows), max(highs) - min(lows)
            end += low % _ALIGNMENT
            span = array_at(low, (size,), (1,), np.dtype(np.uint8), group).view(np.uint8)
            copies.append((Place(end, (size,), (1,), span.dtype), span))
            for array in group:
                offset = end + address_of(array) - low
                places[id(array)] = Place(offset, array.shape, array.strides, array.dtype)
        end = (end + size) // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
    return [places[id(array)] for array in arrays], copies, end


def _sharing_memory(arrays: list[Array]) -> Iterator[list[Array]]:
    """Groups, in the order of their first arrays. No array shares memory with another group."""
    groups: list[list[int]] = [[i] for i, array in enumerate(arrays) if not array.nbytes]
    reach = 0
    for (low, high), i in sorted((byte_bounds(a), i) for i, a in enumerate(arrays) if a.nbytes):
        if low >= reach:
            groups.append([])
        groups[-1].append(i)
        reach = max(reach, high)
    for numbers in sorted(groups, key=min):
        group = [arrays[i] for i in sorted(numbers)]
        # Two columns of a large matrix should not bring the rest of it along.
        if len(group) > _MOST_COMPARED or any(_may_share(*two) for two in combinations(group, 2)):
            yield group
        else:
            yield from ([array] for array in group)


def _may_share(a: Array, b: Array) -> bool:
    return bool(np.may_share_memory(a, b, max_work=1000))  # type: ignore[arg-type]
