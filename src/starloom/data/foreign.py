"""Arguments that are other libraries' arrays: PyTorch's, and those that a back end adopts."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Protocol, final

import numpy as np

from starloom import _core
from starloom.data.host_view import array_at
from starloom.devices import registry
from starloom.devices.base import Adopted, BackEnd, Device, DeviceArray

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DLPACK_HOST = (1, 3, 11)  # plain memory, and that pinned by CUDA or ROCm

registry.on_register.append(_core.forget_rules)  # a type that is known may have become foreign


class Traffic(Protocol):
    def count_bytes(self, nbytes: int) -> None: ...


@final
class Resident:
    """An array whose home is on a device. A task elsewhere gets a copy for its own duration."""

    def __init__(self, original: object, adopted: Adopted) -> None:
        self.original = original
        self.home, self.array, address = adopted
        array = self.array
        # Only for finding overlaps: these addresses are not the host's.
        self.footprint = array_at(address or 1, array.shape, array.strides, array.dtype, None)
        self._lent_to: Device | None = None
        self._traffic: Traffic | None = None

    def lend(self, device: Device | None, traffic: Traffic | None) -> DeviceArray:
        """The array as a body on `device`, or else on the host, needs it."""
        self._lent_to, self._traffic = device, traffic
        if device is self.home:
            return device.contiguous(self.array)
        values = self.home.read(self.array)
        self._count(values)
        if device is None:
            return values
        buffer = device.allocate(values.nbytes) if values.size else None
        lent = device.array(buffer, values.shape, values.dtype)
        device.write(lent, values)
        return lent

    def take_back(self, lent: DeviceArray) -> None:
        if lent is self.array:
            return
        if self._lent_to is self.home:
            self.home.assign(self.array, lent)
            return
        values = lent if self._lent_to is None else self._lent_to.read(lent)
        self.home.write(self.array, values)
        self._count(values)

    def _count(self, values: NDArray[Any]) -> None:
        if self._traffic is not None:
            self._traffic.count_bytes(values.nbytes * (1 if self._lent_to is None else 2))


def is_foreign(kind: type) -> bool:
    return _adopter(_names_of(kind)) is not None


def _names_of(kind: type) -> set[str]:
    return {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__}


def _adopter(names: set[str]) -> BackEnd | None:
    back_ends = registry.back_ends().values()
    return next((each for each in back_ends if not names.isdisjoint(each.array_types)), None)


def adopt_part(value: Any) -> NDArray[Any] | Resident | None:
    """For one that the body gets as it is, such as a model's parameter. Only its place matters."""
    if "torch.Tensor" not in _names_of(type(value)):
        return adopt(value)
    try:
        return adopt(value.detach())
    except (BufferError, RuntimeError, TypeError):  # NumPy has no such type or layout
        if value.device.type != "cpu" or value.layout != sys.modules["torch"].strided:
            return None
        memory = value.untyped_storage()
        return array_at(memory.data_ptr() or 1, (memory.nbytes(),), (1,), np.dtype("u1"), memory)


def adopt(value: Any) -> NDArray[Any] | Resident | None:
    """What stands for an array of a library that we know, or None for any other object."""
    names = _names_of(type(value))
    if "torch.Tensor" in names and value.__dlpack_device__()[0] in _DLPACK_HOST:
        return np.from_dlpack(value)
    back_end = _adopter(names)
    return None if back_end is None else Resident(value, back_end.adopt(value))
