"""The work that is timed. Each load can prove that its latest call gave the right answer."""

import statistics
from abc import ABC, abstractmethod
from contextlib import ExitStack
from itertools import cycle, islice

import numpy as np

from starloom.validate.engines.base import Engine
from starloom.validate.gemm import Gemm
from starloom.validate.operands import Check, Operands

SLICE_S = 0.1
_LATENCY_SAMPLES = 51
_CHUNK = 1 << 18  # words


class Load(ABC):
    work: int  # operations or bytes in one call
    call_s = SLICE_S  # the time of one, as last measured
    _most_calls = 1

    def calls_in(self, seconds: float) -> int:
        return max(1, min(round(min(seconds, SLICE_S) / self.call_s), self._most_calls))

    def learn(self, calls: int, seconds: float) -> None:
        self.call_s = max(seconds / calls, 1e-9)
        self._most_calls = max(self._most_calls, 8 * calls)  # one lucky call must not start a flood

    @abstractmethod
    def run(self, calls: int) -> None:
        """Make exactly this many calls, and wait for them."""

    def upload(self) -> None:  # noqa: B027
        """Send the inputs again."""

    @abstractmethod
    def reset(self) -> None:
        """Undo earlier calls, so that only the next one can leave the right answer."""

    @abstractmethod
    def check(self, corrupt: int) -> Check:
        """Verify the one call since `reset`, after spoiling `corrupt` elements of its result."""


class GemmLoad(Load):
    def __init__(self, engine: Engine, gemm: Gemm, seed: int, owned: ExitStack) -> None:
        self._engine, self.work = engine, gemm.flop
        self._operands = Operands(gemm, seed)
        self._a, self._b, self._first_c = (engine.host_memory(x.nbytes) for x in gemm.layouts)
        self._operands.write(self._a, self._b, self._first_c)
        self._result = engine.host_memory(self._first_c.nbytes)
        self._c = engine.buffer_for(self._result)
        self._factors = [(engine.buffer_for(self._a), engine.buffer_for(self._b))] + [
            (engine.allocate(self._a.nbytes), engine.allocate(self._b.nbytes))
            for _ in range(gemm.copies - 1)
        ]
        self._launches = cycle(
            owned.enter_context(engine.multipliers(gemm, self._factors, self._c))
        )
        self.upload()

    def run(self, calls: int) -> None:
        for launch in islice(self._launches, calls):
            launch()
        self._engine.finish()

    def upload(self) -> None:
        for a, b in self._factors:
            self._engine.upload(a, self._a)
            self._engine.upload(b, self._b)
        self.reset()

    def reset(self) -> None:
        self._engine.upload(self._c, self._first_c)

    def check(self, corrupt: int) -> Check:
        self._engine.download(self._c, self._result)
        if corrupt:
            self._operands.corrupt(self._result, corrupt)
        return self._operands.check(self._result)


class CopyLoad(Load):
    """Copies within the device's memory ("memory"), to it ("upload") or from it ("download")."""

    def __init__(self, engine: Engine, way: str, nbytes: int) -> None:
        self._engine, self._way = engine, way
        self.work = 2 * nbytes if way == "memory" else nbytes  # read and written, as STREAM counts
        self._pattern, self._result = engine.host_memory(nbytes), engine.host_memory(nbytes)
        words = self._pattern.view(np.uint64)
        for start in range(0, len(words), _CHUNK):  # all different, with all bits in use
            counts = np.arange(start + 1, min(start + _CHUNK, len(words)) + 1, dtype=np.uint64)
            np.multiply(counts, np.uint64(0x9E3779B97F4A7C15), out=words[start : start + _CHUNK])
        self._source, self._target = map(engine.buffer_for, (self._pattern, self._result))
        engine.upload(self._source, self._pattern)

    def run(self, calls: int) -> None:
        for _ in range(calls):
            if self._way == "memory":
                self._engine.copy(self._target, self._source, self._pattern.nbytes)
            elif self._way == "upload":
                self._engine.upload(self._target, self._pattern)
            else:
                self._engine.download(self._source, self._result)
        self._engine.finish()

    def reset(self) -> None:
        self._result.fill(0)
        if self._way != "download":
            self._engine.upload(self._target, self._result)

    def check(self, corrupt: int) -> Check:
        if self._way != "download":
            self._engine.download(self._target, self._result)
        right, found = self._pattern.view(np.uint64), self._result.view(np.uint64)
        found[:corrupt] = 0
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(right), _CHUNK))
        if wrong := sum(np.count_nonzero(right[chunk] != found[chunk]) for chunk in chunks):
            return Check(np.inf, f"{wrong} of {len(right)} copied words are wrong")
        return Check(0.0)

    def latency_s(self) -> float:
        """The time of the smallest copy between the host and the device."""
        copy = self._engine.upload if self._way == "upload" else self._engine.download
        times = []
        for _ in range(_LATENCY_SAMPLES):
            start = self._engine.clock()
            copy(self._target, self._result[:8])
            times.append(self._engine.clock() - start)
        return statistics.median(times)
