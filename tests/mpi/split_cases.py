"""Array programs that every rank runs, with NumPy as the oracle. It must not import mpi4py.

`mpiexec -n 3 python -m mpi.split_cases FOLDER [NAME...]` prints the name of each that has passed.
"""

import gc
import os
import pickle
import random
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy
from arrays import random_programs
from arrays.random_programs import check_batch, description, tiny_tiles

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native

RANK = int(os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK") or 0)
CASES = {}


def case(function):
    CASES[function.__name__] = function


def data(*shape, seed=0):
    return numpy.random.default_rng(seed).normal(size=shape)


def split(plain):
    array = np.asarray(plain.copy("K")).copy("K")
    assert native.is_split(array)
    return array


def agrees(program, is_split=True):
    """The program takes a NumPy, and gives an array."""
    ours = program(np)
    assert native.is_split(ours) == is_split
    assert description(ours) == description(program(numpy)), program


def raises(kind, function, *args):
    try:
        function(*args)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} did not raise")


def stencil(np, steps=6):
    u = np.array(data(40, 12)) + 0
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u[0], u[:, 0] = u[1], u[:, -2]
    return u


def lattice(np):
    f = np.array(data(3, 40, 10)) + 0
    for _ in range(3):
        for i, shift in enumerate((-2, 1, 0)):
            f[i] = np.roll(f[i], (shift, i), (0, 1)) + np.roll(f[i - 1], -shift, 0)
        f -= f.max(axis=0)
    return f


@case
def only_halos_travel(_):
    before = native.traffic()
    u = stencil(np)
    sl.wait()
    messages, size = (now - then for now, then in zip(native.traffic(), before, strict=True))
    assert 0 < messages <= 6 * 4
    assert size <= 6 * 6 * u[0].nbytes
    assert description(u) == description(stencil(numpy))
    agrees(lattice)
    agrees(lambda np: np.array(data(30, 30)) * 2 + np.array(data(30, 30, seed=1)).T[::-1])


@case
def ranks_may_flush_and_collect_at_other_times(_):
    chance = random.Random(RANK)

    def program(np):
        u = np.array(data(40, 12)) + 0
        for _ in range(40):
            cycle = [u[1:] * 2]
            cycle.append(cycle)
            u = np.roll(u, 1, 0) - 0.5 * u[::-1]
            u[2:] += cycle[0][:-1]
            chance.choice([gc.collect, lambda _: sl.wait(), lambda _: time.sleep(1e-3), id])(0)
        return u

    agrees(program)


@case
def sums_have_the_bits_of_one_process(_):
    def sums():
        arrays = [np.array(data(*shape)) * 1.1 for shape in [(1001,), (300, 7), (3, 50, 9)]]
        found = [a.sum(axis) for a in arrays for axis in [None, *range(a.ndim)]]
        return native.is_split(arrays[0]), [*map(description, found)]

    alone = []  # another thread's arrays are not split
    (thread := threading.Thread(target=lambda: alone.extend(sums()))).start()
    thread.join()
    assert sums() == (True, alone[1])
    assert not alone[0]


@case
def gathering_is_undone(_):
    plain, a = data(20, 30), split(data(20, 30))
    assert (np.median(a), a[7, 3]) == (numpy.median(plain), plain[7, 3])
    a = split(plain)
    a[3, 4], a[5] = plain[3, 4], plain[5] = 2, list(range(30))
    a[11].sort(), plain[11].sort()
    assert (repr(a), native.is_split(a)) == (repr(plain), True)
    with numpy.printoptions(threshold=10):
        assert (str(a * 1), repr(a.T * 1)) == (str(plain), repr(plain.T))
    view = numpy.asarray(a)
    a += 1
    view[0] = plain[0] = -1
    assert not native.is_split(a)
    assert (view[1:] == plain[1:] + 1).all()
    del view
    a[1:] -= 1
    assert native.is_split(a)
    assert numpy.allclose(pickle.loads(pickle.dumps(a)), plain)


