"""What `load` gives is what `save` was given, whatever happens in between."""

import enum
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import CHILD_ENVIRONMENT, Gate, add, fail, fill, python_command, run_python

import starloom as sl
import starloom.numpy as snp
from starloom.checkpoint import folder

SAMPLE = Path(__file__).with_name("samples") / "version-1"


class Phase(enum.Enum):
    WARM = 1


class Point(NamedTuple):
    x: float
    y: float = 2.0


@dataclass(frozen=True, slots=True)
class Settings:
    name: str
    points: list = field(default_factory=list)


def plain_values():
    return {
        "numbers": [0, -1, 2**70, 0.1, -0.0, float("-inf"), 1 + 2j, True, None],
        ("text", 1): ["", "é\udc80\n", b"\0\xff", Path("a/b"), ["list", "same"]],
        "scalars": (
            np.float32(0.1),
            np.int8(-3),
            np.bool_(True),
            np.str_(""),
            np.datetime64(1, "D"),
        ),
        "sets": [{1, "a"}, frozenset({(1, 2)}), OrderedDict(b=1, a=2)],
    }


def arrays():
    grid = np.arange(24.0).reshape(2, 3, 4)
    records = np.array([(1, "é")], [("n", ">i2"), ("λ", "U3")])
    return [grid, grid.T, grid[:, ::-2], np.array(5), np.empty((0, 3), "c8"), records]


def generators():
    made = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    made += [np.random.Generator(kind(4)) for kind in (np.random.Philox, np.random.MT19937)]
    made.append(snp.random.default_rng(5))
    made[0].spawn(2), made[1].standard_normal(), made[2].gauss(), made[3].integers(9, dtype="u4")
    return made


def draws(generators):
    first, second, third, *others = generators
    return [first.spawn(1)[0].random(), second.standard_normal(), third.gauss()] + [
        each.integers(2**30, size=3, dtype="u4").tolist() for each in (first, *others)
    ]


def whole_state():
    tiled = sl.TiledArray((5, 3), 2, "i4")
    for at in list(tiled.indices())[:-1]:
        fill(tiled[at], 10 * at[0] + at[1])
    fill(data := sl.empty(3), 7)
    return [plain_values(), arrays(), generators(), snp.arange(5000.0) * 2, tiled, data]


def assert_is_whole_state(state):
    values, found, sources, lazy, tiled, data = state
    assert repr(values["numbers"]) == repr(plain_values()["numbers"])
    assert repr(values["scalars"]) == repr(plain_values()["scalars"])
    assert values == plain_values()
    for ours, theirs in zip(found, arrays(), strict=True):
        assert type(ours) is np.ndarray
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert draws(sources) == draws(generators())
    assert type(lazy) is type(sources[-1].random(3)) is sl.Array
    assert (lazy == np.arange(5000.0) * 2).all()
    with sl.Runtime(1, 0, 0) as rt:
        assert rt.gather(tiled[2, 0]).tolist() == [[20, 20]]
        assert rt.gather(data).tolist() == [7, 7, 7]
        with pytest.raises(sl.AccessError):
            rt.gather(tiled[2, 1])


@pytest.fixture
def checkpoint(tmp_path):
    return sl.Checkpoint(tmp_path / "a folder" / "é")


def test_every_kind_of_value_comes_back(checkpoint, anywhere):
    assert checkpoint.load("nothing") == "nothing"
    checkpoint.save(whole_state())
    assert_is_whole_state(sl.Checkpoint(checkpoint.path).load())


def test_the_sample_of_version_1_opens():
    assert_is_whole_state(sl.Checkpoint(SAMPLE).load())


def test_the_sample_of_version_2_opens_and_each_part_is_verified(checkpoint):
    """Two ranks wrote it, each a part of the one file."""
    shutil.copytree(SAMPLE.with_name("version-2"), checkpoint.path)
    assert (checkpoint.load()["a"] == np.arange(210.0).reshape(30, 7)).all()
    (file,) = checkpoint.path.glob("*/*.npy")
    whole = file.read_bytes()
    for damaged in (
        whole[:-8],
        whole[:-1] + b"?",
        whole[:200] + b"?" + whole[201:],
        b"?" + whole[1:],
    ):
        file.write_bytes(damaged)
        with pytest.raises(sl.CheckpointError, match="not as it was written"):
            checkpoint.load()


