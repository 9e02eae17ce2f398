"""`sl.TiledArray` in one process. tests/mpi/test_tiles.py has it on ranks."""

import numpy as np
import pytest
from data.slice_programs import bump
from device_tasks import EVERYWHERE, counting, require, runtime_with
from simulated_toys import LINK, machine, simulate

import starloom as sl


@sl.task
def assign(tiled: sl.Out, values):
    for index in tiled.indices():
        tiled[index][...] = values[tiled.slices(*index)]


@sl.task(on=EVERYWHERE)
def increment(tiled: sl.InOut):
    for index in tiled.indices():
        bump(tiled[index], 1)


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(("shape", "tile"), [(7, 3), ((5, 4), (2, 4)), ((3, 4, 5), 2), ((0, 3), 2)])
def test_it_is_an_argument_like_any_other(shape, tile, check):
    values = counting(*np.atleast_1d(shape))
    with sl.Runtime(2, 0, 0, check=check) as rt:
        assign(tiled := sl.TiledArray(shape, tile, np.uint64), values)
        increment(tiled)
        total = sl.task(lambda holder: np.sum(holder["a"]))({"a": tiled})
        rt.wait([tiled])
        assert total.result() == (values + 1).sum()
        assert np.array_equal(rt.gather(tiled), values + 1)
        assert np.array_equal(rt.gather([tiled])[0], values + 1)


def test_a_body_may_update_a_tile_but_not_replace_it(rt):
    @sl.task
    def double(tiled: sl.InOut):
        tiled[-1] *= 2
        tiled[0] = tiled[0] * 2

    tiled = sl.mpi.scatter(np.ones(4), 2)
    assert isinstance(double(tiled).exception(), TypeError)
    rt.wait(tiled)
    assert rt.gather(tiled).tolist() == [1, 1, 2, 2]


def test_an_unwritten_tile_is_refused(rt):
    with pytest.raises(sl.AccessError, match="nothing has written"):
        increment(sl.TiledArray(4, 2))


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_its_tiles_go_to_a_device(kind):
    require(kind)
    with runtime_with(kind) as rt:
        increment.options(on=kind)(tiled := sl.mpi.scatter(counting(5, 4), 2))
        assert np.array_equal(rt.gather(tiled), counting(5, 4) + 1)


def test_the_default_grid_uses_all_ranks():
    def program(rt):
        arrays = [sl.TiledArray((12,) * ndim, 1) for ndim in (1, 2, 3)]
        assert [a.grid for a in arrays] == [(12,), (3, 4), (2, 2, 3)]
        assert all({a[index].owner for index in a.indices()} == set(range(12)) for a in arrays)

    simulate(program, machine(nodes=12, network=LINK))