@case
def creation(_):
    for program in [
        lambda np: np.arange(3, 2000, 7),
        lambda np: np.arange(-0.3, 77.7, 0.1),
        lambda np: np.arange(900, dtype="f4"),
        lambda np: np.linspace(-1, 0.7, 999),
        lambda np: np.linspace(0, 2, 500, endpoint=False, dtype="f4"),
        lambda np: np.eye(20, 30, -3),
        lambda np: np.identity(21, int),
        lambda np: np.indices((20, 9)),
        lambda np: np.mgrid[0:1:20j, -3:9],
        lambda np: np.fromfunction(lambda i, j: i - 2 * j, (20, 9)),
        lambda np: np.tri(30, k=2),
        lambda np: np.full((20, 9), 3, order="F"),
    ]:
        agrees(program)


@case
def random_numbers(_):
    def draws(np, make, *calls):
        source = make(np.random)
        source.bytes(4)  # it leaves half a word
        return [eval(f"source.{call}", {"source": source}) for call in (*calls, "bytes(12)")]

    modern = ["random((3, 70))", "uniform(1, 3, size=301)", "random(99, 'f4')", "normal(1, 2, 99)"]
    legacy = ["rand(30, 5)", "randn(101)", "randint(0, 9, (9, 11))", "poisson(2.5, 77)"]
    for make, calls in [
        (lambda module: module.default_rng(1), [*modern, "integers(7, size=99)"]),
        (lambda module: module.Generator(module.Philox(1)), modern),
        (lambda module: module.RandomState(1), legacy),
        (lambda module: module.seed(1) or module, legacy),
    ]:
        ours, theirs = (draws(each, make, *calls) for each in (np, numpy))
        assert all(map(native.is_split, ours[:-1]))
        assert [*map(description, ours)] == [*map(description, theirs)]
    # Were they to differ, the ranks would find out.
    assert (np.ones(500) * np.random.default_rng().random() + random.random()).sum() > 0


@case
def masks_and_searches(_):
    def change(np):
        a = np.array(data(30, 8)) + 0
        a[a > 0.3] *= a[a > 0.3]
        return a[a[:, 1] < 0.5]

    agrees(change)
    a = split(plain := data(300))
    assert (a.argmax(), np.argmin(a)) == (plain.argmax(), plain.argmin())
    assert a[[7, -1, 7]].tolist() == plain[[7, -1, 7]].tolist()
    a[[250, 120]] = np.nan
    assert native.is_split(a)
    agrees(lambda np: np.argsort(np.array(data(9, 40)) + 0, axis=0))
    agrees(lambda np: np.interp(np.array(data(300)) + 0, np.arange(3.0), np.ones(3).cumsum()))
    assert (a + 0).argmax() == 120
    assert (a + 0)[a > 9].shape == (0,)


@case
def products_and_transforms(_):
    for left, right in [
        ((20, 13), (13, 17)),
        ((2, 90), (90, 3)),
        ((70, 3), (3,)),
        ((70,), (70, 3)),
    ]:
        a, b = data(*left), data(*right, seed=1)
        assert numpy.allclose(np.array(a) * 1 @ (np.array(b) * 1), a @ b)
    agrees(lambda np: np.fft.fft2(np.array(data(12, 18)) + 0))
    # The order of the transforms along more axes, and the layout, depend on NumPy's version.
    agrees(
        lambda np: np.fft.irfftn(np.fft.rfft2(np.array(data(5, 8, 6)).T + 0, axes=(0, 2))).copy()
    )


@case
def factorisations(_):
    a, tall, b = data(23, 23) + 9 * numpy.eye(23), data(50, 7), data(23)
    for name, *operands in [
        ("cholesky", a @ a.T),
        ("solve", a, b),
        ("inv", a),
        ("slogdet", a),
        ("qr", tall),
        ("lstsq", tall, data(50, seed=1)),
    ]:
        given = [split(operands[0]), *operands[1:]]
        ours, theirs = getattr(np.linalg, name)(*given), getattr(numpy.linalg, name)(*operands)
        assert native.is_split(given[0])
        assert isinstance(ours, tuple) == isinstance(theirs, tuple)
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
        assert all(numpy.shape(x) == numpy.shape(y) and numpy.allclose(x, y) for x, y in pairs)
    raises(numpy.linalg.LinAlgError, np.linalg.cholesky, split(-a @ a.T))


