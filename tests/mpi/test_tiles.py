"""Tiled matrices, and sl.linalg on them."""

import uuid

import numpy as np
import pytest
from mpi.programs import boom, fill, messages, my_rank, runtime, text_of
from mpi.ranks import on_ranks
from numpy.linalg import LinAlgError

import starloom as sl
from starloom.mpi import TiledMatrix, scatter

KERNELS = ("potrf", "trsm", "syrk", "gemm")


def random(*shape):
    return np.random.default_rng(sum(shape)).random(shape)


def positive_definite(n):
    return random(n, n) @ random(n, n).T + np.eye(n)


def gathered(rt, matrix, expected, tolerance=1e-10):
    found = rt.gather(matrix, root=rt.ranks - 1)
    if rt.rank < rt.ranks - 1:
        return found is None
    same_kind = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return same_kind and np.allclose(found, expected, rtol=tolerance, atol=tolerance)


def check_linalg(rt):
    a = positive_definite(45)
    tiled = scatter(a, 8)
    assert gathered(rt, sl.linalg.cholesky(tiled), np.linalg.cholesky(a))
    assert gathered(rt, tiled, a)
    assert sl.linalg.cholesky(tiled, overwrite=True) is tiled
    assert gathered(rt, tiled, np.linalg.cholesky(a))

    left, right = random(20, 33), (10 * random(33, 9)).astype(np.int32)
    product = sl.linalg.matmul(scatter(left, (7, 5)), scatter(right, (5, 4), grid=(rt.ranks, 1)))
    assert gathered(rt, product, left @ right)
    single = scatter(a.astype(np.float32), 16)
    assert gathered(rt, sl.linalg.matmul(single, single), (a @ a).astype(np.float32), 1e-5)
    empty = sl.linalg.matmul(scatter(np.ones((3, 0)), 2), scatter(np.ones((0, 2)), 2))
    assert gathered(rt, empty, np.zeros((3, 2)))

    whole = (random(9, 9) * 2**40).astype(np.int64)
    for other in (whole, whole.astype(np.uint8), whole % 3 == 0, 1j * a[:9, :9]):
        found = rt.gather(sl.linalg.matmul(scatter(other, 4), scatter(other, 4)))
        if rt.rank == 0:
            assert found.dtype == other.dtype
            assert (np.allclose if other.dtype == complex else np.array_equal)(found, other @ other)
    # In float16, 2049 rounds to 2048, and so does 2048 + 1.
    ones = np.ones((1, 2050), np.float16)
    long = sl.linalg.matmul(scatter(ones, (1, 2049)), scatter(ones.T, (2049, 1)))
    assert gathered(rt, long, ones @ ones.T)

    a[30, 30] = -1
    with pytest.raises(LinAlgError, match="order 31"):
        sl.linalg.cholesky(scatter(a, 8))
    rt.wait()


@on_ranks(1, 2, 3, 4)
def test_cholesky_and_matmul_on_distributed_tiles(comm):
    with runtime(comm) as rt:
        check_linalg(rt)


def test_the_same_program_in_one_process(rt):
    check_linalg(rt)


@on_ranks(4)
def test_tiles_are_dealt_block_cyclically(comm):
    with runtime(comm):
        a = TiledMatrix((50, 25), 10)
        assert (a.grid, a.tiles, a[4, 2].shape, a[-1, -1]) == ((2, 2), (5, 3), (10, 5), a[4, 2])
        assert [[a[i, j].owner for j in range(3)] for i in range(3)] == [
            [0, 1, 0],
            [2, 3, 2],
            [0, 1, 0],
        ]
        assert a.slices(4, 2) == (slice(40, 50), slice(20, 25))
        with pytest.raises(ValueError, match="more ranks than this run's 4"):
            TiledMatrix((4, 4), 2, grid=(3, 2))


@on_ranks(3)
@pytest.mark.parametrize("root", [None, 1])
def test_scatter_hands_the_array_back_and_sends_only_from_a_root(comm, root):
    source = random(70, 90)[::-1]
    expected = source.copy()
    with runtime(comm) as rt:
        tiled = scatter(source if root in (None, comm.rank) else None, 35, root=root)
        source[...] = 0
        rt.wait(tiled)
        assert messages(comm, rt) == (0 if root is None else 4)
        assert gathered(rt, tiled, expected)
        with pytest.raises(ValueError, match="one axis, not None"):
            scatter(None, 35, root=root)


