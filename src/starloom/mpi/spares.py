"""Bounds the memory of received copies that have been dropped, but that tasks have yet to read."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from starloom.data import pool
from starloom.data.owned import Data

MOST_SPARE_BYTES = 64 << 20
_BUFFERS_PER_DATUM = 2  # so that the next version can arrive while this one is read

Array = NDArray[Any]


class Spares:
    """The program runs ahead of its tasks, so dropping a copy does not yet free it.

    Beyond the allowance, a new copy takes over an old one's memory, or is ordered after it. The
    task graph then keeps the bound, and since those edges follow program order they can't deadlock.
    A copy whose last task has ended goes back to the pool, since this refers to it weakly.
    """

    def __init__(self, allowance: int, order: Callable[[list[Array], Array], object]) -> None:
        self._allowance, self._order = allowance, order
        # By a serial number, oldest first: the array, its bytes, and the number of its datum.
        self._spares: OrderedDict[int, tuple[weakref.ref[Array], int, int]] = OrderedDict()
        self._by_number: dict[int, list[int]] = {}
        self._spent: set[int] = set()
        self._serial = self._bytes = 0

    def take(self, data: Data, number: int) -> Array:
        """An array like `data`, whose first access must be Out."""
        buffers = 1 if number in self._spent else _BUFFERS_PER_DATUM
        while len(own := self._by_number.get(number, [])) >= buffers:
            if (oldest := self._remove(own[0])) is not None:
                return oldest
        replaced: list[Array] = []
        while self._spares:
            key = next(iter(self._spares))
            if self._bytes <= self._allowance and self._spares[key][0]() is not None:
                break
            if (oldest := self._remove(key)) is None:
                continue
            if not replaced and (oldest.shape, oldest.dtype) == (data.shape, data.dtype):
                return oldest
            replaced.append(oldest)
        fresh = pool.reserve(data.shape, data.dtype)
        if replaced:
            self._order(replaced, fresh)
        return fresh

    def give(self, array: Array, number: int, is_spent: bool = False) -> None:
        """`is_spent` says that its readers end before the next version is written.

        A second buffer could then overlap nothing, and would only crowd the cache.
        """
        (self._spent.add if is_spent else self._spent.discard)(number)
        self._serial += 1
        self._spares[self._serial] = (weakref.ref(array), array.nbytes, number)
        self._by_number.setdefault(number, []).append(self._serial)
        self._bytes += array.nbytes

    def _remove(self, key: int) -> Array | None:
        """The array, unless it has been freed."""
        array, nbytes, number = self._spares.pop(key)
        self._by_number[number].remove(key)
        if not self._by_number[number]:
            del self._by_number[number]
            self._spent.discard(number)
        self._bytes -= nbytes
        return array()
