"""Memory for large received copies."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.data.owned import Data

MOST_SPARE_BYTES = 64 << 20
_BUFFERS_PER_DATUM = 2  # so that the next version can arrive while this one is read

Array = NDArray[Any]


class Spares:
    """Copies that are no longer valid, but that earlier tasks may have yet to read.

    The program runs ahead of its tasks, so dropping a copy does not yet free it. Beyond the
    allowance, a new copy takes over an old one's memory, or is ordered after it. The task graph
    then keeps the bound, and since those edges follow program order they can't deadlock.
    """

    def __init__(self, allowance: int, order: Callable[[list[Array], Array], object]) -> None:
        self._allowance, self._order = allowance, order
        # By the array's id, oldest first: the array, and the number of the datum that it held.
        self._spares: OrderedDict[int, tuple[Array, int]] = OrderedDict()
        self._by_number: dict[int, list[int]] = {}
        self._bytes = 0

    def take(self, data: Data, number: int) -> Array:
        """An array like `data`, whose first access must be Out."""
        own = self._by_number.get(number, [])
        if len(own) >= _BUFFERS_PER_DATUM:
            return self._remove(own[0])
        replaced: list[Array] = []
        while self._spares:
            key = next(iter(self._spares))
            idle = self._is_idle(key)
            if not idle and self._bytes <= self._allowance:
                break
            oldest = self._remove(key)
            if not replaced and (oldest.shape, oldest.dtype) == (data.shape, data.dtype):
                return oldest
            if not idle:
                replaced.append(oldest)
        fresh = np.empty(data.shape, data.dtype)
        if replaced:
            self._order(replaced, fresh)
        return fresh

    def give(self, array: Array, number: int) -> None:
        self._spares[id(array)] = (array, number)
        self._by_number.setdefault(number, []).append(id(array))
        self._bytes += array.nbytes

    def free_idle(self) -> None:
        for key in list(filter(self._is_idle, self._spares)):
            self._remove(key)

    def _is_idle(self, key: int) -> bool:
        """No task holds it. A wrong guess costs time or memory, never a result."""
        return sys.getrefcount(self._spares[key][0]) <= 2

    def _remove(self, key: int) -> Array:
        array, number = self._spares.pop(key)
        self._by_number[number].remove(key)
        if not self._by_number[number]:
            del self._by_number[number]
        self._bytes -= array.nbytes
        return array