@on_ranks(3)
def test_a_task_takes_a_whole_array_of_any_dimension(comm):
    @sl.task
    def double(tiled: sl.InOut):
        for index in tiled.indices():
            tiled[index] *= 2
        return my_rank()

    values = random(3, 4, 5)
    with runtime(comm) as rt:
        ran_on = double(tiled := scatter(values, 2))
        assert rt.gather(ran_on) in (0, None)
        assert gathered(rt, tiled, 2 * values)
        with rt.acquire(tiled, sl.In) as held:
            assert np.array_equal(held, 2 * values)


@on_ranks(2)
def test_a_bad_input_is_never_passed_off_as_a_result(comm):
    with runtime(comm) as rt:
        tiled = scatter(positive_definite(12), 4)
        boom(tiled[1, 1])
        for use in (sl.linalg.cholesky, rt.gather):
            with pytest.raises(sl.DependencyError) as caught:
                use(tiled)
            assert "boom" in text_of(caught)


@on_ranks(2)
def test_linalg_on_plain_arrays_works_on_each_rank_alone(comm):
    a = positive_definite(40)
    with runtime(comm, cpus=1 + comm.rank) as rt:
        assert np.allclose(sl.linalg.cholesky(a, tile=8 + comm.rank), np.linalg.cholesky(a))
        if comm.rank == 1:
            assert np.allclose(sl.linalg.matmul(a, a), a @ a)
            assert np.allclose(np.triu(a) @ sl.linalg.solve(np.triu(a), a[0]), a[0])
            with pytest.raises(LinAlgError, match="Singular"):
                sl.linalg.solve(0 * a, a[0])
        fill(owned := sl.empty(a.shape, owner=1), a)
        assert np.allclose(a @ sl.linalg.solve(owned, a[0]), a[0])
        with pytest.raises(TypeError, match="use a TiledArray"):
            sl.linalg.cholesky(owned, overwrite=True)
    assert messages(comm, rt) == 1


@pytest.mark.parametrize(
    ("misuse", "kind", "cause"),
    [
        (lambda a: TiledMatrix((4, 4.0), 2), TypeError, "shape must be 2 integer"),
        (lambda a: TiledMatrix((4, 4), 0), ValueError, "tile must be at least 1"),
        (lambda a: TiledMatrix((4, 4), 2.5), TypeError, "tile must be 2 integer"),
        (lambda a: a[2, 0], IndexError, "no tile"),
        (lambda a: a[0], TypeError, "2 integer"),
        (lambda a: a[:, 0], TypeError, "2 integer"),
        (np.asarray, TypeError, "gather"),
        (list, TypeError, "indices"),
        (lambda a: sl.linalg.cholesky(scatter(np.ones(3), 2)), LinAlgError, "square matrix"),
        (lambda a: scatter(np.eye(3), 2, root=1), ValueError, "not a rank"),
        (lambda a: sl.linalg.inv(scatter(np.ones((2, 4, 4)), 2)), TypeError, "rt.gather"),
        (lambda a: sl.linalg.qr(a, "raw"), TypeError, "rt.gather"),
        (lambda a: sl.linalg.cholesky(a, tile=3), ValueError, "its own tiles"),
        (lambda a: sl.linalg.cholesky(TiledMatrix((4, 4), (2, 1))), ValueError, "square tiles"),
        (lambda a: sl.linalg.cholesky(TiledMatrix((4, 2), 2)), LinAlgError, "square matrix"),
        (lambda a: sl.linalg.cholesky(TiledMatrix((4, 4), 2)), sl.AccessError, "nothing has"),
        (lambda a: sl.linalg.matmul(a, scatter(np.eye(4), 3)), ValueError, "inner dimension"),
        (lambda a: sl.linalg.solve(np.eye(4), a), TypeError, "first operand"),
        (lambda a: sl.empty(1, owner="0"), TypeError, "owner must be a rank"),
    ],
)
def test_misuse_names_its_cause(misuse, kind, cause):
    with pytest.raises(kind, match=cause):
        misuse(scatter(np.eye(4), 2))


