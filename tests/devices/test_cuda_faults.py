"""GPUs that are busy, full, forked or broken. Each case needs a new process and a played driver."""

import subprocess
import textwrap

import pytest
from device_tasks import require_played_gpus
from outside import program
from support import CHILD_ENVIRONMENT, python_command, run_python

HEADER = """
import gc, warnings, cupy, pytest
from device_tasks import *
from doubles.played_cuda.connect import library
played, MIB = library(), 1 << 20

def kinds_used(**options):
    x = counting(4)
    with sl.Runtime(1, opencl=0, **options) as rt:
        bump(x)
    assert list(x) == [1, 2, 3, 4]
    return sorted(rt.stats().device_time_s)
"""


def run(*parts, gpus=1):
    require_played_gpus(gpus)
    return run_python(HEADER + "\n".join(map(textwrap.dedent, parts))).stderr


BUSY = "for gpu in range(cupy.cuda.runtime.getDeviceCount()): played.played_refuse(gpu, {})"
FULL = "for gpu in range(cupy.cuda.runtime.getDeviceCount()): played.played_leave_free(gpu, MIB)"
FORK = """
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
IN_USE = "assert 'cuda' in kinds_used(); held = discovery.find('cuda')[0].allocate(8)"


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (BUSY.format(46), "cuda:0 (Played H100) can't be opened: CUDA_ERROR_DEVICE_UNAVAILABLE"),
        (BUSY.format(2), "cuda:0 (Played H100) can't be opened: CUDA_ERROR_OUT_OF_MEMORY"),
        (FULL, "cuda:0 (Played H100) can't be opened: only 1 MiB"),
        (IN_USE + FORK + "del held", "cuda:0 (Played H100) can't be opened: its driver was start"),
        ("cupy.cuda.Device(0).use()" + FORK, "before this process was forked"),
    ],
    ids=["busy", "no room for a context", "full", "forked", "forked after another library"],
)
def test_a_default_runtime_carries_on_without_the_gpu_and_says_so_once(trouble, cause):
    said = run(
        trouble,
        f"""
        warnings.simplefilter("always")
        assert "cuda" not in kinds_used() + kinds_used()
        with pytest.raises((RuntimeError, ValueError), match="accelerator"):
            sl.Runtime(cpus=0, opencl=0).open()
        if {trouble != FULL}:
            with pytest.raises(RuntimeError, match="cuda=1 asks for a device, but") as raised:
                kinds_used(cuda=1)
            assert {cause!r} in str(raised.value)
        """,
    )
    assert said.count(cause) == 1
    assert "Traceback" not in said


def test_hidden_gpus_are_no_fault():
    require_played_gpus()
    source = "os.environ['CUDA_VISIBLE_DEVICES'] = ''\nwith sl.Runtime(): pass"
    assert run_python(source).stderr == ""


def test_gpu_1_works_without_a_context_on_gpu_0():
    said = run(
        """
        played.played_refuse(0, 46)
        rt = sl.Runtime(1, opencl=0).open()
        played.played_refuse(0, 0)
        small, large = counting(4), counting(5 * MIB)
        for x in (small, large):
            bump.options(on="cuda")(x), bump.options(on="cpu")(x[:2]), bump.options(on="cuda")(x)
        assert list(identity.options(on="cuda")(small).result()) == [3, 4, 4, 5]
        rt.wait(large)
        del x, large
        rt.close()
        gc.collect()
        assert (played.played_has_context(0), played.played_has_context(1)) == (False, True)
        assert played.played_used_bytes(1) == 0
        assert cupy.cuda.runtime.getDevice() == 0
        """,
        gpus=2,
    )
    assert said.count("can't be opened") == 1


def test_each_rank_makes_a_context_only_on_its_own_gpu():
    require_played_gpus(2)
    source = HEADER + textwrap.dedent("""
        with sl.Runtime(1, opencl=0, comm=(comm := sl.mpi.world())) as rt:
            tiles = sl.mpi.scatter(np.ones((4, 4), np.uint64), 2)
            for index in tiles.indices():
                bump.options(on="cuda")(tiles[index])
            rt.wait()
        gc.collect()
        assert all(played.played_has_context(gpu) == (gpu == comm.rank) for gpu in (0, 1))
    """)
    command = [program("mpiexec"), "-n", "2", *python_command(source)]
    subprocess.run(command, env=CHILD_ENVIRONMENT, check=True, timeout=100)


def test_a_bodys_own_allocation_takes_the_room_of_idle_data():
    run(
        """
        played.played_leave_free(0, 100 * MIB)
        runs = []

        @sl.task(on="cuda")
        def grow(x: sl.InOut, mebibytes, runs: sl.InOut):
            runs.append(mebibytes)
            x += 1
            scratch = cupy.empty(mebibytes * MIB, np.uint8)
            scratch[:4] = 1
            x[:4] += scratch[:4]

        tiles = [counting(MIB) for _ in range(10)]
        with sl.Runtime(0, 1, 0) as rt:
            for tile in tiles:
                bump(tile)
            rt.drain()
            assert played.played_used_bytes(0) == 80 * MIB
            grow(tiles[0], 40, runs).result()
            assert played.played_used_bytes(0) > 90 * MIB, "it freed more than it had to"
            grow(tiles[1], 90, runs).result()
            assert isinstance(grow(tiles[2], 95, runs).exception(), MemoryError)
            bump(tiles[3])
        assert runs == [40, 90, 95]
        assert [tile[0] for tile in tiles] == [3, 3, 2, 2] + [1] * 6
        assert [tile[-1] - (MIB - 1) for tile in tiles] == [2] * 4 + [1] * 6
        """
    )


def test_room_is_made_in_the_middle_of_a_run_of_short_tasks():
    run(
        """
        played.played_leave_free(0, 100 * MIB)

        @sl.task(on="cuda")
        def step(x: sl.InOut, nbytes):
            x += 1
            cupy.empty(nbytes, np.uint8)

        x, y, idle = counting(4), counting(4), counting(8 * MIB)
        with sl.Runtime(0, 1, 0):
            bump(idle)
            for k in range(1000):
                step(x, 99 * MIB * (k == 700)), step(y, 0)
        assert (x[0], y[0], idle[0]) == (1000, 1000, 1)
        """
    )


def test_an_argument_takes_the_room_that_bodies_left_cached():
    run(
        """
        played.played_leave_free(0, 100 * MIB)
        with sl.Runtime(0, 1, 0):
            sl.task(lambda: cupy.empty(90 * MIB, np.uint8).size, on="cuda")().result()
            bump(x := counting(8 * MIB))
        assert x[0] == 1
        """
    )


def test_a_kernels_fault_fails_its_task_and_the_next_runtime_uses_the_cpus():
    said = run(
        """
        crash = cupy.RawKernel('extern "C" __global__ void crash() { __trap(); }', "crash")
        with pytest.raises(sl.DeviceError, match="cudaErrorLaunchFailure"), sl.Runtime(1, 1, 0):
            bump.options(on="cuda")(x := counting(5 * MIB)).result()
            sl.task(lambda: crash((1,), (1,), ()), on="cuda")().result()
        assert "cuda" not in kinds_used() or int(os.environ["PLAYED_GPUS"]) > 1
        """
    )
    assert "cuda:0 (Played H100) can't be opened: cudaErrorLaunchFailure" in said
    assert "Traceback" not in said


def test_arguments_move_only_through_pinned_memory():
    run(
        """
        small, large = counting(64, 64), counting(2500, 2500)
        with sl.Runtime(0, 1, 0):
            for x in (small, large):
                bump(x[:50, :40]), bump(x[50:].T[:30]), bump(x[3, 41:])
        assert played.played_pageable_copies() == 0
        """
    )


def test_rows_may_be_further_apart_than_a_2d_copy_allows():
    run(
        """
        wide = np.zeros((2, 1 << 28), np.uint64)  # its pages are never touched
        with sl.Runtime(0, 1, 0):
            bump(wide[:, : MIB // 2])
        assert wide[:, MIB // 2 - 1 : MIB // 2 + 1].tolist() == [[1, 0], [1, 0]]
        """
    )
