"""Memory in other forms than a plain ndarray: subclasses, records, object arrays and buffers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from starloom.data.arguments.kinds import CONSTANT, Kind, Rule
from starloom.data.arguments.objects import (
    attributes,
    changes_between,
    flat,
    paired,
    set_attributes,
)
from starloom.data.arguments.registry import register
from starloom.data.host_view import address_of, array_at

# All views of an array share these, so ordering by them would keep its tiles from running together.
_SHARED_BY_VIEWS = ("_fill_value", "_mmap")


class _Elements:
    """Stands for the objects in an array. Tasks that replace them are ordered by its bytes."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def _objects_in(array: np.ndarray) -> Iterator[object]:
    if array.dtype.names:
        for name in array.dtype.names:
            yield from _objects_in(array[name])
    elif array.dtype == object:
        yield from array.ravel().tolist()


def _own_attributes(array: object) -> dict[str, Any]:
    return {k: v for k, v in attributes(array).items() if k not in _SHARED_BY_VIEWS}


def _array_parts(array: np.ndarray) -> tuple[object, ...]:
    elements = np.ndarray.view(array, np.ndarray)
    objects = _Elements(elements) if elements.dtype.hasobject else None
    return (elements, objects, *flat(_own_attributes(array)))


def _rebuild_array(original: np.ndarray, parts: Sequence[Any]) -> object:
    elements = parts[0]
    if not isinstance(elements, np.ndarray):  # on a device
        return elements
    if address_of(original) == address_of(elements):
        made = np.ndarray.view(original)
        made.flags.writeable = elements.flags.writeable
    else:
        made = elements.view(type(original))
    kept = {k: v for k, v in attributes(original).items() if k in _SHARED_BY_VIEWS}
    set_attributes(made, kept | paired(parts[2:]))
    return made


def _array_is_unchanged(copy: Any, parts: Sequence[Any]) -> bool:
    if not isinstance(copy, np.ndarray) or type(copy) is np.ndarray:
        return True
    return not changes_between(type(copy), paired(parts[2:]), _own_attributes(copy))


def _record_parts(record: np.void) -> tuple[object]:
    return (np.asarray(record),)  # a view, if the record is one


def _elements_of(buffer: Any) -> np.ndarray:
    view = memoryview(buffer)
    return np.frombuffer(view, np.uint8) if view.c_contiguous else np.asarray(view)


def _buffer_parts(buffer: Any) -> tuple[object, ...]:
    """An array at the buffer's address. A real view would stop it from being resized or closed."""
    try:
        elements = _elements_of(buffer)
    except (ValueError, BufferError, TypeError):  # it is closed, or has nothing that NumPy can see
        return ()
    address = address_of(elements)
    place = array_at(address or 1, elements.shape, elements.strides, elements.dtype, None)
    if not elements.flags.writeable:
        place.flags.writeable = False
    return (place, *flat(attributes(buffer)))


def _rebuild_view(original: memoryview, parts: Sequence[Any]) -> memoryview:
    if address_of(_elements_of(original)) == address_of(parts[0]):
        return original.toreadonly()
    copy = np.ascontiguousarray(parts[0]).reshape(-1).view(np.uint8).data
    return copy.cast(original.format, original.shape or ()) if copy.nbytes else copy  # type: ignore[call-overload]


_ARRAY = Rule(
    Kind.CUSTOM,
    _array_parts,
    _rebuild_array,
    is_mutable=True,
    wraps_array=True,
    host_only=True,
    is_unchanged=_array_is_unchanged,
    is_container=True,
)
BUFFER = Rule(Kind.CUSTOM, _buffer_parts, by_reference=True, is_mutable=True, host_only=True)

register(np.ndarray, _ARRAY)
register(np.memmap, _ARRAY._replace(host_only=False))
register(
    _Elements,
    Rule(
        Kind.CUSTOM,
        lambda elements: _objects_in(elements.array),
        by_reference=True,
        is_mutable=True,
        is_live=True,
    ),
)
register(np.void, Rule(Kind.CUSTOM, _record_parts, lambda _, parts: parts[0][()], host_only=True))
register(np.flatiter, Rule(Kind.CUSTOM, lambda it: (it.base,), by_reference=True, host_only=True))
register(
    memoryview, Rule(Kind.CUSTOM, _buffer_parts, _rebuild_view, wraps_array=True, host_only=True)
)
register("numpy.ma.MaskedConstant", CONSTANT)
register(
    "multiprocessing.SharedMemory",
    Rule(Kind.CUSTOM, lambda block: (block.buf,), by_reference=True),
)