def simulated(folder, nodes):
    costs = (f'[[cost]]\ntask = "{name}"\non = "cpu"\nseconds = 1' for name in KERNELS)
    lines = [
        "version = 1",
        f"nodes = {nodes}",
        "network = { bytes_per_s = 1e9 }",
        "[cpu]",
        "workers = 1",
    ]
    (path := folder / f"{uuid.uuid4()}.toml").write_text("\n".join([*lines, *costs]))
    return sl.Runtime(simulate=sl.Machine.load(path))


@on_ranks(4)
def test_a_simulation_sends_the_bytes_that_real_ranks_do(comm, tmp_path):
    def program(opened):
        with opened as rt:
            tiled = scatter(positive_definite(48), 8)
            sl.linalg.matmul(tiled, sl.linalg.cholesky(tiled))
        return rt.stats()

    real, predicted = program(runtime(comm)), program(simulated(tmp_path, 4))
    signals = 6  # to check the pivots on every rank, which a simulation leaves out
    assert comm.allreduce(real.messages_sent) - signals == predicted.messages_sent
    signal_bytes = 3 * 8 * 8 * 8 + 3 * 48 * 8  # three tiles to one rank, and the pivots back
    assert comm.allreduce(real.bytes_moved) - signal_bytes == predicted.bytes_moved


def test_linalg_on_ordinary_arrays_can_be_simulated(tmp_path):
    a = np.full((16, 16), np.nan)
    with simulated(tmp_path, 1) as rt:
        sl.linalg.cholesky(a, tile=8, overwrite=True)
        assert rt.stats().makespan_s == pytest.approx(4)
        sl.linalg.solve(a, a[0], "pos", 8)


@on_ranks(3)
@pytest.mark.parametrize("grid", [(1, 3), (3, 1)])
def test_every_algorithm_runs_on_ranks(comm, grid):
    square, tall, b = random(22, 22) + 1j * random(23, 22)[1:], random(90, 5), random(22, 9)
    hermitian = square @ square.conj().T + np.eye(22)
    with runtime(comm) as rt:
        a, h, t = (scatter(each, 4, grid) for each in (square, hermitian, tall))
        assert gathered(rt, sl.linalg.solve(a, scatter(b, 6)), np.linalg.solve(square, b))
        assert gathered(rt, sl.linalg.inv(a), np.linalg.inv(square))
        assert np.allclose(sl.linalg.slogdet(a), np.linalg.slogdet(square))
        x = sl.linalg.lu_solve(sl.linalg.lu_factor(a), b[:, 0], trans=1)
        assert np.allclose(square.T @ x, b[:, 0])
        upper = sl.linalg.cholesky(h, upper=True)
        assert gathered(rt, upper, np.linalg.cholesky(hermitian, upper=True))
        assert np.allclose(hermitian @ sl.linalg.cho_solve((upper, False), b[:, 0]), b[:, 0])
        assert gathered(rt, sl.linalg.solve(h, b, "pos"), np.linalg.solve(hermitian, b))
        for tiled, whole in [(a, square), (t, tall)]:
            for ours, numpys in zip(sl.linalg.qr(tiled), np.linalg.qr(whole), strict=True):
                assert gathered(rt, ours, numpys)
        y = random(90)
        assert all(map(np.allclose, sl.linalg.lstsq(t, y), np.linalg.lstsq(tall, y)))
        with pytest.raises(LinAlgError, match="Singular"):
            sl.linalg.inv(scatter(np.ones((9, 9)), 4))
        with pytest.raises(ValueError, match="infs or NaNs"):
            sl.linalg.lu_factor(scatter(np.diag([*range(8), np.inf]), 4))
    assert rt.stats().tasks_by_device["cpu"] > 300


def test_a_simulated_gather_sends_each_tile_once(tmp_path):
    with simulated(tmp_path, 4) as rt:
        assert rt.gather(scatter(np.ones((8, 8)), 2)).shape == (8, 8)
    assert rt.stats().messages_sent == 12


def test_the_kernels_flops_add_up(tmp_path):
    with sl.Runtime(1, 0, 0, trace=tmp_path):
        sl.linalg.cholesky(a := positive_definite(50), tile=16)
        sl.linalg.matmul(a[:20], a[:, :30], tile=16)
    flops = sum(filter(None, sl.trace.load(tmp_path).tasks["flops"].to_pylist()))
    assert flops == pytest.approx(50**3 / 3 + 2 * 20 * 50 * 30)
