"""A pool of one device's buffers, under a cap."""

from collections import OrderedDict, deque
from collections.abc import Callable

from starloom.devices.base import Buffer, Device
from starloom.memory.steps import Step, unfinished

_MOST_SPARE_SIZES = 256

Evict = Callable[[], bool]  # makes one more buffer spare, or returns False if it can't


class DeviceBuffers:
    """Guarded by the coherence lock. `resized` is told the bytes that it holds."""

    def __init__(self, device: Device, capacity: int, resized: Callable[[int], None]) -> None:
        self.capacity = capacity
        self._device, self._resized = device, resized
        self._allocated = 0  # spare buffers included
        # A spare buffer comes with the steps that may still touch it, so that reusing it is a
        # wait on the device and not on the host.
        self._spare: OrderedDict[int, deque[tuple[Buffer, list[Step]]]] = OrderedDict()

    def allocate(self, nbytes: int, evict: Evict) -> tuple[Buffer, list[Step]]:
        """A buffer, and the steps that its first use must follow."""
        refusal = MemoryError(
            f"{nbytes} bytes do not fit in the {self.capacity} of {self._device.name}"
        )
        while nbytes not in self._spare and len(self._spare) > _MOST_SPARE_SIZES:
            self._free_one_spare()
        while True:
            has_room = self._allocated + nbytes <= self.capacity
            spare = self._spare.get(nbytes)
            if spare and not (has_room and unfinished(spare[0][1])):
                return self._take_spare(nbytes)
            if has_room:
                try:
                    buffer = self._device.allocate(nbytes)
                except MemoryError as error:  # something else is using the device
                    refusal = error
                else:
                    self._resize(nbytes)
                    return buffer, []
            if self._spare:
                self._free_one_spare()
            elif not evict():
                raise refusal

    def shrink(self, nbytes: int, evict: Evict) -> bool:
        """Give up to so many bytes back to the driver, and say whether there were any."""
        before = self._allocated
        while before - self._allocated < nbytes and (self._spare or evict()):
            self._free_one_spare()
        return self._allocated < before

    def recycle(self, buffer: Buffer, nbytes: int, uses: list[Step]) -> None:
        self._spare.setdefault(nbytes, deque()).append((buffer, uses))

    def clear(self) -> None:
        self._spare.clear()

    def _take_spare(self, nbytes: int) -> tuple[Buffer, list[Step]]:
        spare = self._spare[nbytes].popleft()
        if not self._spare[nbytes]:
            del self._spare[nbytes]
        return spare

    def _free_one_spare(self) -> None:
        nbytes = next(iter(self._spare))
        for step in self._spare[nbytes][0][1]:
            step.wait()
        self._take_spare(nbytes)
        self._resize(-nbytes)

    def _resize(self, change: int) -> None:
        self._allocated += change
        self._resized(self._allocated)
