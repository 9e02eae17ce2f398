"""Memory under test, with the kernels that write and check it."""

from collections.abc import Sequence

import numpy as np

from starloom.devices.base import Buffer
from starloom.validate.engines.kernels import ROW, WORD_BYTES, Kernels, Pattern, Words
from starloom.validate.operands import Check


class Area:
    """Parts of one or more buffers. `name` says in a message what it is."""

    def __init__(self, kernels: Kernels, parts: Sequence[Words], name: str) -> None:
        self.kernels, self.parts, self.name = kernels, parts, name
        self.words = sum(part.stop - part.start for part in parts)

    @classmethod
    def of(cls, kernels: Kernels, buffer: Buffer, nbytes: int, name: str) -> "Area":
        return cls(kernels, [Words(buffer, 0, nbytes // WORD_BYTES)], name)

    @property
    def buffer(self) -> Buffer:
        [part] = self.parts
        return part.buffer

    def write(self, pattern: Pattern, spare: int = -1) -> None:
        for part in self.parts:
            self.kernels.march(part, None, pattern, spare)

    def check(self, pattern: Pattern, corrupt: int = 0, then: Pattern | None = None) -> Check:
        """Compare every word, and replace it if `then` is given. `corrupt` are spoiled first."""
        if corrupt:
            last = self.parts[-1]
            spoiled = last._replace(start=max(last.start, last.stop - corrupt))
            self.kernels.march(spoiled, None, pattern.inverse)
        found = [(part, self.kernels.march(part, pattern, then)) for part in self.parts]
        faults = [(part, fault) for part, fault in found if fault]
        if not faults:
            return Check(0.0)
        part, fault = faults[0]
        offset = (part.first_row * ROW + fault.position) * WORD_BYTES
        return Check(
            np.inf,
            f"{sum(each.words for _, each in faults)} of {self.words} words of {self.name} are "
            f"wrong; at byte {offset}, {fault.found:#010x} should be {fault.expected:#010x}",
        )
