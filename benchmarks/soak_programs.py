"""The small random programs of the soak. Each checks its own results against plain NumPy."""

import asyncio
import ctypes
import threading
from concurrent.futures import CancelledError, as_completed
from contextlib import suppress
from random import Random
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import key_split
from harness import require

import starloom as sl
from starloom.dask import get

SIDE, TILE = 32, 8
DEVICE_MEMORY = 6 * TILE * TILE * 4  # six tiles, so that devices evict all the time
ANYWHERE = ("cpu", "opencl")


class Planted(Exception):
    """The failure that a program asked for."""


@sl.task(on=ANYWHERE)
def add(source: sl.In, target: sl.InOut) -> None:
    target += source


@sl.task(on=ANYWHERE)
def fill(value: int, target: sl.Out) -> None:
    target.fill(np.uint32(value))


@sl.task(on=ANYWHERE)
def fail(source: sl.In, target: sl.InOut) -> None:
    raise Planted


@sl.task(on=ANYWHERE)
def commute(source: sl.In, target: sl.Commute) -> None:
    target += source


@sl.task(on=ANYWHERE)
def reduce(source: sl.In, target: sl.Reduce) -> None:
    target += source


@sl.task
def doubled(x: sl.In) -> Any:
    return 2 * x


@sl.task
def total(parts: sl.In) -> int:
    return sum(int(part.sum()) for part in parts)


_memset = sl.native(ctypes.CDLL(None).memset, "void memset(void *target, int byte, size_t count)")
set_bytes = sl.task(_memset, modes={"target": sl.Out})


def _numbers(rng: Random, *shape: int) -> Any:
    """Integers that wrap around, so that every device and order gives the same bits."""
    return np.random.default_rng(rng.getrandbits(32)).integers(0, 1000, shape, np.uint32)


def _view(rng: Random) -> tuple[slice, slice]:
    """Mostly a tile of the grid; else any window, or a strided or reversed one."""

    def axis() -> slice:
        start, step = rng.randrange(0, SIDE, TILE), 1
        if rng.random() < 0.2:
            start, step = rng.randrange(TILE, 2 * TILE), rng.choice((1, 2, -1))
        return slice(start, start + TILE * step, step)

    return axis(), axis()


def _placed(task: Any, rng: Random, kinds: tuple[str, ...]) -> Any:
    return task.options(on=rng.choice((*kinds, kinds)), priority=rng.randrange(3))


