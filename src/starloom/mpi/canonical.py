"""What ranks hash in place of an object that native/mpi/digest.cpp can't read by itself.

Each function gives a tuple, a text or bytes, which is the same for equal objects in every process.
None of them raises: what can't be read is known by its type alone.
"""

import io
import operator
import pickle
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def canonical_constant(value: Any) -> object:
    if isinstance(value, ModuleType):
        return value.__name__
    with suppress(Exception):
        if isinstance(value, np.generic):
            return value.dtype.str, *map(_plain, without_padding(np.asarray(value)))
        if hasattr(type(value), "to_numpy"):  # an index, whose text leaves out the middle
            return repr((value.names, value.to_numpy().tolist()))
        kind = type(value)
        if kind.__module__.startswith("starloom."):
            return _pickled(value) if "__reduce__" in vars(kind) else kind.__name__
        return _ADDRESS.sub("", repr(value))
    return type(value).__name__


def canonical_generator(source: Any) -> object:
    with suppress(Exception):
        if isinstance(source, random.Random):
            return source.getstate()
        if isinstance(source, np.random.BitGenerator | np.random.SeedSequence):
            return _pickled(source.state)
        if hasattr(source, "get_state"):
            return np.asarray(source.get_state()).tobytes()
        if type(source).__module__ in ("_hashlib", "_blake2", "_sha3"):
            return source.digest()
        return type(source).__name__, operator.length_hint(source)
    return type(source).__name__


def canonical_foreign(array: Any) -> object:
    """Its elements, if they are in host memory."""
    with suppress(Exception):
        return np.from_dlpack(array)
    return type(array).__name__


def without_padding(array: NDArray[Any]) -> Iterator[object]:
    """Arrays and texts that hold its values, and no byte that is unused or a pointer."""
    if array.dtype.names:
        yield from (array[name] for name in array.dtype.names)
    elif array.dtype.kind == "T":
        yield repr(array.tolist())
    elif array.dtype.type is np.clongdouble:
        yield from without_padding(array.real)
        yield from without_padding(array.imag)
    elif array.dtype.type is np.longdouble:
        with np.errstate(all="ignore"):
            fraction, exponent = np.frexp(array)
            leading = fraction.astype(np.float64)
            rest = (fraction - leading).astype(np.float64)
        yield from map(np.asarray, (exponent, leading, rest))
    elif not array.dtype.hasobject:
        yield array


def _plain(part: object) -> object:
    return part.tobytes() if isinstance(part, np.ndarray) else part


def _pickled(value: object) -> bytes:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=4)
    pickler.fast = True  # or it would show which equal objects are one object
    pickler.dump(value)
    return stream.getvalue()