@case
def files_are_written_once(folder):
    for plain in [data(30, 7), data(3, 40, 5).T, data(30, 14)[::-1, ::2]]:
        a = split(plain) if plain.flags.forc else split(plain.base)[::-1, ::2]
        np.save(folder / "ours", a)
        assert native.is_split(a)
        assert native.is_split(again := np.load(folder / "ours.npy"))
        np.save(folder / "theirs.npy", plain)
        assert (folder / "ours.npy").read_bytes() == (folder / "theirs.npy").read_bytes()
        assert description(again) == description(numpy.load(folder / "theirs.npy"))
    raises(FileNotFoundError, np.save, folder / "missing" / "a.npy", a)
    if not os.path.exists(results := folder / "results"):
        os.makedirs(results)
    np.savez(results / "both", a=a, b=[1, 2])
    np.savetxt(results / "a.txt", a)
    assert (np.load(results / "both.npz")["a"] == np.loadtxt(results / "a.txt")).all()
    for step in range(3):
        with open(results / "log", "a") as log:
            print(step, file=log, flush=True)
            os.fsync(log.fileno())
    assert (results / "log").read_text() == "0\n1\n2\n"
    (results / "log").rename(results / "old")
    raises(FileExistsError, open, results / "old", "x")


@case
def checkpoints(folder):
    checkpoint, a = sl.Checkpoint(folder / "state"), split(plain := data(30, 7))
    for step in range(3):
        saved = checkpoint.save({"a": a, "row": a[3], "small": np.ones(3), "step": step})
        a += 1
    saved.result()
    state = checkpoint.load()
    assert native.is_split(a)
    assert native.is_split(state["a"])
    assert state["step"] == 2
    assert (state["a"] == plain + 1 + 1).all()
    assert (state["row"] == state["a"][3]).all()
    assert len(os.listdir(checkpoint.path)) == 2
    with mock.patch("os.fsync", side_effect=OSError(28, "full") if RANK == 1 else None):
        checkpoint.save({"a": a, "step": 3})
        assert "full" in raises(OSError, checkpoint.load)
    assert checkpoint.load()["step"] == 2


@sl.task
def sort_rows(block: sl.InOut) -> None:
    block.sort(axis=1)


@case
def tasks_and_threads(_):
    a, plain = split(data(30, 7)), data(30, 7)
    with sl.Runtime(cpus=2):
        a *= 2
        sort_rows(a[5:20])
        a[1:] -= a[:-1]
    plain *= 2
    plain[5:20].sort(axis=1)
    plain[1:] -= plain[:-1]
    assert description(a) == description(plain)
    a, errors = split(plain), []
    (thread := threading.Thread(target=lambda: errors.append(raises(RuntimeError, a.sum)))).start()
    thread.join()
    assert "main thread" in errors[0]


@case
def errors_that_one_rank_has_are_raised_on_all(_):
    a = np.ones(300)
    a[-1] = 0
    with np.errstate(divide="raise"):
        assert raises(FloatingPointError, np.log, a) == "divide by zero encountered in log"
        assert native.is_split(a)
        assert native.is_split(np.log(a + 1))
    with warnings.catch_warnings(action="error"):
        raises(RuntimeWarning, np.log, a + 0)


class SplitWriter(random_programs.Writer):
    """Its arrays are all split and stay so, and its lines are those that need messages."""

    def __init__(self, rng, names):
        super().__init__(rng, names)
        self.shape = self.pick([(150,), (17, 17), (40, 6), (3, 37, 4), (7, 7, 7), (2, 2, 70)])

    def made(self, shape, dtype=None):
        values = f"data({self.rng.randrange(1000)}, {shape}, {dtype or self.pick(self.dtypes)!r})"
        return f"np.array({values}, order={self.pick('CCF')!r}).copy('K')"

    def escape(self, name, shape):
        return self.assign(name, shape)


def check_programs(first, count=25):
    """Those from an odd seed on exchange much more."""
    writer = SplitWriter if first % 2 else random_programs.Writer
    with mock.patch.object(random_programs, "Writer", writer):
        assert not (failures := check_batch(range(first, first + count))), failures[0]


def main(folder, *names):
    for name in names or CASES:
        if name.isdecimal():
            check_programs(int(name))
        else:
            with tiny_tiles():
                CASES[name](Path(folder))
        if not RANK:
            print(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
