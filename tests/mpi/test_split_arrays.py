"""Whole jobs whose large arrays are split among the ranks."""

import re
import textwrap

import numpy as np
import pytest
from mpi.ranks import run_job
from mpi.split_cases import CASES

import starloom as sl

thorough = pytest.mark.thorough
PRELUDE = """\
import os, sys, time
import numpy as np
rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
"""


@pytest.fixture
def run(tmp_path):
    """Its script starts at line 4."""

    def run(script, *options, size=2):
        (path := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script).lstrip("\n"))
        return run_job(size, "-m", "starloom", "run", *options, path, tmp_path)

    return run


@pytest.mark.parametrize(
    ("size", "names"),
    [
        (2, [*CASES, "1"]),
        pytest.param(3, [*CASES, "100", "201", "301", "401"], marks=thorough),
        pytest.param(5, ["only_halos_travel", "501"], marks=thorough),
    ],
)
def test_programs_agree_with_numpy(tmp_path, size, names):
    job = run_job(size, "-m", "mpi.split_cases", tmp_path, *names)
    assert (job.returncode, job.stdout.split()) == (0, names), job.stderr


def test_no_rank_holds_an_array_that_is_larger_than_its_memory(run, tmp_path):
    job = run(
        """
        import resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        before = peak()
        u = np.random.default_rng(0).random((3000, 4000))
        u *= 2
        np.save(f"{sys.argv[1]}/u", u)
        print(u.sum().hex(), u[-1, -1], u)
        assert peak() - before < 0.75 * u.nbytes, peak() - before
        np.median(u[:200])
        np.median(u)
        """,
        "--memory=80MB",
        "--explain",
    )
    expected = np.random.default_rng(0).random((3000, 4000)) * 2
    assert (np.load(tmp_path / "u.npy") == expected).all()
    total, rest = job.stdout.split(" ", 1)
    assert float.fromhex(total) == pytest.approx(expected.sum(), rel=1e-14)
    assert rest == f"{expected[-1, -1]} {expected}\n"
    assert (job.returncode, job.stderr.count("MemoryError")) == (1, 1), job.stderr
    assert re.search(r"line 13.*would need 96 MB.*median", job.stderr, re.DOTALL)
    assert job.stderr.count("script.py:12 gathered 6.4 MB on every rank: median") == 1


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("u += rank", "script.py:5 has other values or shapes on rank 1"),
        pytest.param("u += np.arange(700) * rank", "script.py:5 has other", marks=thorough),
        pytest.param("u = np.asarray(u.__array__() + rank) * 2", "py:5 has other", marks=thorough),
        pytest.param("u[0] = [rank] * 700", "script.py:5 has other", marks=thorough),
        pytest.param("rank and sys.exit()", "rank 1 is at the end of the program", marks=thorough),
        # Each then waits for a halo that the other never sends.
        pytest.param(
            "for _ in range(3000): u[1:] = u[:-1] if rank else np.roll(u, -1, 0)[1:]",
            "script.py:5 has other",
            marks=thorough,
        ),
    ],
)
def test_ranks_that_differ_end_the_job(run, script, expected):
    job = run(f"u = np.ones((700, 700))\n{script}\nprint(u.sum())")
    assert job.returncode
    assert not job.stdout
    assert job.stderr.count("the ranks differ") == 1
    assert expected in job.stderr


@thorough
@pytest.mark.parametrize(
    ("failure", "cause", "count"),
    [
        ("rank == 2 and 1 / 0", "ZeroDivisionError", 1),
        ("sys.exit('no input')", "no input", 1),
        ("rank == 1 and os.kill(os.getpid(), 9)", "Traceback", 0),
    ],
)
def test_a_failure_ends_the_job_and_is_shown_once(run, failure, cause, count):
    job = run(f"u = np.ones((700, 700))\n{failure}\nprint(u.sum(), 'done')", size=3)
    assert job.returncode
    assert "done" not in job.stdout
    assert job.stderr.count(cause) == count
    assert "differ" not in job.stderr


@thorough
def test_a_program_that_uses_mpi_keeps_whole_arrays(run):
    script = """
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        MPI.Init()
        os.write(1, b"%d\\n" % MPI.COMM_WORLD.allreduce((np.ones(500_000) * (rank + 1)).sum()))
        MPI.Finalize()
        """
    assert run(script).stdout.split() == ["1500000"] * 2


@thorough
def test_splitting_ends_when_a_program_turns_to_mpi(run):
    script = """
        import starloom as sl
        u = np.arange(500_000) * 2
        world = sl.mpi.world()
        assert len({*world.allgather(np.random.rand())}) == 2
        os.write(1, b"%d\\n" % (u[-1] + world.allreduce((u * 0 + world.rank).sum())))
        """
    job = run(script)
    assert job.stdout.split() == ["1499998"] * 2, job.stderr


@thorough
def test_programs_that_split_nothing_may_differ(run, tmp_path):
    script = """
        np.save(f"{sys.argv[1]}/{rank}", np.arange(rank + 1))
        if rank:
            np.save(f"{sys.argv[1]}/sum", 7)
        """
    assert run(script).returncode == 0
    assert [np.load(tmp_path / f"{name}.npy").tolist() for name in (0, 1, "sum")] == [
        [0],
        [0, 1],
        7,
    ]


@thorough
def test_a_rank_that_alone_wants_mpi_says_so_and_ends():
    script = """if True:
        import os
        from starloom.arrays.ranks import joining
        joining.PATIENCE_S = 0.02
        if (os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == "0":
            import starloom.numpy
        else:
            import time; time.sleep(1)
        """
    job = run_job(2, "-c", script)
    assert job.returncode
    assert "Every rank must import starloom.numpy" in job.stderr


@thorough
def test_a_forked_child_can_read_what_was_split(run):
    script = """
        import multiprocessing
        u = np.arange(500_000) * 2
        def last(i): return int(u[-i])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(last, [1, 2]), (u + 1).max())
        """
    job = run(script)
    assert job.stdout == "[999998, 999996] 999999\n", job.stderr


def test_a_rank_works_on_its_interior_while_the_halo_is_late(run, tmp_path):
    script = """
        u = np.ones((4000, 2000))
        u.sum()
        time.sleep(0.5 * rank)
        v = np.empty_like(u)
        v[1:-1] = u[2:] + u[:-2]
        assert v[5, 5] == 2
        """

    def gaps_between_tiles(trace):
        tasks = sl.trace.load(trace).tasks.to_pylist()
        return np.diff(sorted(task["start"] for task in tasks if task["name"] == "script.py:8"))

    def overlaps(folder):
        job = run(script, "--cpus", "1", "--trace", folder)
        assert job.returncode == 0, job.stderr
        gaps = max(map(gaps_between_tiles, folder.iterdir()), key=max)
        return gaps.argmax() > 0.7 * len(gaps) > 2

    # An idle worker may take the receive before the tiles are submitted.
    assert any(overlaps(tmp_path / str(attempt)) for attempt in range(8))
