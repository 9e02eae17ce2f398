"""Arrays that a device can't hold, or not all at once."""

import numpy
import pytest
from arrays.on_devices import choosing, forced, launches
from arrays.random_programs import bits, tiny_tiles
from device_tasks import runtime_with
from support import STRESS, run_python

import starloom as sl
import starloom.numpy as np
from starloom.arrays import offload

pytestmark = pytest.mark.thorough

SHAPE = 701, 53
ROOM = 8 * 701 * 53 // 2  # for arrays; a runtime keeps as much again for its tasks

IN_PIECES = [
    "b[1:-1, 1:-1] = a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]",
    "b[::-2] += a[::2] * a[5]",
    "a[:300] = a[400:700] - a[:300]",
    "a[::2] += 1; a[1::2] -= 1",
    "b = np.roll(a, 3, 1) + a[:, :1]",
    "b = a.sum(1)",
    "b = (a * b).sum(0)",
    "b = np.array(a.ravel()[3:].max())",
    "b = a[0].copy()[abs(b)]",
]
ON_THE_CPUS = ["b = np.roll(a, 3, 0)", "b = a.ravel()[abs(b)]", "b[a > 0] = a[a > 0]"]
ANY = ["b[:53] = a[:53].T + 1", "b = a.T.copy() * 2", "a[::2, 1] = 0; a[:351, 0] = 7"]


def outcome(module, text):
    rng = numpy.random.default_rng(0)
    names = {"np": module} | {name: module.array(rng.integers(-9, 9, SHAPE)) for name in "ab"}
    exec(text, names)
    return bits(names["a"]), bits(names["b"])


def test_kernels_go_in_pieces_or_stay_on_the_cpus(kind):
    texts = IN_PIECES + ON_THE_CPUS + ANY if kind == "cuda" or STRESS > 1 else IN_PIECES[:2]
    with (
        tiny_tiles(smallest=8, block=128, tile=1024, window=1024),
        forced(kind),
        runtime_with(kind, cpus=2, device_memory=2 * ROOM),
    ):
        for text in texts:
            before = launches()
            assert outcome(np, text) == outcome(numpy, text), text
            assert launches() - before > 2 or text not in IN_PIECES, text


@pytest.mark.parametrize("mode", ["", ":always"])
@pytest.mark.usefixtures("_many_kernels")
def test_a_loop_whose_arrays_take_turns(kind, mode):
    """Two fit at a time, and the last does not fit at all."""

    def program(np):
        arrays = [np.arange(n) for n in (40_000, 40_000, 40_000, 40_000, 200_000)]
        for step in range(6):
            for each in arrays:
                each += step
                yield each.sum()
            offload.background.join()
        yield from map(bits, arrays)

    with tiny_tiles(4096, 1024, 4096, 1024), choosing(kind + mode):
        with runtime_with(kind, cpus=2, device_memory=2 * 700_000):
            assert list(program(np)) == list(program(numpy))
            assert launches() >= 30 or not mode
        sl.wait()


@pytest.mark.usefixtures("_many_kernels")
def test_a_device_that_fails_between_two_pieces(kind):
    """Some of the array has been updated, so the CPUs can take over only before the first."""
    run_python(
        f"""
        from arrays.test_on_devices import *
        with choosing("{kind}:always"), runtime_with("{kind}", device_memory=BYTES):
            x, y = np.arange(N, dtype=float), np.arange(N, dtype=float)
            x += 1
            sl.wait()
            failure = RuntimeError("no luck")
            queue_class("{kind}").upload = mock.Mock(side_effect=[failure, None, failure])
            x += 1
            assert bits(x) == bits(PLAIN + 2)
            y += 1
            with pytest.raises(sl.DataLostError, match="no luck"):
                y.tolist()
        """
    )