def test_classes_and_shared_objects_come_back(checkpoint):
    shared = np.zeros(3)
    checkpoint.save([Settings("a", [Point(1.0), Phase.WARM]), shared, {"again": shared}])
    settings, first, inner = checkpoint.load()
    assert settings == Settings("a", [Point(1.0), Phase.WARM])
    assert type(settings.points[0]) is Point
    assert first is inner["again"]


def test_a_class_may_gain_fields_but_is_never_imported(checkpoint, monkeypatch):
    checkpoint.save(Settings("a")).result()
    fields = {"__annotations__": {"name": str, "added": int}, "added": 5}
    monkeypatch.setitem(globals(), "Settings", dataclass(type("Settings", (), fields)))
    assert checkpoint.load().added == 5
    for value in (None, subprocess.Popen):
        monkeypatch.setitem(globals(), "Settings", value)
        with pytest.raises(sl.CheckpointError, match="Settings; import or define it"):
            checkpoint.load()


def test_the_state_is_that_of_the_call_and_later_tasks_do_not_wait(checkpoint, rt, monkeypatch):
    disk, write = threading.Event(), folder.Save.write_array
    monkeypatch.setattr(folder.Save, "write_array", lambda *a: disk.wait(20) and write(*a))
    plain, lazy, tiled, log = np.zeros(9), snp.zeros(9000), sl.TiledArray(4, 4), []
    add(plain, 1), fill(tiled[0], 1)
    sl.task(lambda log: (time.sleep(0.05), log.append(1)), modes={"log": sl.InOut})(log)
    lazy += 1
    with Gate(tiled[0]):
        saving = checkpoint.save([plain, lazy, tiled, log])
    add(plain, 1), add(tiled[0], 1), log.append(2)
    lazy += 1
    sl.wait()
    assert not saving.done()
    disk.set()
    found = checkpoint.load()
    assert [found[0].max(), found[1].max(), rt.gather(found[2]).max(), found[3]] == [1, 1, 1, [1]]


def test_saves_do_not_pile_up_and_two_are_kept(checkpoint):
    earlier = checkpoint.save(0)
    for step in range(1, 5):
        saving = checkpoint.save({"step": step, "x": np.ones(1000)})
        assert earlier.done()
        earlier = saving
    (checkpoint.path / "notes").mkdir()
    assert checkpoint.load()["step"] == 4
    assert sorted(os.listdir(checkpoint.path)) == ["notes", "save-00000004", "save-00000005"]


@pytest.mark.parametrize("name", ["0.npy", "rank-0-of-1.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
        lambda data: data + b"0",
    ],
)
def test_a_damaged_save_gives_the_one_before_or_an_error(checkpoint, name, damage):
    for step in (1, 2):
        checkpoint.save([step, np.full(100, step)]).result()
    older, newer = (each / name for each in sorted(checkpoint.path.iterdir()))
    newer.write_bytes(damage(newer.read_bytes()))
    with pytest.warns(UserWarning, match=f"{name}.*the older save-00000001"):
        step, x = checkpoint.load()
    assert step == x[0] == x[-1] == 1
    older.write_bytes(damage(older.read_bytes()))
    with pytest.raises(sl.CheckpointError, match="is whole"):
        checkpoint.load(default=0)


def test_a_later_version_is_refused(checkpoint):
    shutil.copytree(SAMPLE, checkpoint.path)
    (manifest,) = checkpoint.path.glob("*/*.json")
    manifest.write_text(manifest.read_text().replace('{"version": 1', '{"version": 3', 1))
    with pytest.raises(sl.CheckpointError, match="has version 3"):
        checkpoint.load()


