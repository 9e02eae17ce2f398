"""A job that splits its arrays leaves the files, and runs the commands, that one process would."""

import sqlite3
import textwrap
from contextlib import closing

import numpy as np
import pytest
from mpi.ranks import run_job
from outside import module

thorough = pytest.mark.thorough


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(script, size=2):
        prelude = "import os, sys\nimport numpy as np\nu = np.arange(490_000.0).reshape(700, 700)\n"
        (tmp_path / "script.py").write_text(prelude + textwrap.dedent(script))
        return run_job(size, "-m", "starloom", "run", "script.py")

    return run


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=thorough)])
def test_compiled_code_writes_one_right_file(run, size):
    h5py = module("h5py")
    job = run(
        """
        import h5py, sqlite3, time
        from starloom._core import arrays
        with h5py.File("out.h5", "w") as file:
            file.create_dataset("steps", (0, 700), float, maxshape=(None, 700), compression="gzip")
        for step in range(3):
            u = np.roll(u, 1, 0) + 1
            with h5py.File("out.h5", "a") as file:
                file["steps"].resize(len(file["steps"]) + 1, 0)
                file["steps"][-1] = u[0]
                file[f"u{step}"] = u
                assert file["steps"][-1, 0] == u[0, 0]
        with h5py.File("out.h5") as file:
            assert (file["u2"][...] == u).all()
        try:
            h5py.File("out.h5", "x")
        except FileExistsError:
            print("exists")

        np.lib.format.open_memmap("map.npy", "w+", float, u.shape)[:] = u
        for _ in range(2):
            mapped = np.load("map.npy", mmap_mode="r+")
            mapped += 1
            mapped.flush()
        assert mapped[5, 5] == u[5, 5] + 2

        database = sqlite3.connect("runs.db")
        database.execute("create table runs (total)")
        for _ in range(2):
            with database:
                database.execute("insert into runs values (?)", [float(u.sum())])
        assert len(database.execute("select * from runs").fetchall()) == 2
        database.close()

        for mode, end in [("wb", 1 << 20), ("ab", 2 << 20)]:
            with open("stream", mode) as file:
                file.write(bytes(1 << 20)), file.flush(), os.fsync(file)
                assert file.tell() == end
                while not (status := os.fstat(file.fileno())).st_nlink and status.st_blocks > 8:
                    time.sleep(0.01)  # the other ranks keep none of it

        with open("draft", "a+") as file:
            file.write("once")
            file.seek(0)
            assert file.read() == "once"
        os.replace("draft", "final")
        assert os.path.getsize("final") == 4 and arrays.is_split(u + 1)
        """,
        size,
    )
    assert (job.returncode, job.stdout) == (0, "exists\n"), job.stderr
    u, rows = np.arange(490_000.0).reshape(700, 700), []
    with h5py.File("out.h5") as file:
        for step in range(3):
            rows.append((u := np.roll(u, 1, 0) + 1)[0])
            assert (file[f"u{step}"][...] == u).all()
        assert np.array_equal(file["steps"], rows)
    assert (np.load("map.npy") == u + 2).all()
    with closing(sqlite3.connect("runs.db")) as database:
        assert database.execute("select * from runs").fetchall() == [(u.sum(),)] * 2


def test_a_command_runs_once_and_all_ranks_get_its_results(run, tmp_path):
    job = run(
        """
        import subprocess
        assert os.system("echo system >> log; exit 3") == 3 << 8
        done = subprocess.run("echo run >> log; echo $$; echo bad >&2; exit 2", shell=True,
                              capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (2, "bad\\n")
        u += int(done.stdout)  # the ranks compare it
        data = bytes(range(256)) * 2000
        assert subprocess.check_output(["tee", "-a", "piped"], input=data) == data
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdin.write(b"line\\n"), child.stdin.flush()
            assert child.stdout.readline() == b"line\\n"
            child.kill()
        assert child.returncode == -9
        try:
            subprocess.run(["no such command"])
        except FileNotFoundError:
            print(u[0, 0] == int(done.stdout), open("log").read().split())
        subprocess.Popen(["sleep", "0.5"])
        """
    )
    assert (job.returncode, job.stdout) == (0, "True ['system', 'run']\n"), job.stderr
    assert (tmp_path / "piped").stat().st_size == 512_000


@thorough
def test_an_update_from_another_thread_is_refused_by_name(run, tmp_path):
    module("h5py")
    job = run(
        """
        import h5py
        from concurrent.futures import ThreadPoolExecutor
        def save(): h5py.File("out.h5", "w").close()
        ThreadPoolExecutor().submit(save).result()
        """
    )
    assert job.returncode
    assert f"all 2 ranks would update {tmp_path / 'out.h5'} at once" in job.stderr
    assert not (tmp_path / "out.h5").exists()
