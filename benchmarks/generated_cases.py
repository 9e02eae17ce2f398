"""Seeded machines and task graphs, to tune `auto` on and to judge it by.

A machine is a node as they were sold between about 2010 and 2022, with its parts varied.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import starloom as sl
from starloom.models import Estimate, Link
from starloom.simulation.machine_costs import Cost, CostTable

TUNING_SEEDS = range(600)
HELD_OUT_SEEDS = range(1_000_000, 1_000_240)  # never tune on these


class Kernel(NamedTuple):
    """It updates its last `writes` tiles and reads the others."""

    work: float  # a product of two tiles is 1
    writes: int
    on_core: float  # its speed as a share of the product's
    on_gpu: tuple[float, float]  # the same; each machine draws it from this range


KERNELS = {
    "gemm": Kernel(1, 1, 1, (1, 1)),
    "syrk": Kernel(1 / 2, 1, 0.95, (0.7, 1)),
    "trsm": Kernel(1 / 2, 1, 0.9, (0.15, 0.6)),
    "potrf": Kernel(1 / 6, 1, 0.6, (0.01, 0.08)),
    "getrf": Kernel(1 / 3, 1, 0.5, (0.01, 0.08)),
    "geqrt": Kernel(2 / 3, 1, 0.45, (0.01, 0.05)),
    "tsqrt": Kernel(1, 2, 0.5, (0.015, 0.08)),
    "ormqr": Kernel(1, 1, 0.8, (0.3, 0.7)),
    "tsmqr": Kernel(2, 2, 0.85, (0.5, 0.9)),
    "sweep": Kernel(1 / 8, 1, 0.3, (0.08, 0.4)),  # some steps of a stencil
    "small": Kernel(1 / 10, 1, 0.7, (0.05, 0.5)),
    "branchy": Kernel(1 / 4, 1, 0.4, (0.01, 0.1)),
    "large": Kernel(3, 1, 0.9, (0.3, 1)),
}


class Call(NamedTuple):
    kernel: str
    tiles: tuple[object, ...]
    priority: int = 0  # for the schedulers that need one


def cholesky(rng: random.Random) -> Iterator[Call]:
    n = rng.randint(10, 30)
    for k in range(n):
        top = 2 * n - 2 * k
        yield Call("potrf", ((k, k),), top)
        for m in range(k + 1, n):
            yield Call("trsm", ((k, k), (m, k)), top - m)
        for j in range(k + 1, n):
            yield Call("syrk", ((j, k), (j, j)), top - j)
            for m in range(j + 1, n):
                yield Call("gemm", ((m, k), (j, k), (m, j)), top - m - j)


def lu(rng: random.Random) -> Iterator[Call]:
    n = rng.randint(8, 24)
    for k in range(n):
        top = 2 * n - 2 * k
        yield Call("getrf", ((k, k),), top)
        for m in range(k + 1, n):
            yield Call("trsm", ((k, k), (m, k)), top - m)
            yield Call("trsm", ((k, k), (k, m)), top - m)
        for m, j in itertools.product(range(k + 1, n), repeat=2):
            yield Call("gemm", ((m, k), (k, j), (m, j)), top - m - j)


def qr(rng: random.Random) -> Iterator[Call]:
    """With a flat tree. A diagonal tile's reflectors and its triangle are separate data."""
    columns = rng.randint(8, 20)
    rows = columns + rng.choice([0, 0, columns // 2])
    for k in range(columns):
        yield Call("geqrt", ((k, k),))
        for j in range(k + 1, columns):
            yield Call("ormqr", ((k, k), (k, j)))
        yield Call("small", ((k, k), ("triangle", k)))
        for m in range(k + 1, rows):
            yield Call("tsqrt", (("triangle", k), (m, k)))
            for j in range(k + 1, columns):
                yield Call("tsmqr", ((m, k), (k, j), (m, j)))


def stencil(rng: random.Random) -> Iterator[Call]:
    """On a ring or a grid, from one array to another and back."""
    shape = rng.choice([(1, rng.randint(30, 120)), (rng.randint(6, 12), rng.randint(6, 12))])
    steps, kernel = rng.randint(10, 30), rng.choice(["sweep", "gemm"])
    for step, i, j in itertools.product(range(steps), *map(range, shape)):
        near = [(i, j), (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
        old = dict.fromkeys((step % 2, y % shape[0], x % shape[1]) for y, x in near)
        yield Call(kernel, (*old, (1 - step % 2, i, j)), steps - step)


def sparse_cholesky(rng: random.Random) -> Iterator[Call]:
    """Of a matrix of tiles in the order of an uneven nested dissection."""
    below: list[list[int]] = []

    def dissect(size: int, width: int) -> list[int]:
        parts = []
        if size > 2 * width:
            left = round((size - width) * rng.uniform(0.3, 0.7))
            narrower = max(1, round(width * 0.7))
            parts = dissect(left, narrower) + dissect(size - width - left, narrower)
        separator = list(range(len(below), len(below) + (width if parts else size)))
        below.extend(separator[i + 1 :] for i in range(len(separator)))
        for column in parts:
            below[column] += [row for row in separator if rng.random() < 0.15]
        return parts + separator

    for k in dissect(rng.randint(40, 110), rng.randint(4, 8)):
        rows = sorted(set(below[k]))
        yield Call("potrf", ((k, k),))
        yield from (Call("trsm", ((k, k), (m, k))) for m in rows)
        for i, j in enumerate(rows):
            below[j] += rows[i + 1 :]
            yield Call("syrk", ((j, k), (j, j)))
            yield from (Call("gemm", ((m, k), (j, k), (m, j))) for m in rows[i + 1 :])


def irregular(rng: random.Random) -> Iterator[Call]:
    """A random mix of kernels on random tiles, which may or may not be near each other."""
    count = rng.randint(60, 300)
    reach = rng.choice([4, 16, count // 2])
    kernels = ["gemm", "syrk", "trsm", "small", "branchy", "large"]
    for kernel in rng.choices(kernels, [rng.random() for _ in kernels], k=rng.randint(800, 3000)):
        written = rng.randrange(count)
        offsets = [rng.randint(-reach, reach) for _ in range(rng.randint(0, 3))]
        read = {(written + offset) % count for offset in offsets} - {written}
        yield Call(kernel, (*sorted(read), written))


GRAPHS: dict[str, Callable[[random.Random], Iterator[Call]]] = {
    "Cholesky": cholesky,
    "LU": lu,
    "QR": qr,
    "stencil": stencil,
    "sparse Cholesky": sparse_cholesky,
    "irregular": irregular,
}


def paths_after(calls: list[Call], length: Callable[[str], float]) -> list[float]:
    """For each call, the longest path that starts with it."""
    after_read: dict[object, float] = {}
    after_write: dict[object, float] = {}
    paths = []
    for kernel, tiles, _ in reversed(calls):
        read, written = tiles[: -KERNELS[kernel].writes], tiles[-KERNELS[kernel].writes :]
        following = [after_read.get(t, 0) for t in read] + [after_write.get(t, 0) for t in written]
        paths.append(path := length(kernel) + max(following))
        after_write |= {tile: max(after_write.get(tile, 0), path) for tile in tiles}
        after_read |= dict.fromkeys(written, path)
    return paths[::-1]


@dataclass
class Case:
    graph: str
    calls: list[Call]
    machine: sl.Machine
    tile: int  # the side of a tile of float64
    seconds: dict[str, list[float]]  # of each kernel at each place

    def submit(self, priorities: bool) -> None:
        used = dict.fromkeys(tile for call in self.calls for tile in call.tiles)
        arrays = {tile: np.empty((self.tile, self.tile)) for tile in used}
        tasks = {}
        for kernel, tiles, priority in self.calls:
            if (key := (kernel, len(tiles))) not in tasks:
                writes = KERNELS[kernel].writes
                modes = dict(enumerate([sl.In] * (len(tiles) - writes) + [sl.InOut] * writes))
                tasks[key] = sl.task(lambda *_: None, name=kernel, on=("cpu", "cuda"), modes=modes)
            task = tasks[key].options(priority=priority) if priorities else tasks[key]
            task(*(arrays[tile] for tile in tiles))


def generate(seed: int) -> Case:
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    graph = list(GRAPHS)[seed % len(GRAPHS)]
    calls = list(GRAPHS[graph](rng))
    if not any(call.priority for call in calls):  # the longest chain that follows
        depths = paths_after(calls, lambda kernel: 1)
        calls = [c._replace(priority=int(d)) for c, d in zip(calls, depths, strict=True)]

    year = rng.random()
    core_flops = 10e9 * 5**year * between(0.7, 1.4)
    gpu_flops = 300e9 * 40**year * between(0.6, 1.6)
    link_rate = 6e9 * 4**year * between(0.7, 1.4)
    count = rng.choice([1, 1, 2, 2, 3, 4, 4, 6, 8])
    cpus = max(2, round(10 * 5**year * between(0.5, 1.6)) - count)
    # Users choose tiles that take a GPU a few milliseconds to multiply.
    tile = 64 * round((between(1e-3, 8e-3) * gpu_flops / 2) ** (1 / 3) / 64)
    older = between(0.3, 0.7) if rng.random() < 0.25 else 1  # for every second GPU
    speeds = [gpu_flops * (older if i % 2 else 1) * between(0.98, 1.02) for i in range(count)]
    seconds = {}
    for name, kernel in KERNELS.items():
        flops, share = 2 * tile**3 * kernel.work, between(*kernel.on_gpu)
        on_core = flops / (core_flops * kernel.on_core * between(0.85, 1.15))
        seconds[name] = [on_core, *(flops / (speed * share) for speed in speeds)]

    link, names = Link(10e-6, link_rate), [f"cuda{i}" for i in range(count)]
    peers = rng.choice(["through the host", "PCIe", "NVLink" if year > 0.5 else "PCIe"])
    peer = Link(10e-6, link_rate * (between(2, 8) if peers == "NVLink" else 0.9))
    pairs = [] if peers == "through the host" else itertools.permutations(names, 2)
    lanes = rng.choice([1, 2, max(count, 2)])  # how many copies the host sustains at full speed

    def costs(kernel: str) -> list[Cost]:
        times = zip(["cpu", *names], seconds[kernel], strict=True)
        return [Cost(on, constants={"time": Estimate(s, 0.0, "constant")}) for on, s in times]

    machine = sl.Machine(
        cpus=cpus,
        devices=tuple(sl.MachineDevice("cuda", name, link, link) for name in names),
        peer_links=dict.fromkeys(pairs, peer),
        host_link=Link(0.0, link_rate * lanes),
        peers_share_host_link=peers == "PCIe",
        noise=rng.choice([0, 0.05, 0.15]),
        seed=seed,
        costs=CostTable(lambda: KERNELS, costs),
    )
    return Case(graph, calls, machine, tile, seconds)
