"""babel: the bandwidth of a device's memory, under seven simple kernels.

Each array repeats one row of random numbers, so the host knows every result from that row alone.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.validate.engines.kernels import ROW, SCALAR, WORD_BYTES, Arrays, Kernels, Pattern
from starloom.validate.operands import Check
from starloom.validate.traffic.areas import Area
from starloom.validate.traffic.plans import STREAM_KERNELS, Stream
from starloom.validate.traffic.sweep import Pace, Step, Sweep


class StreamSweep(Sweep):
    def _make(self, owned: ExitStack) -> tuple[Sequence[Step], Pace]:
        plan, engine = self._action.traffic, self._engine
        assert isinstance(plan, Stream)
        kernels = owned.enter_context(engine.kernels())
        rows = _inputs(plan, self._result.repeat)
        buffers = {name: engine.allocate(plan.array_bytes) for name in plan.arrays}
        for name in rows.keys() & buffers.keys():
            Area.of(kernels, buffers[name], plan.array_bytes, name).write(_pattern(rows[name]))
        unused = next(iter(buffers.values()))
        arrays = Arrays(plan.dtype, plan.elements, *(buffers.get(name, unused) for name in "abc"))
        steps = [
            (_Writing if "c" in STREAM_KERNELS[name] else _Summing)(name, kernels, arrays, rows)
            for name in plan.kernels
        ]
        return steps, Pace(plan.passes, continuous=plan.sustained, queued=plan.sustained)


def _inputs(plan: Stream, seed: int) -> dict[str, NDArray[Any]]:
    generator = np.random.default_rng(seed)
    shape = 2, ROW * WORD_BYTES // np.dtype(plan.dtype).itemsize
    if plan.data_init == "zero_init":
        a, b = np.zeros(shape)
    elif plan.data_init == "default":
        a, b = generator.uniform(0.1, 1, shape)
    else:
        a, b = generator.standard_normal(shape)
        b = np.copysign(b, a)  # so that the dot product does not cancel to below its tolerance
    return {"a": a.astype(plan.dtype), "b": b.astype(plan.dtype)}


def _pattern(row: NDArray[Any]) -> Pattern:
    return Pattern(row.view(np.uint32))


class _Kernel(Step):
    def __init__(self, name: str, kernels: Kernels, arrays: Arrays) -> None:
        self._kernels, self._arrays = kernels, arrays
        self._array_bytes = arrays.elements * np.dtype(arrays.dtype).itemsize
        self.name, self.nbytes = name, len(STREAM_KERNELS[name]) * self._array_bytes
        self._launch = kernels.streamer(name, arrays)

    def run(self, calls: int) -> None:
        for _ in range(calls):
            self._launch()
        self._kernels.finish()

    def _area(self, array: str, name: str) -> Area:
        return Area.of(self._kernels, getattr(self._arrays, array), self._array_bytes, name)


class _Writing(_Kernel):
    """Its result is compared bit for bit."""

    def __init__(
        self, name: str, kernels: Kernels, arrays: Arrays, rows: dict[str, NDArray[Any]]
    ) -> None:
        super().__init__(name, kernels, arrays)
        a, b = rows["a"], rows["b"]
        results = {"copy": a, "mul": SCALAR * b, "add": a + b, "triad": a + SCALAR * b}
        self._right = _pattern(results.get(name, np.full_like(a, SCALAR)))
        self._output = self._area("c", f"the result of {name}")

    def reset(self) -> None:
        self._output.write(self._right.inverse)

    def check(self, corrupt: int) -> Check:
        return self._output.check(self._right, corrupt)


class _Summing(_Kernel):
    """A sum of bits must be exact, and a dot product within the worst case of its rounding."""

    def __init__(
        self, name: str, kernels: Kernels, arrays: Arrays, rows: dict[str, NDArray[Any]]
    ) -> None:
        super().__init__(name, kernels, arrays)
        a, b = rows["a"], rows["b"]
        whole, rest = divmod(arrays.elements, len(a))
        self._modulus = 2 ** (8 * a.itemsize)
        self._inputs = []
        if name == "read":
            bits = a.view(f"u{a.itemsize}").tolist()
            self._right = (whole * sum(bits) + sum(bits[:rest])) % self._modulus
        else:
            products = a.astype(np.float64) * b
            self._right = whole * math.fsum(products) + math.fsum(products[:rest])
            roundings = kernels.longest_sum(arrays) + 64  # and the host's, which adds in pairs
            self._tolerance = roundings * float(np.finfo(a.dtype).eps) * self._right
            # One wrong element would be lost in that tolerance.
            self._inputs = [
                (self._area(x, f"the input {x} of dot"), _pattern(rows[x])) for x in "ab"
            ]

    def reset(self) -> None:
        self._kernels.take_sums(self.name, self._arrays)

    def check(self, corrupt: int) -> Check:
        sums = self._kernels.take_sums(self.name, self._arrays)
        if self.name == "read":
            found = (int(sums.sum(dtype=sums.dtype)) + bool(corrupt)) % self._modulus
            if found == self._right and len(sums):
                return Check(0.0)
            return Check(np.inf, f"read added up to {found:#x}, and not to {self._right:#x}")
        total = math.nan if corrupt or not len(sums) else float(sums.sum(dtype=np.float64))
        if not abs(total - self._right) <= self._tolerance:
            return Check(np.inf, f"dot gave {total:.9g}, and not {self._right:.9g}")
        for area, pattern in self._inputs:
            if (check := area.check(pattern)).wrong:
                return check
        return Check(abs(total - self._right) / (self._tolerance or 1))
