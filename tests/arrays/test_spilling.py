"""Data beyond the memory budget keeps its values, and stays within the budget."""

import gc
import os
import random
import resource
import stat
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from support import Gate, add, eventually, fill, run_python, total

import starloom as sl
import starloom.numpy as np
from starloom import _core
from starloom.data import budget
from starloom.devices import cgroups

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _operations_do_not_wait_for_their_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["cached", "uncached"])
def rt(request, tmp_path):
    """Uncached, the pages really go to the disk, and dead ones are cleared."""
    gc.collect()
    with sl.Runtime(2, 0, 0, memory=16 * MIB, spill_dir=tmp_path) as runtime:
        if request.param == "uncached":
            _core.set_memory_budget(16 * MIB, True, [os.fsencode(tmp_path)], False, 0)
        yield runtime


def spill_files(folder, process="self"):
    handles = Path(f"/proc/{process}/fd")
    return [each for each in handles.iterdir() if str(each.resolve()).startswith(str(folder))]


def stencil(np, n, steps):
    u = np.zeros((n, n))
    u[::7] = np.arange(n)
    for step in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u = np.roll(u, step, 0) + u[::-1] if step % 3 == 0 else u
    return u


def test_a_stencil_keeps_numpys_bits_and_leaves_nothing(rt, tmp_path):
    found = stencil(np, 1500, 7)
    assert (found == stencil(numpy, 1500, 7)).all()
    stats = rt.stats()
    assert min(stats.disk_bytes_written, stats.disk_bytes_read) > 16 * MIB
    assert stats.disk_s > 0
    (file,) = spill_files(tmp_path)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert not list(tmp_path.iterdir())
    del found
    sl.wait()
    assert eventually(lambda: not spill_files(tmp_path))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
def test_random_programs_whose_arrays_die_while_work_is_pending(rt, seed):
    def program(np):
        rng, n = random.Random(seed), 1_100_000
        names = [np.arange(float(n)) + at for at in range(3)]
        for step in range(40):
            a, b = rng.sample(names, 2)
            at, cut, choice = rng.randrange(3), rng.randrange(1, n), rng.randrange(6)
            if choice < 3:
                names[at] = (np.roll(a, cut) + b[::-1]) * 0.5
            elif choice == 3:
                a[cut:] = a[:-cut] + 1
            elif choice == 4:
                names[at] = partly = np.empty(n)
                partly[:cut] = a[:cut]
                numpy.asarray(partly)[cut:] = step
            else:
                a[cut] = b[cut]
            del a, b
        return names

    assert all(map(numpy.array_equal, program(np), program(numpy)))


def test_dead_data_is_not_written(rt):
    def written(keeps):
        x, kept = np.arange(3_000_000.0), []
        sl.wait(x)
        before = rt.stats().disk_bytes_written
        for _ in range(6):
            middle = x[::-1] + 1
            x[:] = middle
            kept += [middle] * keeps
        sl.wait()
        return rt.stats().disk_bytes_written - before

    assert written(keeps=False) < written(keeps=True)


def test_exposed_memory_stays_valid_while_other_data_moves(rt):
    x = np.arange(3_000_000.0)
    view = numpy.asarray(x)
    for step in range(3):
        sl.wait(np.ones(3_000_000) * step)
        view[step::1000] = -1
    expected = numpy.arange(3_000_000.0)
    expected[numpy.arange(x.size) % 1000 < 3] = -1
    assert (x == expected).all()
    assert (np.sort(x) == numpy.sort(expected)).all()


def test_tiles_are_spilled_and_used_while_they_are_in_memory(rt):
    tiled = sl.TiledArray((24 * 512, 512), 512)
    with Gate(), Gate():
        for step in range(6):
            for index in tiled.indices():
                add(tiled[index], step) if step else fill(tiled[index], index[0])
    assert total(tiled[23, 0]).result() == (23 + 15) * 512**2
    rt.wait()
    assert budget.traffic().spilled_bytes >= 32 * MIB
    # In program order, each of the five sweeps would read most of it again.
    assert rt.stats().disk_bytes_read < 48 * MIB


