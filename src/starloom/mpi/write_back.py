"""A future's value that a task on another rank changes, and the way back for those changes.

Pickle numbers the objects that it meets in the same way at both ends. So the rank with the copy can
say what each of the original's objects holds now, and those are updated in place, aliases and all.
"""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from starloom._core import describe_value
from starloom.data.arguments.kinds import Kind, Rule
from starloom.data.arguments.objects import attributes, flat, set_attributes, slots_of
from starloom.data.host_view import address_of, array_at
from starloom.mpi.canonical import canonical_generator
from starloom.mpi.encoding import Array, Decoder, Encoder, Payload

_CHANGEABLE = (Kind.LIST, Kind.DICT, Kind.INSTANCE, Kind.CUSTOM, Kind.HANDLE, Kind.GENERATOR)


def _reached(value: object) -> Iterator[tuple[Any, Rule | None]]:
    """The objects in it that can change, each with its rule if that can refill it."""
    for node in describe_value(value, opens_data=False):
        if node.kind == Kind.GENERATOR:
            yield node.detail, None
        elif node.kind in _CHANGEABLE and node.is_argument:
            rule = node.detail if node.kind == Kind.CUSTOM else None
            if not type(node.object).__module__.startswith("starloom."):
                yield node.object, rule if rule and rule.assign else None


def _items(holder: Any, rule: Rule | None) -> Sequence[object]:
    """What it holds, apart from its attributes."""
    if rule and rule.parts:
        return tuple(rule.parts(holder))
    if type(holder) in (list, dict):
        return tuple(flat(holder) if type(holder) is dict else holder)
    if isinstance(holder, bytearray):
        return (bytes(holder),)
    if isinstance(holder, np.ndarray):
        return (
            np.ndarray.view(holder, np.ndarray).ravel().tolist() if holder.dtype.hasobject else ()
        )
    if isinstance(holder, np.random.BitGenerator):
        return (holder.state,)
    if isinstance(holder, random.Random):
        return (holder.getstate(),)
    if hasattr(holder, "__next__") or isinstance(holder, np.random.SeedSequence):
        return (canonical_generator(holder),)
    try:
        return (memoryview(holder).tobytes(),)
    except (TypeError, ValueError):
        return ()


def _refill(holder: Any, rule: Rule | None, items: Sequence[Any]) -> None:
    if rule and rule.assign:
        rule.assign(holder, items)
    elif type(holder) is list:
        holder[:] = items
    elif type(holder) is dict:
        holder.clear()
        holder.update(zip(items[::2], items[1::2], strict=True))
    elif isinstance(holder, bytearray):
        holder[:] = items[0]
    elif isinstance(holder, np.ndarray):
        elements = np.ndarray.view(holder, np.ndarray)
        for index, item in zip(np.ndindex(holder.shape), items, strict=True):
            elements[index] = item
    elif isinstance(holder, np.random.BitGenerator):
        holder.state = items[0]
    elif isinstance(holder, random.Random):
        holder.setstate(items[0])
    else:
        try:
            memoryview(holder).cast("B")[:] = items[0]
        except (TypeError, ValueError):
            raise _cannot_return(holder) from None


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (bytes, tuple) and _is_equal(a, b))


def _is_equal(a: Any, b: Any) -> bool:
    return bool(a == b) if isinstance(a, bytes) else len(a) == len(b) and all(map(_is_same, a, b))


def _cannot_return(holder: object) -> TypeError:
    return TypeError(
        f"a task on another rank changed the {type(holder).__name__} in another task's result, in "
        "a way that can't be sent back. Make that result the task's first written argument."
    )


class Original:
    """On the rank that has the value."""

    def encode(self, value: object) -> Payload:
        encoder = Encoder()
        payload = encoder.encode(value)
        self._objects = dict(encoder.memo.copy().values())
        self._arrays, self._places = encoder.arrays, encoder.places
        return payload

    def apply_changes(self, value: object, message: Payload) -> None:
        memory, changes = Decoder(message, self._resolve).load()
        rules = {id(holder): rule for holder, rule in _reached(value)}
        for holder, *_ in changes:
            if id(holder) not in rules:  # it was made for the pickle, by `__getstate__`
                raise _cannot_return(holder)
        for array, place in zip(self._arrays, self._places, strict=True):
            if array.flags.writeable:
                array[...] = place.view(memory)
        for holder, items, assigned, deleted in changes:
            if items is not None:
                _refill(holder, rules[id(holder)], items)
            for slot in slots_of(type(holder)):
                if slot.__name__ in deleted:
                    slot.__delete__(holder)
            if assigned or deleted:
                kept = {k: v for k, v in attributes(holder).items() if k not in deleted}
                set_attributes(holder, kept | assigned)

    def _resolve(self, what: str, number: int, *view: Any) -> object:
        if what == "object":
            return self._objects[number]
        array = self._arrays[number]
        if what == "array":
            return array
        offset, shape, strides, dtype = view
        sizes = zip(array.shape, array.strides, self._places[number].strides, strict=True)
        if any(size > 1 and here != there for size, here, there in sizes):
            raise TypeError(
                "a task on another rank stored a view of a strided array in another task's result, "
                "and that can't be sent back. Store a copy, or make that result the task's first "
                "written argument."
            )
        return array_at(address_of(array) + offset, shape, strides, dtype, array).view(dtype)


class RemoteCopy:
    """On the rank whose task changes it."""

    def receive(self, payload: Payload) -> object:
        decoder = Decoder(payload)
        value = decoder.load()
        self._objects = decoder.memo.copy()  # alive, so that their ids stay theirs
        self._memory, self._arrays = decoder.memory, decoder.arrays
        self._types = [(array.shape, array.dtype) for array in self._arrays]
        self._before = [
            (holder, rule, _items(holder, rule), attributes(holder))
            for holder, rule in _reached(value)
        ]
        return value

    def encode(self, value: object) -> Payload:
        """What has changed in the value since `receive`."""
        self._known = {id(each): ("object", number) for number, each in self._objects.items()}
        self._known |= {id(each): ("array", number) for number, each in enumerate(self._arrays)}
        self._starts = sorted(
            (byte_bounds(array)[0], n) for n, array in enumerate(self._arrays) if array.nbytes
        )
        for array, shape_and_type in zip(self._arrays, self._types, strict=True):
            if (array.shape, array.dtype) != shape_and_type:
                raise _cannot_return(array)
        changes = []
        for holder, rule, old_items, old in self._before:
            items, new = _items(holder, rule), attributes(holder)
            is_refilled = not _is_equal(items, old_items)
            assigned = {k: v for k, v in new.items() if k not in old or v is not old[k]}
            deleted = old.keys() - new.keys()
            if is_refilled or assigned or deleted:
                if id(holder) not in self._known:
                    raise _cannot_return(holder)
                changes.append((holder, items if is_refilled else None, assigned, deleted))
        return Encoder(self._refer).encode((self._memory, changes))

    def _refer(self, item: object) -> tuple[Any, ...] | None:
        if id(item) in self._known or type(item) is not np.ndarray or item is self._memory:
            return self._known.get(id(item))
        return self._refer_to_view(item)

    def _refer_to_view(self, view: Array) -> tuple[Any, ...] | None:
        if not view.nbytes or not np.may_share_memory(view, self._memory):
            return None
        nearest = bisect_right(self._starts, (byte_bounds(view)[0], len(self._arrays))) - 1
        number = self._starts[max(nearest, 0)][1]
        offset = address_of(view) - address_of(self._arrays[number])
        return "view", number, offset, view.shape, view.strides, view.dtype
