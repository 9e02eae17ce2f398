"""The store on file systems with no locks, without sqlite3, and through power cuts."""

import errno
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from support import CHILD_ENVIRONMENT, compile_bodies, python_command, run_python

from starloom.models import Footprint, Key, Store, StoreWarning, Summary, lockless
from starloom.models import store as store_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")

HERE = Path(__file__).parent
KEY = Key("gemm", "gemm", "0123", "some cpu", "cpu")  # the sample store has it too
SIZES = [Footprint.of_size(n) for n in (1, 2)]
ADD = f"""
    from starloom.models import *
    def add():
        Store(strict=True).add([({KEY!r}, size, Summary(1, 1.0), False) for size in {SIZES!r}])
"""
NO_LOCKS = {"LOCK_ERRNO": errno.ENOLCK}


def add():
    Store().add([(KEY, size, Summary(1, 1.0), False) for size in SIZES])


def counts():
    entries = Store(strict=True).entries(KEY)
    return [entries[size].count for size in SIZES]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_bodies(HERE / "played_disk.c", tmp_path_factory)


@pytest.fixture
def start(library, home):
    def start(source, **settings):
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}"
        settings = {**settings, "LD_PRELOAD": preloaded, "STARLOOM_HOME": home.resolve()}
        environment = CHILD_ENVIRONMENT | {name: str(value) for name, value in settings.items()}
        command = python_command(f"{ADD}\n    {source}")
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    return start


def output(child):
    out, errors = child.communicate(timeout=100)
    assert (child.returncode, errors) == (0, "")
    return out


@pytest.fixture
def no_locks(home):
    (home / "models.sqlite.no-locks").touch()


@pytest.mark.parametrize(
    "number", [errno.ENOLCK, pytest.param(errno.ENOSYS, marks=pytest.mark.thorough)]
)
def test_runs_without_locks_merge_into_a_store_of_version_1(start, number):
    shutil.copy(HERE / "samples" / "store-v1.sqlite", Store().path)
    before = Store().entries(KEY)
    # Each has a size of its own, since a run that finds an earlier sample may leave its first out.
    program = "[add() for _ in range(15)]; sl.Runtime(1, 0, 0).open(); total(np.ones({}))"
    for child in [start(program.format(size), LOCK_ERRNO=number) for size in (2, 3, 4)]:
        output(child)
    assert counts() == [45, 45]
    assert before.items() <= Store().entries(KEY).items()
    assert [listing.samples for listing in Store().models("total")] == [3]
    assert sorted(os.listdir(Store().home)) == ["models.sqlite", "models.sqlite.no-locks"]


@pytest.mark.parametrize(
    ("options", "are_local"),
    [
        ("nfs host:/home rw,vers=3,nolock,local_lock=all", True),
        ("lustre host@tcp:/work rw,localflock", True),
        ("lustre host@tcp:/work rw,flock", False),
        ("nfs4 host:/home rw,vers=4.2,local_lock=none", False),
    ],
)
def test_locks_that_other_hosts_do_not_see_count_as_none(
    options, are_local, home, tmp_path, monkeypatch
):
    device = f"{os.major(home.stat().st_dev)}:{os.minor(home.stat().st_dev)}"
    (tmp_path / "mounts").write_text(
        f"20 1 0:9999 / /a rw - nfs a:/a rw,nolock\n21 1 {device} / /b rw shared:1 - {options}\n"
    )
    monkeypatch.setattr(lockless, "_MOUNTS", tmp_path / "mounts")
    add()
    assert (counts(), (home / "models.sqlite.no-locks").exists()) == ([1, 1], are_local)


def test_a_writer_that_was_taken_for_dead_undoes_no_other_save(no_locks, monkeypatch):
    monkeypatch.setattr(lockless, "ABANDONED_S", 0.02)
    shrink = store_module._shrink

    def be_overtaken(db):
        monkeypatch.setattr(store_module, "_shrink", shrink)
        add()

    add()
    monkeypatch.setattr(store_module, "_shrink", be_overtaken)
    add()
    assert counts() == [3, 3]


def test_damage_is_set_aside_without_locks(no_locks):
    Store().path.write_text("not a database " * 100)
    with pytest.warns(StoreWarning, match="set aside"):
        add()
    assert counts() == [1, 1]


@pytest.mark.parametrize("settings", [{}, NO_LOCKS], ids=["locks", "no locks"])
def test_a_save_flushes_in_the_order_that_survives_a_power_cut(start, settings):
    """A cut may lose any write that has not been flushed, and any change to the folder."""
    add()
    steps = [line.split() for line in output(start("add()", LOG_STEPS=1, **settings)).splitlines()]
    store, journal, folder = "./models.sqlite", "./models.sqlite-journal", "."
    unflushed, commits = set(), 0
    for what, path in steps:
        if what == "write":
            # The old pages must be safe in the journal before any is overwritten.
            assert path != store or (["write", journal] in steps and not unflushed - {store})
            is_new = path == journal and ["flush", folder] not in steps
            unflushed |= {path, folder} if is_new else {path}
        elif what == "flush":
            unflushed.discard(path)
        elif (what, path) == ("remove", journal) or (what == "move" and ".lock/" in path):
            assert not unflushed
            unflushed, commits = {folder}, commits + 1
    assert (unflushed, commits, counts()) == (set(), 1, [2, 2])


@pytest.mark.thorough
@pytest.mark.parametrize("next_has_locks", [True, False])
@pytest.mark.parametrize("settings", [{}, NO_LOCKS], ids=["locks", "no locks"])
def test_a_save_that_ends_at_any_step_loses_nothing(
    start, settings, next_has_locks, home, monkeypatch
):
    monkeypatch.setattr(lockless, "ABANDONED_S", 0.02)
    for step in count(1):
        shutil.rmtree(home)
        add()
        child = start("add()", DIE_AT=step, **settings)
        child.communicate(timeout=100)
        if not next_has_locks:
            (home / "models.sqlite.no-locks").touch()
        if step % 2:
            assert counts() in ([1, 1], [2, 2])
        add()
        assert counts() in ([2, 2], [3, 3])
        if child.returncode == 0:
            break
    assert step > 5


def test_a_python_without_sqlite3_runs_and_leaves_the_store_alone():
    add()
    before = Store().path.read_bytes()
    done = run_python("""
        sys.modules["_sqlite3"] = None
        for _ in range(2):
            with sl.Runtime(1, 0, 0):
                print(total(np.ones(2)).result())
    """)
    assert done.stdout.split() == ["2.0", "2.0"]
    assert done.stderr.count("has no sqlite3 module") == 1
    assert Store().path.read_bytes() == before
