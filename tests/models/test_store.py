import math
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from starloom.models import Footprint, Key, Link, Store, StoreError, StoreWarning, Summary
from starloom.models import database as database_module
from starloom.models import store as store_module

KEY = Key("gemm", "gemm", "0123", "some cpu", "cpu")
TILE = Footprint((((4, 4), "<f8"),), (("k", 2.0),), (("flops", 128.0),))
SAMPLE = Path(__file__).parent / "samples" / "store-v1.sqlite"
HEADER = f"import os, sys, warnings\nfrom starloom.models import *\nKEY, TILE = {KEY!r}, {TILE!r}\n"


def add(mean=1.0, count=1, key=KEY, replace=False):
    Store().add([(key, TILE, Summary(count, mean), replace)])


def stored(key=KEY):
    return Store().entries(key).get(TILE)


def python(source, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", HEADER + source], text=True, **pipes, **options)


def sql(statement):
    with closing(sqlite3.connect(Store().path)) as db, db:
        db.execute(statement)


def test_reading_creates_nothing(home):
    store = Store(home / "absent")
    assert store.load(KEY).predict(TILE) is None
    assert (store.models(), store.link("a", "b"), store.rates("a", "b")) == ([], None, [])
    store.add([])
    store.clear()
    assert list(home.iterdir()) == []


def test_the_home_is_the_users_cache_folder_unless_named(monkeypatch, tmp_path, home):
    assert Store().home == home
    monkeypatch.delenv("STARLOOM_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store().home == tmp_path / "starloom"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Store().home.is_relative_to(tmp_path)


def test_runs_merge_their_samples():
    samples = np.random.default_rng(0).random(90)
    for part in np.split(samples, [1, 40]):
        Store().add([(KEY, TILE, Summary(len(part), part.mean(), part.var() * len(part)), False)])
    estimate = Store().load(KEY).predict(TILE)
    assert (estimate.mean, estimate.std) == pytest.approx((samples.mean(), samples.std()))
    assert stored().count == 90


def test_equal_footprints_are_one_entry_whatever_their_types_of_number():
    add()
    same = Footprint((((np.int64(4), 4), "<f8"),), (("k", 2),), (("flops", np.float32(128)),))
    Store().add([(KEY, same, Summary(1, 1.0), False)])
    assert Store().entries(KEY) == {TILE: Summary(2, 1.0)}


@pytest.mark.parametrize("field", ["task", "implementation", "code", "hardware", "quantity"])
def test_another_key_is_another_model(field):
    add()
    assert stored(Key(**{**vars(KEY), field: "other"})) is None


def test_a_long_history_still_moves():
    add(1.0, count=10**6)
    add(2.0, count=store_module.MAX_WEIGHT)
    assert stored().mean == pytest.approx(1.5)
    assert stored().count == 10**6 + store_module.MAX_WEIGHT
    assert Store().load(KEY).entries[TILE].count == store_module.MAX_WEIGHT


def test_replace_forgets_the_old_samples():
    add(1.0, count=50)
    add(5.0, count=3, replace=True)
    add(math.nan, replace=True)
    assert stored() == Summary(3, 5.0)


def test_links_and_rates(monkeypatch):
    monkeypatch.setattr(store_module, "MAX_RATES", 3)
    store = Store()
    for value in range(1, 6):
        store.set_link("cpu", "gpu", Link(1e-6, value))
        store.add_rate("gpu", "gflops", value)
    store.add_rate("gpu", "idle_watts", 9)
    assert (store.link("cpu", "gpu"), store.link("gpu", "cpu")) == (Link(1e-6, 5), None)
    assert store.rates("gpu", "gflops") == [3, 4, 5]
    with pytest.raises(ValueError, match="positive bandwidth"):
        store.set_link("cpu", "gpu", Link(0, 0))
    with pytest.raises(ValueError, match="finite"):
        store.add_rate("gpu", "gflops", math.nan)
    store.clear()
    assert (store.links(), store.rates("gpu", "idle_watts")) == ({}, [9])


@pytest.mark.parametrize(
    "name", ["../../x", "/tmp/x", "a\0b", "'; DROP TABLE models; --", "\udcff", "", "é" * 5000]
)
def test_a_tasks_name_never_becomes_a_path(name, home):
    store, key = Store(home / "a" / "b"), Key(name, name, "c", "h", "cpu")
    store.add([(key, TILE, Summary(1, 2.0), False)])
    assert store.load(key).predict(TILE).mean == 2
    assert [path for path in home.rglob("*") if path.is_file()] == [store.path]
    store.delete([listing.key for listing in store.models(name)])
    assert store.models() == []


def run_together(source, count):
    children = [python(f"print(flush=True); input()\n{source}") for _ in range(count)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    errors = [child.communicate(timeout=100)[1] for child in children]
    assert [child.returncode for child in children] == [0] * count, errors
    return "".join(errors)


ADD_MANY = "for _ in range(25): Store().add([(KEY, TILE, Summary(1, 1.0), False)])"


def test_concurrent_processes_merge():
    assert run_together(ADD_MANY, 3) == ""
    assert stored().count == 75


@pytest.mark.thorough
def test_processes_that_find_the_same_damage_lose_nothing_new():
    Store().path.write_bytes(b"garbage" * 1000)
    assert run_together(ADD_MANY, 4).count("is corrupt") == 1
    assert stored().count == 100


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_share_a_store():
    store = Store()

    def work():
        for _ in range(20):
            store.add([(KEY, TILE, Summary(1, 1.0), False)])

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    children = []
    for _ in range(2):
        if not (child := os.fork()):
            try:
                work()
            finally:
                os._exit(0)
        children.append(child)
    for thread in threads:
        thread.join()
    for child in children:
        os.waitpid(child, 0)
    assert stored().count == 100


@pytest.mark.parametrize("kills", [2, pytest.param(25, marks=pytest.mark.thorough)])
def test_kill_loses_no_earlier_run(kills):
    source = """
updates = [(KEY, Footprint.of_size(n), Summary(1, 1.0), False) for n in range(400)]
while True:
    Store().add(updates)
    print(flush=True)
"""
    finished, rng = 0, random.Random(0)
    for _ in range(kills):
        child = python(source)
        child.stdout.readline()
        time.sleep(rng.uniform(0, 0.02))
        child.kill()
        finished += 1 + len(child.communicate()[0])
        counts = [summary.count for summary in Store().entries(KEY).values()]
        assert counts == [counts[0]] * 400
        assert counts[0] >= finished


@pytest.mark.thorough
def test_a_kill_with_pages_half_written_is_rolled_back():
    add(3.0)
    before = Store().path.read_bytes()
    child = python("""
from starloom.models import store
def die(db):
    db.execute("PRAGMA cache_size = 1")
    db.executemany("INSERT INTO rates VALUES (?, '', 0)", [("x" * 999,)] * 500)
    os.kill(os.getpid(), 9)
store._shrink = die
Store().add([(KEY, TILE, Summary(1, 9.0), True)])
""")
    child.communicate(timeout=100)
    assert child.returncode == -signal.SIGKILL
    assert Store().path.read_bytes() != before
    assert stored() == Summary(1, 3.0)


DAMAGE = {
    "text": lambda path: path.write_text("not a database " * 100),
    "short": lambda path: path.write_text("{}"),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "pages": lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(32768, b"\xff")),
    "no table": lambda _: sql("DROP TABLE entries"),
    "foreign": lambda _: sql("PRAGMA application_id = 7"),
    "footprint": lambda _: sql("UPDATE entries SET footprint = '[['"),
    "dtype": lambda _: sql("UPDATE entries SET footprint = replace(footprint, 'f8', 'f7')"),
    "negative": lambda _: sql("UPDATE entries SET mean = -1"),
    "null": lambda _: sql("UPDATE entries SET m2 = NULL"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_store_is_set_aside(damage, home):
    add()
    DAMAGE[damage](Store().path)
    damaged = Store().path.read_bytes()
    with pytest.warns(StoreWarning, match="corrupt.*set aside"):
        assert Store().load(KEY).entries == {}
    assert (home / "models.sqlite.corrupt").read_bytes() == damaged
    add(2.0)
    assert stored() == Summary(1, 2.0)


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.thorough)])
def test_random_damage_never_raises(count):
    rng, store = random.Random(0), Store()
    for _ in range(count):
        data = bytearray(SAMPLE.read_bytes())
        for at in rng.sample([at for at, byte in enumerate(data) if byte], 3):
            data[at] = rng.randrange(256)
        store.path.write_bytes(data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StoreWarning)
            estimate = store.load(KEY).predict(Footprint.of_size(999))
            assert estimate is None or 0 <= estimate.mean < math.inf
            store.models(), store.links(), store.rates("some gpu", "gflops")
            store.add([(KEY, TILE, Summary(1, 1.0), False)])


def test_a_read_only_home_is_read_and_only_warns(home):
    add(3.0)
    Store().path.chmod(0o444)
    home.chmod(0o555)
    # Root may write anywhere, until it gives up its capabilities.
    child = python("""
import ctypes
if os.getuid() == 0:
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
warnings.simplefilter("always")
store = Store()
for _ in range(2):
    store.add([(KEY, TILE, Summary(1, 9.0), False)])
print(store.load(KEY).predict(TILE).mean)
""")
    output, errors = child.communicate(timeout=100)
    home.chmod(0o755)
    assert (child.returncode, output) == (0, "3.0\n"), errors
    assert errors.count("StoreWarning: The model store") == 1
    assert "cannot be written" in errors


def test_a_home_that_cannot_be_made_only_warns(home):
    (home / "file").touch()
    with pytest.warns(StoreWarning, match="cannot be written"):
        Store(home / "file" / "home").set_link("a", "b", Link(0, 1))
    with pytest.raises(StoreError, match="cannot be written"):
        Store(home / "file" / "home", strict=True).set_link("a", "b", Link(0, 1))


def test_a_stuck_lock_is_not_taken_for_damage(monkeypatch):
    monkeypatch.setattr(database_module, "LOCK_TIMEOUT_S", 0.05)
    add(3.0)
    with closing(sqlite3.connect(Store().path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        with pytest.warns(StoreWarning, match="locked"):
            add(9.0)
    assert stored() == Summary(1, 3.0)


def test_a_model_keeps_its_recent_and_its_most_sampled_footprints():
    limit, store = store_module.MAX_FOOTPRINTS, Store()
    add()
    updates = [(KEY, Footprint.of_size(n), Summary(1, 1.0), False) for n in range(10 * limit)]
    store.add([(KEY, Footprint.of_size(10**9), Summary(5, 1.0), False), *updates])
    sizes = sorted(footprint.size_bytes for footprint in store.entries(KEY))
    assert (len(sizes), sizes[-1], stored()) == (limit, 10**9, None)
    assert 3 * limit < sizes[limit // 2] < 7 * limit


def test_the_file_is_bounded_and_the_oldest_models_go(monkeypatch):
    monkeypatch.setattr(store_module, "MAX_BYTES", 200_000)
    store = Store()
    for index in range(120):
        key = Key("t", "i", str(index), "h", "cpu")
        store.add([(key, Footprint.of_size(n), Summary(1, 1.0), False) for n in range(100)])
    assert store.path.stat().st_size < 250_000
    kept = [int(listing.key.code) for listing in store.models()]
    assert 5 < len(kept) < 60
    assert kept == list(range(119, 119 - len(kept), -1))


def test_version_1_is_read():
    store = Store()
    shutil.copy(SAMPLE, store.path)
    assert store.entries(KEY) == {TILE: Summary(4, 0.5, 0.25)}
    assert store.link("some cpu", "some gpu") == Link(1e-5, 1e10)
    assert store.rates("some gpu", "gflops") == [100, 101]


def test_a_newer_version_is_left_untouched(home):
    add()
    sql("PRAGMA user_version = 2")
    before = Store().path.read_bytes()
    for use in (add, stored, Store().clear):
        with pytest.warns(StoreWarning, match="version 2.*untouched"):
            assert use() is None
    assert [path.read_bytes() for path in home.iterdir()] == [before]


def test_making_a_store_loads_nothing_that_only_using_it_needs():
    program = "import sys, starloom.models; starloom.models.Store(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"sqlite3", "starloom.models.hashing"} & set(loaded)


@pytest.mark.thorough
def test_loading_and_predicting_import_nothing_heavy():
    Store().add([(KEY, Footprint.of_size(n), Summary(1, n + 9.0), False) for n in (1, 9, 99, 999)])
    child = python("assert Store().load(KEY).predict(Footprint.of_size(5))\nprint(*sys.modules)")
    loaded = set(child.communicate(timeout=100)[0].split())
    assert "sqlite3" in loaded
    assert not {"scipy", "matplotlib", "rich", "starloom.models.starpu"} & loaded
