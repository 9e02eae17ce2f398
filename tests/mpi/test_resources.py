"""Ranks share out their node, and use its devices."""

import numpy as np
import pytest
from mpi.programs import add, filled, nap, read, runtime
from mpi.ranks import on_ranks
from outside import module

import starloom as sl
from starloom.devices.cpu import usable_cores
from starloom.mpi.resources import Claim, share_cores, share_devices


def claim(cores=(0,), quotas=(), gpus="", cuda=None):
    names = tuple(("cuda", name) for name in gpus)
    return Claim(frozenset(cores), dict(quotas), names, {"cuda": cuda} if cuda else {})


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([claim(range(8))] * 3, [3, 3, 2]),
        ([claim(range(2))] * 3, [1, 1, 1]),
        ([claim(range(4)), claim(range(4, 6))], [4, 2]),
        ([claim(range(8)), claim(range(4))], [4, 4]),
        ([claim(range(64), {"job": 5})] * 2, [3, 2]),
        ([claim(range(64), {"a": 4}), claim(range(64), {"b": 4})], [4, 4]),
        ([claim(range(64), {"job": 7, "a": 2}), claim(range(64), {"job": 7, "b": 6})], [2, 3]),
    ],
)
def test_cores_are_shared(claims, expected):
    assert [share_cores(claims, rank) for rank in range(len(claims))] == expected


@pytest.mark.parametrize(
    ("claims", "expected", "sharers"),
    [
        ([claim(gpus="abcd")] * 2, ["ac", "bd"], [1, 1]),
        ([claim(gpus="abcd", cuda=1)] * 3, ["a", "b", "c"], [1, 1, 1]),
        ([claim(gpus="ab")] * 3, ["a", "b", "a"], [2, 1, 2]),
        ([claim(gpus="a"), claim(gpus="b")], ["a", "b"], [1, 1]),
        ([claim(gpus="ab"), claim(gpus="a")], ["b", "a"], [1, 1]),
        ([claim(gpus="ab", cuda=2)] * 2, ["ab", "ab"], [2, 2]),
        ([claim(gpus="ab"), claim(cuda=0)], ["ab", ""], [1, 1]),
    ],
)
def test_devices_are_shared(claims, expected, sharers):
    for rank, own in enumerate(claims):
        positions, count = share_devices(claims, rank)
        assert "".join(own.devices[position][1] for position in positions) == expected[rank]
        assert count == sharers[rank]


@on_ranks(2)
def test_real_ranks_do_not_each_take_all_cores(comm):
    import os

    cores = set().union(*comm.allgather(os.sched_getaffinity(0)))
    with sl.Runtime(cuda=0, opencl=0, comm=comm) as rt:
        assert 1 <= rt.cpus <= usable_cores()
        assert comm.allreduce(rt.cpus) <= max(len(cores), 2)


@pytest.mark.thorough
@on_ranks(2)
def test_data_moves_between_the_devices_of_two_ranks(comm):
    module("pyopencl")

    @sl.task(on="opencl")
    def add_on_device(source: sl.In, target: sl.InOut):
        target += source

    with runtime(comm, opencl=1) as rt:
        x, y = filled(1, 0, 5000, np.float32), filled(1, 1, 5000, np.float32)
        for _ in range(5):
            add_on_device(x, y)
            add_on_device(y, x)
        assert (read(rt, x)[-1], read(rt, y)[-1]) == (144, 89)
        a = np.random.default_rng(0).random((64, 64)) + 64 * np.eye(64)
        factor = rt.gather(sl.linalg.cholesky(sl.mpi.scatter(a, 16)))
        assert factor is None or np.allclose(factor, np.linalg.cholesky(a))
    assert rt.stats().tasks_by_device["opencl"] >= 5


@on_ranks(2)
def test_ranks_share_out_an_outside_kind_that_they_number_differently(comm):
    from toy_back_end import Toy

    kinds = ["left", "right"]
    for kind in reversed(kinds) if comm.rank else kinds:
        sl.devices.register(type("New", (Toy,), {"kind": kind}))
    used = []
    for index, device in enumerate(sl.devices.find("left")):
        device.open = lambda index=index: used.append(index) or 1 << 30

    @sl.task(on=kinds)
    def add_on_device(source: sl.In, target: sl.InOut):
        target += source

    with runtime(comm, devices={"left": 1, "right": 1}) as rt:
        x, y = filled(1, 0, 50), filled(1, 1, 50)
        for _ in range(5):
            add_on_device.options(on="left")(x, y)
            add_on_device.options(on="left")(y, x)
        assert (read(rt, x)[-1], read(rt, y)[-1]) == (144, 89)
    assert (rt.stats().tasks_by_device["left"], used) == (5, [comm.rank])


@on_ranks(2)
def test_each_rank_learns_what_its_own_tasks_cost(comm):
    with runtime(comm, scheduler="dmda") as rt:
        source, target = filled(1, 0, 5000), filled(0, 1, 5000)
        for _ in range(20):
            nap(target, 0.001)
            add(source, target)
        rt.wait()
        assert comm.rank == 0 or rt.predict(nap, target, 0.001).seconds >= 0.001
        assert (rt.predict(add, source, target) is None) == (comm.rank == 0)
        assert read(rt, target)[0] == 20
