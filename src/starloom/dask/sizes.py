"""Estimates the size of a result, and shows that size to the runtime.

`dask.sizeof` would draw from the global random generator, and cost more than a tiny task.
"""

import sys
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMBERS = frozenset({type(None), bool, int, float, complex})
_SMALLEST_PLACEHOLDER = 16 << 10
_SAMPLES = 3
_MAX_DEPTH = 4


def bytes_of(value: Any, depth: int = 0) -> int | None:
    """An estimate, or None for an object that could hold anything."""
    kind = type(value)
    if kind in NUMBERS or kind is str or kind is bytes:
        return sys.getsizeof(value)
    if issubclass(kind, np.ndarray | np.generic):
        return int(value.nbytes)
    if kind in (list, tuple, set, dict) and depth < _MAX_DEPTH:
        try:
            samples = list(islice(value.values() if kind is dict else value, _SAMPLES))
        except RuntimeError:  # another thread is changing it
            return None
        sampled = count = 0
        for item in samples:
            if (size := bytes_of(item, depth + 1)) is None:
                return None
            sampled, count = sampled + size, count + 1
        return sampled * len(value) // (count or 1)
    if kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas"):
        return 8 * int(value.size)
    return None


def placeholder(size: int | None) -> NDArray[np.uint8] | None:
    """What a task returns in place of a large result: about as many bytes, in no memory.

    The runtime uses its size to keep producers from running far ahead of consumers, and to model
    the consumers' time. Rounding keeps the sizes few.
    """
    if size is None or size < _SMALLEST_PLACEHOLDER:
        return None
    dropped = size.bit_length() - 3
    # Each has a buffer of its own, since a result that overlaps an argument would be copied.
    return np.ndarray((size >> dropped << dropped,), np.uint8, bytes(8), strides=(0,))
