"""Real MPI ranks on this machine, and how ranks on several hosts share devices."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from outside import module, program
from support import CHILD_ENVIRONMENT, eventually
from validate.helpers import COMMAND, action, validate

from starloom.validate.cluster import host_of, share

FOUR_GPUS = """
from doubles.simulated_engine import SimulatedEngine
from starloom.cli import main
from starloom.validate.engines import discovery
discovery.find = lambda *_, **__: [SimulatedEngine(i, 1.0 if i == 2 else 3.0) for i in range(4)]
main()
"""


@pytest.fixture
def mpiexec(home):
    module("mpi4py")
    environment = {**CHILD_ENVIRONMENT, "STARLOOM_HOME": str(home)}

    def start(ranks, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        launch = [program("mpiexec"), "-n", str(ranks), *command]
        started.append(subprocess.Popen(launch, text=True, env=environment, **pipes))
        return started[-1]

    started = []
    yield start
    for process in started:
        process.terminate()
        process.communicate()


@pytest.mark.thorough
def test_one_table_names_the_straggler(mpiexec, conf):
    run = mpiexec(4, sys.executable, "-c", FOUR_GPUS, "validate", conf(action(target_stress=0)))
    output = run.communicate(timeout=100)[0]
    assert run.returncode == 1
    assert output.count("Verdict") == output.count("Straggler") == 1
    assert "rank 2 cuda:2 reaches 33% of its siblings" in output
    assert output.splitlines()[-1] == "FAILED: 3 passed, 1 failed"


@pytest.mark.thorough
def test_every_rank_reports_in_one_object(mpiexec, conf):
    run = mpiexec(3, *COMMAND, conf(action(duration=20)), "--device", "cpu", "--json")
    found = json.loads(run.communicate(timeout=100)[0])
    assert (run.returncode, found["passed"], found["ranks"]) == (0, True, 3)
    assert [result["rank"] for result in found["actions"][0]["results"]] == [0, 1, 2]


@pytest.mark.thorough
def test_bad_input_stops_all_ranks_with_one_message(mpiexec, conf):
    run = mpiexec(2, *COMMAND, conf(action(target_stress=-1)))
    output, errors = run.communicate(timeout=100)
    assert (run.returncode, output, errors.count("must not be negative")) == (2, "", 1)


@pytest.mark.thorough
def test_ctrl_c_gathers_what_all_ranks_measured(mpiexec, conf, tmp_path):
    path, log = conf(action(duration=3_600_000, log_interval=20)), tmp_path / "log"
    run = mpiexec(2, *COMMAND, path, "--device", "cpu", "-l", log)
    assert eventually(lambda: log.exists() and "GFLOPS" in log.read_text())
    run.send_signal(signal.SIGINT)
    assert "INTERRUPTED: 2 interrupted" in run.communicate(timeout=60)[0]


def test_a_launcher_without_mpi4py_names_the_extra(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "'starloom[mpi]'" in validate("--dry-run", status=2).stderr


def shares(*ranks):
    """Each rank is its host, and the (kind, identity, threads) of what it sees."""
    for rank, (host, seen) in enumerate(ranks):
        cluster = SimpleNamespace(host=host, rank=rank, exchange=lambda _: list(ranks))
        yield share(cluster, [SimpleNamespace(kind=k, identity=i, threads=t) for k, i, t in seen])


def test_a_host_has_the_devices_that_its_ranks_see_between_them():
    views = [("n1", [("cuda", name, 0, 0)]) for name in "abb"] + [("n2", [("cuda", "c", 0, 0)])]
    own = [SimpleNamespace(kind="cuda", identity="a", gpu_id=0, index=0)]
    assert host_of(SimpleNamespace(host="n1", exchange=lambda _: views), own) == ({0, 1}, 2)


def test_each_gpu_is_tested_once_and_a_missing_one_is_noticed():
    gpus = [("cuda", name, None) for name in "abcd"]
    found = list(shares(("n1", gpus), ("n1", gpus), ("n2", gpus[:1]), ("n2", gpus[1:3])))
    assert ["".join(e.identity for e in s.engines) for s in found] == ["ac", "bd", "a", "bc"]
    assert found[0].warnings == ["n2 has 3 accelerator(s), where another host has 4"]


@pytest.mark.parametrize(
    ("masks", "threads", "turns"),
    [("aa", 2, [0, 0]), ("ab", 4, [0, 0]), ("aaaaaa", 1, [0, 0, 0, 0, 1, 1])],
)
def test_ranks_divide_the_cores_that_they_share(masks, threads, turns):
    found = list(shares(*(("n1", [("cpu", mask, 4)]) for mask in masks)))
    assert {s.engines[0].threads for s in found} == {threads}
    assert [s.cpu_turn for s in found] == turns
    assert {s.cpu_turns for s in found} == {max(turns) + 1}