def failures(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Overlapping views of two matrices, with tasks that fail and tasks that are cancelled."""
    pair = [_numbers(rng, SIDE, SIDE) for _ in range(2)]
    expected = [matrix.copy() for matrix in pair]
    spoilt = [np.zeros((SIDE, SIDE), bool) for _ in pair]
    outcomes = []
    for _ in range(rng.randrange(1, 80)):
        to, read, written = rng.randrange(2), _view(rng), _view(rng)
        (task,) = rng.choices((add, fill, fail), (20, 10, 1))
        value = rng.randrange(1000)
        first = value if task is fill else pair[1 - to][read]
        future = _placed(task, rng, kinds)(first, pair[to][written])
        outcome: type = type(None)
        if rng.random() < 0.03 and future.cancel():
            outcome = CancelledError
        elif task is fill:
            expected[to][written] = value
        elif spoilt[1 - to][read].any() or spoilt[to][written].any():
            outcome = sl.DependencyError
        elif task is fail:
            outcome = Planted
        else:
            expected[to][written] += expected[1 - to][read]
        spoilt[to][written] = outcome is not type(None)
        outcomes.append((future, outcome))

    for _ in range(sum(outcome is Planted for _, outcome in outcomes)):
        with suppress(Planted):
            rt.drain()
            require(False, "a failure was not raised")
    rt.wait(*rng.choice(((), pair)))
    for future, outcome in outcomes:
        found = CancelledError if future.cancelled() else type(future.exception())
        require(found is outcome, f"a task ended with {found}, and should with {outcome}")
    for matrix, right, unknown in zip(pair, expected, spoilt, strict=True):
        require(((matrix == right) | unknown).all(), "views, around failures")


def updates(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Updates in any order into the runtime's own data, read through `acquire`."""
    matrix, into = _numbers(rng, SIDE, SIDE), sl.empty((TILE, TILE), np.uint32)
    expected = np.full((TILE, TILE), 7, np.uint32)
    _placed(fill, rng, kinds)(7, into)
    for _ in range(3):
        task = rng.choice((commute, reduce))
        for view in (matrix[_view(rng)] for _ in range(rng.randrange(20))):
            _placed(task, rng, kinds)(view, into)
            expected += view
        with rt.acquire(into, rng.choice((sl.In, sl.InOut))) as now:
            require((now == expected).all(), "commuting and reducing updates")


def futures(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Results as arguments, with callbacks and regions. Some results are never looked at."""
    x, called = _numbers(rng, 2 ** rng.randrange(18)), []
    with sl.region("futures"):
        chain = [doubled(x)]
        for _ in range(7):
            chain.append(doubled.options(after=chain[:1])(chain[-1]))
            chain[-1].add_done_callback(called.append)
        doubled(chain[3])
    require(total(chain).result() == 510 * int(x.sum()), "a chain of futures")
    rt.drain()
    require(len(called) == 7, "callbacks")


def new_shapes(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Shapes that the models have not seen."""
    inputs = [_numbers(rng, rng.randrange(1, 200), rng.randrange(1, 200)) for _ in range(20)]
    for x, result in [(x, doubled(x)) for x in inputs]:
        require((result.result() == 2 * x).all(), "new shapes")
    rt.predict(doubled, inputs[0])


def new_tasks(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """A task that is defined again and again with other code, as in a notebook or a server."""
    x = np.zeros(50_000, np.uint32)
    steps = [(rng.getrandbits(32), rng.randrange(1, x.size)) for _ in range(20)]
    expected = x.copy()

    def define(step: int) -> Any:
        @sl.task
        def advance(x: sl.InOut) -> None:
            x += step

        return advance

    for step, size in steps:
        define(step)(x[:size])
        expected[:size] += step
    rt.wait(x)
    require((x == expected).all(), "redefined tasks")


def threads(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Short-lived threads that submit native and Python tasks."""
    rows, sums = np.zeros((3, 64), np.uint32), np.zeros((3, 64), np.uint32)

    def submit(row: Any, into: Any) -> None:
        for byte in range(50):
            set_bytes(row, byte, row.nbytes)
            add.options(on="cpu")(row, into)

    team = [threading.Thread(target=submit, args=pair) for pair in zip(rows, sums, strict=True)]
    for thread in team:
        thread.start()
    for thread in team:
        thread.join()
    rt.wait(rows, sums)
    require((sums == sum(range(50)) * 0x01010101 % 2**32).all(), "submitting threads")


def misuse(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Calls that are refused, and a wait that could never end."""
    x = _numbers(rng, TILE, TILE)
    for arguments in ((x, np.broadcast_to(x, x.shape)), (sl.empty(3), x), (x,)):
        with suppress(sl.AccessError, TypeError):
            add(*arguments)
            require(False, "a bad call was taken")
    with suppress(sl.DeadlockError), rt.acquire(x):
        doubled(x).result()
        require(False, "a task ran on acquired data")


def executor(rt: sl.Runtime, rng: Random, kinds: tuple[str, ...]) -> None:
    """Plain calls that succeed, fail and are cancelled, and an event loop."""
    with rt.executor() as pool:
        calls = {pool.submit(divmod, 100, n % 10): n % 10 for n in range(40)}
        for future in rng.sample(list(calls), 10):
            future.cancel()
        for future in as_completed(calls):
            if future.cancelled():
                continue
            if calls[future]:
                require(future.result() == divmod(100, calls[future]), "an executor's result")
            else:
                require(isinstance(future.exception(), ZeroDivisionError), "an executor's failure")

    async def main() -> Any:
        loop = asyncio.get_running_loop()
        return await doubled(await loop.run_in_executor(rt.executor(), abs, -21))

    require(asyncio.run(main()) == 42, "awaited futures")


def dask_graphs(rt: sl.Runtime | None, rng: Random, kinds: tuple[str, ...]) -> None:
    side = rng.randrange(20, 80) * rng.choice((1, 1, 8))
    x = _numbers(rng, side, side)
    chunked = da.from_array(x, chunks=side // rng.randint(1, 4))
    require((chunked + chunked.T).sum().compute(scheduler=get) == 2 * x.sum(), "a Dask graph")
    with suppress(ZeroDivisionError):
        get({"a": (abs, 0), "b": (abs, 1), "c": (divmod, "b", "a"), "d": (len, "c")}, "d")
        require(False, "a Dask task's failure was not raised")
    key_split.cache_clear()  # Dask remembers 100,000 keys, which would look like a leak


def linalg(rt: sl.Runtime | None, rng: Random, kinds: tuple[str, ...]) -> None:
    n, tile = rng.randrange(40, 130, 15), rng.choice((32, 48))
    m = _numbers(rng, n, n) / 1000
    a = sl.linalg.matmul(m, m.T, tile=tile) + np.eye(n)
    require(np.allclose(a @ sl.linalg.solve(a, m[0], "pos", tile), m[0]), "solve")
    with suppress(np.linalg.LinAlgError):
        sl.linalg.cholesky(-a, tile=tile)
        require(False, "a negative matrix was factorised")


def meters(rt: sl.Runtime | None, rng: Random, kinds: tuple[str, ...]) -> None:
    with sl.energy.measure(), sl.counters.measure(["page-faults", "task-clock"]):
        result = doubled(21)
    require(result.result() == 42, "a measured task")
    if rt and rng.random() < 0.02:  # it waits for two batches of records
        rt.energy()


def simulation(rt: sl.Runtime | None, rng: Random, kinds: tuple[str, ...]) -> None:
    link = sl.Link(latency_s=0, bytes_per_s=8e9)
    machine = sl.Machine(cpus=4, devices=[sl.MachineDevice("cuda", "gpu", link, link)])
    step = sl.task(lambda x: None, on="cuda", cost=0.005, modes={0: sl.InOut})
    x, steps = np.empty(1_000_000), rng.randrange(1, 30)
    with sl.Runtime(simulate=machine) as simulated:
        for _ in range(steps):
            step(x)
    require(np.isclose(simulated.stats().makespan_s, 0.001 + 0.005 * steps), "a simulation")


FILL_THE_MODELS = (new_shapes, new_tasks) * 350  # enough to reach the bounds on their tables
NEED_NO_RUNTIME = (dask_graphs, linalg, meters, simulation)
PROGRAMS = (
    failures,
    updates,
    futures,
    new_shapes,
    new_tasks,
    threads,
    misuse,
    executor,
    *NEED_NO_RUNTIME,
)
