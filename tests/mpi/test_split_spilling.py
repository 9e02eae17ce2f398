"""Split arrays that are several times a rank's memory budget, and their files."""

import json
import re
import signal
import subprocess
import textwrap

import numpy as np
import pytest
from mpi.ranks import run_job, start, stop
from support import eventually

import starloom as sl

thorough = pytest.mark.thorough
PRELUDE = """\
import os, sys
import numpy as np
import starloom as sl
from starloom.data import budget
folder, rank = sys.argv[1], int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SPILL_DIR", str(tmp_path / "spill"))

    def command(script, *options):
        (path := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        return "-m", "starloom", "run", *options, path, tmp_path

    return command


MIXED = """
def mixed(np):
    u = np.random.default_rng(0).random((2000, 2000))
    for step in range(3):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u = np.roll(u, 700 * step + 1, 0) + u.T
    u[100:900] = u[:-801:-1] * 2
    u[:300].sort()
    planes = np.zeros((3, 2000, 2000))
    planes += u
    planes[1, 1:] -= planes[2, :-1]
    return planes[0] + planes[1]
"""


@pytest.mark.parametrize(("size", "is_cached"), [(2, False), pytest.param(3, True, marks=thorough)])
def test_a_program_keeps_numpys_bits_and_shows_its_disk_time(command, tmp_path, size, is_cached):
    uncached = "sl._core.set_memory_budget(8 << 20, True, [folder.encode()], False, 0)\n"
    script = MIXED + uncached * (not is_cached) + "np.save(f'{folder}/u', mixed(np))\n"
    options = "--memory=8MiB", "--explain", f"--trace={tmp_path / 'trace'}"
    job = run_job(size, *command(script, *options))
    assert job.returncode == 0, job.stderr
    exec(MIXED, names := {})
    assert (np.load(tmp_path / "u.npy") == names["mixed"](np)).all()
    assert "went to the spill file" in job.stderr


@thorough
def test_a_rank_keeps_to_its_budget_through_files_and_a_restart(command, tmp_path):
    checkpoint = "checkpoint = sl.Checkpoint(f'{folder}/state')\n"
    first = """
        u = np.arange(4000.0)[:, None] + np.arange(8000.0)
        u[1:] += u[:-1]
        np.save(f"{folder}/u", u)
        checkpoint.save({"u": u, "planes": np.ones((4, 4000, 2000)) * 2})
        u += 1
        sl.wait(u)
        assert budget.traffic().spilled_bytes > 100 << 20
        """
    second = """
        state = checkpoint.load()
        assert (state["u"] == np.load(f"{folder}/u.npy")).all()
        assert state["planes"].min() == 2
        print(state["u"][-1, -1], state["u"][1, 0])
        """
    for size, script, beyond in [(2, first, 200), (3, second, 100)]:
        within = f"assert peak() < (24 + {beyond}) << 20, peak()"
        script = checkpoint + textwrap.dedent(script) + within
        job = run_job(size, *command(script, "--memory=24MiB"))
        assert job.returncode == 0, job.stderr
    assert job.stdout == f"{2 * (3999.0 + 7999) - 1} 1.0\n"


@pytest.mark.parametrize(
    "failure",
    [
        "v = u[:, None] + np.ones((8, 1))",
        pytest.param("v = np.zeros(30_000_000)", marks=thorough),
    ],
)
def test_a_full_disk_on_one_rank_ends_the_job_and_is_named(command, tmp_path, failure):
    script = f"""
        import resource
        sl.wait(u := np.arange(2e6).reshape(-1, 1000))
        if rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20 << 20, resource.RLIM_INFINITY))
        {failure}
        v[0] += 1
        sl.wait(v)
        print(v.sum(), "done")
        """
    job = run_job(2, *command(script, "--memory=4MiB"))
    assert job.returncode
    assert not job.stdout
    assert re.search(f"rank 1 .*{tmp_path}/spill: File too large", job.stderr, re.DOTALL)


@thorough
def test_parent_and_child_keep_their_own_values_after_a_fork(command):
    script = """
        u = np.arange(2e6)
        large = np.ones(4_000_000)
        sl.wait(u, large)
        assert budget.traffic().spilled_bytes
        if not (child := os.fork()):
            plain = u.__array__()
            is_right = plain[0] + plain[-1] == 2e6 - 1
            plain[:] = 7
            os._exit(not is_right)
        assert os.waitpid(child, 0)[1] == 0
        print(u.sum(), large.sum())
        """
    job = run_job(2, *command(script, "--memory=16MiB"))
    assert job.stdout == f"{(2e6 - 1) * 1e6} 4000000.0\n", job.stderr


@thorough
def test_sigterm_lets_the_slowest_rank_finish_its_share(command, tmp_path):
    script = """
        import time
        from starloom.checkpoint.folder import Save
        usual = Save.write_parts
        Save.write_parts = lambda *args: time.sleep(rank) or usual(*args)
        sl.Checkpoint(f"{folder}/state").save({"u": np.arange(1e6)})
        time.sleep(60)
        """
    job = start(2, *command(script), stdout=subprocess.DEVNULL)
    try:
        manifest = tmp_path / "state" / "save-00000001" / "rank-0-of-2.json"
        assert eventually(manifest.exists)
        job.send_signal(signal.SIGTERM)
        job.wait(30)
    finally:
        stop(job)
    assert json.loads(manifest.read_text())["version"] == 2
    assert (sl.Checkpoint(tmp_path / "state").load()["u"] == np.arange(1e6)).all()