def test_clean_data_is_not_written_again(rt):
    x = np.arange(5_000_000.0)
    sl.wait(x)
    x.sum(), x.sum()
    before = rt.stats()
    assert x.max() == x.size - 1
    assert rt.stats().disk_bytes_read > before.disk_bytes_read
    assert rt.stats().disk_bytes_written - before.disk_bytes_written <= 4 * MIB


def test_linear_algebra_works_on_spilled_arrays(rt):
    a = numpy.random.default_rng(0).random((1100, 1100))
    a = a + a.T + 1100 * numpy.eye(1100)
    factor = np.linalg.cholesky(np.array(a))
    assert np.allclose(factor @ factor.T, a)
    assert budget.traffic().spilled_bytes


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(8 * MIB),
        lambda: np.ones(8 * MIB)[5],
        lambda: (np.arange(4096.0)[:, None] + np.arange(4096.0))[0, 0],
        lambda: np.random.default_rng(0).random(8 * MIB),
        lambda: fill(sl.empty(8 * MIB), 1),
    ],
)
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, make):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with sl.Runtime(2, 0, 0, memory=16 * MIB, spill_dir=tmp_path):
        sl.wait(kept := np.arange(2.0 * MIB))
        resource.setrlimit(resource.RLIMIT_FSIZE, (40 * MIB, before[1]))
        try:
            with pytest.raises(MemoryError, match=f"{tmp_path}: File too large"):
                make()
            too_large = kept[:4096, None] + kept[:4096]
            kept += 1
            sl.wait()
            with pytest.raises(MemoryError, match=str(tmp_path)):
                (too_large + 1).sum()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert kept.sum() == (2 * MIB + 1) * MIB


def test_the_default_follows_the_cgroup_and_avoids_folders_in_memory(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(cgroups, "memory_limit", lambda: 64 * MIB)
        patch.setenv("TMPDIR", "/dev/shm")
        lift = budget.impose(budget.Budget())
    try:
        x = np.zeros(8 * MIB)
        assert budget.traffic().spilled_bytes >= x.nbytes
        assert not spill_files("/dev/shm")
    finally:
        lift()


def test_a_simulation_spills_nothing(tmp_path):
    with sl.Runtime(simulate=sl.Machine(1), memory=MIB, spill_dir=tmp_path):
        sl.task(print, modes={0: sl.Out}, cost=1.0)(data := sl.empty(2**27))
        assert not spill_files(tmp_path)
    del data


def test_parent_and_child_keep_their_own_values_after_a_fork(tmp_path):
    run_python(f"""
        os.environ.update(STARLOOM_MEMORY="4MB", STARLOOM_SPILL_DIR={str(tmp_path)!r})
        import starloom.numpy as np
        x, (reader, writer), children = np.ones(1 << 20), os.pipe(), []
        for expected in (1, 1, 2):
            x[:] = expected
            sl.wait()
            if not (child := os.fork()):
                os.read(reader, 1)
                is_right = (x == expected).all()
                x += 10
                y = x * 2
                os._exit(not (is_right and y.min() == y.max() == 2 * expected + 20))
            children.append(child)
        x[:] = 3
        sl.wait()
        os.write(writer, b"abc")
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
        assert (x == 3).all() and sl.data.budget.traffic().spilled_bytes
    """)


@pytest.mark.thorough
def test_an_unchanged_script_stays_within_its_budget(tmp_path):
    (tmp_path / "big.py").write_text(
        "import numpy as np\n"
        "u = np.random.default_rng(0).random((6000, 6000))\n"
        "for _ in range(3): u[1:-1] = 0.5 * (u[2:] + u[:-2])\n"
        "print(round(u.mean(), 2), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-m", "starloom", "run", "--memory", "64MiB", "--explain", "big.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=100)
    mean, peak_kib = done.stdout.split()
    assert mean == "0.5"
    assert int(peak_kib) < (64 + 200) << 10
    assert "went to the spill file" in done.stderr


def test_bad_settings_are_named(tmp_path):
    with pytest.raises(ValueError, match="memory must be from 1"):
        sl.Runtime(memory=0)
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError, match="file"):
        sl.Runtime(spill_dir=tmp_path / "file").open()
    wrong = "os.environ['STARLOOM_MEMORY'] = 'lots'; sl.Runtime().open()"
    assert "STARLOOM_MEMORY takes a size" in run_python(wrong, status=1).stderr
