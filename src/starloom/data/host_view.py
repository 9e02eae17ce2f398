"""Where arrays lie in host memory, for copies to devices and for comparing addresses."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from starloom.devices.base import Rows

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Copy engines move narrow rows far more slowly than the CPU packs them.
_NARROWEST_ROW = 32
_WIDEST_PITCH = 2**31 - 1


def array_at(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[Any],
    owner: object,
) -> NDArray[Any]:
    """An array of opaque items over existing memory, which `owner` keeps alive."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def owner_of(array: NDArray[Any]) -> NDArray[Any]:
    """The outermost array that this one is a view of, or else itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class HostView:
    """Remembers where a view is without keeping its memory alive, so dropped data is freed."""

    def __init__(self, array: NDArray[Any], when_freed: Callable[[object], None]) -> None:
        owner = owner_of(array)
        # An array that only borrows its memory is kept, since that memory may outlive it.
        self.owner: Callable[[], NDArray[Any] | None]
        self.owner = weakref.ref(owner, when_freed) if owner.flags.owndata else lambda: owner
        self.owner_id, self.owner_nbytes = id(owner), owner.nbytes
        self.is_borrowed = not owner.flags.owndata
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self._address, self._strides = array.ctypes.data, array.strides

    def live_owner(self) -> NDArray[Any]:
        owner = self.owner()
        assert owner is not None, "the task that is being launched holds it"
        return owner

    def items(self, owner: NDArray[Any]) -> NDArray[Any]:
        return array_at(self._address, self.shape, self._strides, self.dtype, owner)

    def rows(self, owner: NDArray[Any]) -> Rows | None:
        """The view as evenly spaced rows, which a device can copy at once, if it has that form."""
        axes = [axis for axis in zip(self.shape, self._strides, strict=True) if axis[0] != 1]
        width = self.dtype.itemsize
        while axes and axes[-1][1] == width:
            width *= axes.pop()[0]
        height, pitch = axes.pop() if axes else (1, width)
        while axes and axes[-1][1] == height * pitch:
            height *= axes.pop()[0]
        if axes or (height > 1 and not _NARROWEST_ROW <= width <= pitch <= _WIDEST_PITCH):
            return None
        span = ((height - 1) * pitch + width,)
        memory = array_at(self._address, span, (1,), np.dtype(np.uint8), owner).view(np.uint8)
        return Rows(memory, width, height, pitch)