def test_a_full_disk_is_raised_and_keeps_the_earlier_save(checkpoint):
    checkpoint.save(1).result()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, before[1]))
    try:
        checkpoint.save(np.zeros(1 << 22))
        with pytest.raises(OSError, match="a folder"):
            checkpoint.save(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert checkpoint.load() == 1
    assert os.listdir(checkpoint.path) == ["save-00000001"]


def test_data_that_a_task_failed_to_write_is_not_saved(checkpoint, rt):
    fill(data := sl.empty(3), 1)
    checkpoint.save({"data": data})
    failed = fail(data)
    with pytest.raises(sl.CheckpointError, match=r"state\['data'\] has no value"):
        checkpoint.save({"data": data}).result()
    assert failed.exception()
    assert rt.gather(checkpoint.load()["data"]).tolist() == [1, 1, 1]


def test_what_it_cannot_hold_is_named_at_the_call(checkpoint):
    @dataclass
    class Local:
        pass

    (circle := []).append(circle)
    for value in (print, np.array([None]), np.ma.zeros(2), Local(), circle, np.array(["a"], "T")):
        with pytest.raises((TypeError, ValueError), match=r"state\['x'\]\[1\]"):
            checkpoint.save({"x": [0, value]})
    assert checkpoint.load() is None


def test_a_crash_at_any_step_leaves_a_whole_save(checkpoint, tmp_path):
    """Each step that changes the folder is audited, so the folder is copied just before each."""
    run_python(f"""
        import itertools, shutil
        checkpoint, numbers = sl.Checkpoint({str(checkpoint.path)!r}), itertools.count()
        is_copying = False

        def copy(event, arguments):
            global is_copying
            steps = ("open", "os.rename", "os.remove", "os.rmdir")
            if event in steps and not is_copying and checkpoint.path.exists():
                is_copying = True
                shutil.copytree(checkpoint.path, f"{tmp_path}/crash-{{next(numbers):04}}-{{step}}")
                is_copying = False

        sys.addaudithook(copy)
        for step in range(1, 5):
            checkpoint.save([step, np.full(9, step), np.full(9, step)]).result()
    """)
    crashes = sorted(tmp_path.glob("crash-*"))
    assert len(crashes) > 30
    for crash in crashes:
        step, first, second = sl.Checkpoint(crash).load([0, [0], [0]])
        assert int(crash.name[-1]) - 1 <= step == first[0] == second[-1]


@pytest.mark.thorough
def test_a_run_that_is_killed_again_and_again_gives_the_same_bits(checkpoint):
    source = f"""
        checkpoint = sl.Checkpoint({str(checkpoint.path)!r})
        step, x, rng = checkpoint.load((0, np.zeros(200_000), np.random.default_rng(0)))
        while True:
            x += rng.random(x.size)
            checkpoint.save((step := step + 1, x, rng))
            print(flush=True)
    """
    for delay in (0.002, 0.011, 0.023, 0.04):
        command = python_command(source)
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=CHILD_ENVIRONMENT) as child:
            child.stdout.readline(), child.stdout.readline()
            time.sleep(delay)
            child.kill()
    step, x, _ = checkpoint.load()
    rng = np.random.default_rng(0)
    assert step >= 4
    assert (x == sum(rng.random(x.size) for _ in itertools.repeat(None, step))).all()


def test_sigterm_keeps_the_save_in_progress_the_trace_and_the_models(checkpoint, tmp_path, home):
    source = f"""
        import ctypes, signal
        from starloom.checkpoint.folder import Save
        write = Save.write_array
        Save.write_array = lambda *arguments: time.sleep(0.3) or write(*arguments)
        with sl.Runtime(1, 0, 0, trace={str(tmp_path / "trace")!r}):
            x = np.zeros(1000)
            for _ in range(30):
                add(x, 1).result()
            sl.Checkpoint({str(checkpoint.path)!r}).save(x)
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            os.kill(os.getpid(), signal.SIGTERM)
            lock = ctypes.create_string_buffer(100)
            for _ in range(2):  # as in a library's long call, which runs no Python handler
                ctypes.CDLL(None).pthread_mutex_lock(lock)
    """
    environment = CHILD_ENVIRONMENT | {"STARLOOM_HOME": str(home)}
    done = subprocess.run(python_command(source), env=environment, timeout=60)
    assert done.returncode == -signal.SIGTERM
    assert checkpoint.load()[0] == 30
    assert sl.trace.load(tmp_path / "trace").tasks.num_rows == 30
    assert sl.Runtime(1, 0, 0).predict(add, np.zeros(1000), 1)


def test_the_programs_own_handler_and_its_children_are_left_alone():
    run_python("""
        import signal
        with sl.Runtime(1, 0, 0):
            if not (child := os.fork()):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(20)
            assert os.waitpid(child, 0)[1] == signal.SIGTERM
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
        with sl.Runtime(1, 0, 0):
            os.kill(os.getpid(), signal.SIGTERM)
            assert eventually(lambda: seen)
    """)


def test_a_failure_that_nobody_saw_fails_the_program(checkpoint):
    done = run_python(
        f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        sl.Checkpoint({str(checkpoint.path)!r}).save(np.zeros(1 << 20))
        """,
        status=1,
    )
    assert "was not saved" in done.stderr
