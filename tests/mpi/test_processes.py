"""Whole jobs: how they end, the demo and the example."""

import json
import textwrap

import pytest
from mpi.ranks import TESTS, run_job

PRELUDE = """
import os, signal, sys
from mpi4py import MPI
from mpi.programs import *
from starloom.mpi import cluster, shutdown
cluster.PATIENCE_S = shutdown.PATIENCE_S = 0.3
comm = MPI.COMM_WORLD
"""


def job(code):
    return run_job(2, "-c", PRELUDE + textwrap.dedent(code))


@pytest.mark.parametrize(
    "death",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        pytest.param("os._exit(3)", marks=pytest.mark.thorough),
    ],
)
def test_a_killed_rank_ends_the_job(death):
    ended = job(f"""
        with runtime(comm) as rt:
            data = sl.empty(4, owner=1)
            sl.task(lambda x: {death}, modes={{0: sl.Out}})(data)
            print("result", read(rt, data))
    """)
    assert ended.returncode != 0
    assert "result" not in ended.stdout


def test_a_failed_rank_ends_a_job_whose_other_ranks_are_in_their_own_mpi_call():
    ended = job("""
        with runtime(comm):
            if comm.rank == 1:
                raise OSError("no input")
            comm.Barrier()
    """)
    assert ended.returncode != 0
    assert "no input" in ended.stderr


@pytest.mark.thorough
def test_an_uncaught_failure_is_printed_by_every_rank():
    ended = job("""
        shutdown.PATIENCE_S = 60
        with runtime(comm):
            boom(filled(1, 1))
    """)
    assert ended.returncode != 0
    assert all(f"This is rank {rank} of 2" in ended.stderr for rank in range(2))


@pytest.mark.thorough
@pytest.mark.parametrize("fails", [False, True])
def test_a_runtime_left_open_is_closed_at_exit(fails):
    ended = job(f"""
        runtime(comm).open()
        if {fails} and comm.rank == 1:
            raise OSError("no input")
        sl.task(lambda x, y: print("got", x[0]), modes={{1: sl.Out}})(filled(7, 1), np.ones(1))
    """)
    assert (ended.returncode != 0) == fails
    assert ended.stdout.count("got") == 2 or "rank 1 left the block with OSError" in ended.stderr


@pytest.mark.thorough
def test_a_runtime_that_opens_on_some_ranks_only_ends_the_job():
    ended = job("""
        rt = runtime(comm)
        if comm.rank == 1:
            raise OSError("no input")
        rt.open()
    """)
    assert ended.returncode != 0


@pytest.mark.thorough
def test_the_demo_on_four_ranks():
    ended = run_job(4, "-m", "starloom", "demo", "cholesky", "--n", "500", "--tile", "64", "--json")
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stdout)
    assert 0 < report["residual"] < 1e-14
    assert (report["ranks"], report["passed"]) == (4, True)
    assert report["tasks_by_device"]["cpu"] >= 120
    assert report["messages_sent"] > 30


@pytest.mark.thorough
def test_the_demo_refuses_bad_input_once():
    ended = run_job(2, "-m", "starloom", "demo", "cholesky", "--n", "10000000", "--json")
    assert (ended.returncode, ended.stdout.count("{")) == (2, 0)
    assert ended.stderr.count("GiB, and") == 1


@pytest.mark.thorough
def test_the_example_on_three_ranks():
    ended = run_job(3, TESTS.parent / "examples" / "distributed_heat.py")
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("3 rank(s)") == 1
