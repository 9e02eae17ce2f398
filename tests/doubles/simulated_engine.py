"""A device for `starloom validate` whose faults and speed a test chooses.

It computes with the real BLAS, but only when it is waited for, like a GPU. Its clock is virtual, so
the rates that it gives are exact on a busy machine.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

from starloom.validate.engines.cpu import CpuEngine
from starloom.validate.engines.host_kernels import HostKernels
from starloom.validate.traffic.plans import STREAM_KERNELS


class SimulatedKernels(HostKernels):
    def __init__(self, engine):
        super().__init__(None, 1)
        self._engine = engine

    def march(self, words, expect, write, spare=-1):
        self._engine.spend(4 * (words.stop - words.start))
        fault = super().march(words, expect, write, spare)
        if write:
            self._engine.damage("march", words.buffer, words)
        return fault

    def streamer(self, kernel, arrays):
        launch, engine = super().streamer(kernel, arrays), self._engine

        def compute():
            if not engine.drops(kernel):
                launch()
            engine.damage(kernel, arrays.c, arrays)

        nbytes = len(STREAM_KERNELS[kernel]) * arrays.elements * np.dtype(arrays.dtype).itemsize
        return partial(engine.enqueue, compute, nbytes)

    def finish(self):
        self._engine.finish()


class SimulatedEngine(CpuEngine):
    """`gflops` may be a function of the time. `spoil(c, calls)` may change each product.

    It moves as many GB/s. A test may replace `damage` and `drops`, and add engines to `unreached`.
    """

    def __init__(self, index=0, gflops=1.0, spoil=None, gpu_id=None):
        self.kind, self.label, self.identity = "cuda", f"cuda:{index}", f"simulated {index}"
        self.name = self.hardware = "Simulated GPU"
        self.threads, self.largest_buffer = None, 1 << 30
        self.index, self.gpu_id = index, index if gpu_id is None else gpu_id
        self._gflops = gflops if callable(gflops) else lambda _: gflops
        self._spoil = spoil
        self._queue = []
        self.now_s, self.calls, self.uploads = 0.0, 0, 0
        self.unreached = []

    def damage(self, operation, memory, details):
        """Follows each operation that writes this memory."""

    def drops(self, operation):
        return False

    def spend(self, amount):
        self.now_s += amount / (1e9 * self._gflops(self.now_s))

    def enqueue(self, work, amount):
        self._queue.append((work, amount))

    def kernels(self):
        return nullcontext(SimulatedKernels(self))

    def reaches(self, other):
        return other not in self.unreached

    def _move(self, operation, target, source, clock):
        if not self.drops(operation):
            target[...] = source
        self.damage(operation, target, None)
        clock.spend(len(source))
        return lambda: None

    def start_upload(self, buffer, memory):
        return self._move("upload", buffer, memory, self)

    def start_download(self, buffer, memory):
        return self._move("download", memory, buffer, self)

    def fetcher(self, target, other, source, nbytes):
        """The sender's clock times it."""
        return partial(self._move, "fetch", target, source, other)

    def clock(self):
        return self.now_s

    def in_use(self):
        return nullcontext()

    def buffer_for(self, memory):
        return self.allocate(memory.nbytes)

    def upload(self, buffer, memory):
        self.uploads += 1
        self.now_s += 1e-4
        buffer[: len(memory)] = memory

    def download(self, buffer, memory):
        self.now_s += 1e-4
        memory[...] = buffer[: len(memory)]

    def copy(self, target, source, nbytes):
        self._queue.append((partial(np.copyto, target, source), nbytes))

    @contextmanager
    def multipliers(self, gemm, factors, c):
        def compute(launch):
            launch()
            self.calls += 1
            if self._spoil:
                self._spoil(gemm.layouts[2].view(c), self.calls)

        with super().multipliers(gemm, factors, c) as launches:
            yield [partial(self._queue.append, (partial(compute, x), gemm.flop)) for x in launches]

    def finish(self):
        for work, amount in self._queue:
            work()
            self.spend(amount)
        self._queue.clear()
