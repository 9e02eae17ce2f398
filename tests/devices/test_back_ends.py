"""A kind of device that was added from outside works wherever the built-in ones do."""

import json
import os
import textwrap

import numpy as np
import pytest
from device_tasks import bump, counting, runtime_with
from support import CHILD_ENVIRONMENT, run_python
from toy_back_end import Toy
from typer.testing import CliRunner

import starloom as sl
from starloom.cli import app


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.stdout


@sl.task(on="toy")
def double(x: sl.InOut):
    x *= 2


def test_its_costs_are_learned_stored_and_simulated(tmp_path):
    x = np.ones(1000)
    assert sl.Runtime(1).predict(double, x, on="toy") is None
    with runtime_with("toy") as rt:
        for _ in range(20):
            double(x).exception()
    assert x[0] == 2**20
    assert rt.stats().tasks_by_device == {"cpu": 0, "toy": 20}
    seconds = sl.Runtime(1).predict(double, x, on="toy").seconds
    assert 0 < seconds < 1

    sl.Machine.local(1, 0, 0, devices={"toy": 2}).save(tmp_path / "machine.toml")
    machine = sl.Machine.load(tmp_path / "machine.toml")
    assert [device.name for device in machine.devices] == ["toy0", "toy1"]
    with sl.Runtime(simulate=machine, devices={"toy": 1}) as rt:
        assert rt.predict(double, x, on="toy").seconds == pytest.approx(seconds)
        double(x), double(np.ones(1000))
    assert rt.stats().tasks_by_device["toy"] == 2
    assert rt.stats().makespan_s >= 2 * seconds * 0.99


def test_its_trace_is_explained_converted_and_replayed(tmp_path):
    with runtime_with("toy", trace=tmp_path / "run"):
        for row in np.ones((8, 100)):
            double(row)
    assert "toy0" in sl.trace.load(tmp_path / "run").workers["name"].to_pylist()
    assert "toy" in command("explain", tmp_path / "run", "--json")
    replay = json.loads(command("simulate", tmp_path / "run", "--device", "toy=3", "--json"))
    assert (replay["workers"], replay["tasks_by_device"]["toy"]) == ({"cpu": 1, "toy": 3}, 8)


def test_check_compares_its_implementation_with_the_others(monkeypatch):
    @sl.task
    def halve(x: sl.InOut):
        x /= 2

    @halve.on("toy")
    def wrong(x):
        x /= 3

    with runtime_with("toy", check=True):
        bump.options(on="toy")(counting(4))
    with pytest.raises(sl.CheckError, match="toy"), runtime_with("toy", check=True):
        halve(np.ones(4))
    monkeypatch.setattr(sl.devices.find("toy")[0], "refused_dtypes", "d")
    with runtime_with("toy", check=True):
        halve(np.ones(4))


def test_a_call_with_no_runtime_opens_one_for_it():
    double(x := np.ones(2))
    assert list(x) == [2, 2]
    with sl.Runtime(1, 0, 0), pytest.raises(RuntimeError, match=r"devices=\{'toy': 1\}"):
        double(x)


def test_info_lists_it():
    assert command("info").count("Runtime(devices={'toy': N})") == 2


@pytest.mark.parametrize(
    ("kind", "message"),
    [("toy", "already"), ("cpu", "already"), ("toy2", "ends in a letter"), (None, "lower-case")],
)
def test_a_bad_kind_is_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        sl.devices.register(type("Other", (Toy,), {"kind": kind}))
    with pytest.raises(TypeError, match="subclass"):
        sl.devices.register(Toy())
    assert sl.devices.register(Toy) is Toy


NEW_KINDS = """
import pickle, numpy as np, pytest
from toy_back_end import Toy, ToyArray, ToyDevice

def add(kind, **attributes):
    sl.devices.register(type("New", (Toy,), {"kind": kind, "array_types": (), **attributes}))
"""


def run(code):
    return run_python(NEW_KINDS + textwrap.dedent(code)).stdout


def test_a_pickled_call_names_its_kinds():
    pickled = run("""
        add("left"), add("right")
        call = sl.task(abs, on=("left", "right")).options(on="left")
        print(pickle.dumps(call).hex())
    """)
    run(f"""
        add("right"), add("left")
        with sl.Runtime(1, 0, 0, devices=dict(left=1, right=1)) as rt:
            assert pickle.loads(bytes.fromhex({pickled!r}))(-1).result() == 1
        assert rt.stats().tasks_by_device["left"] == 1
    """)


def test_the_last_kind_that_fits_works_and_is_used_by_default():
    run("""
        for letter in "abcdefghijk":
            add(letter)
        add("last", is_wanted=lambda self, device, chosen: True)
        with pytest.raises(ValueError, match="at most 16"):
            add("more")
        task = sl.task(lambda: "cpu")
        task.on("last")(lambda: "last")
        with sl.Runtime(1, 0, 0):
            assert [task.options(on=on)().result() for on in ("cpu", "last")] == ["cpu", "last"]
    """)


def test_a_type_that_tasks_have_seen_can_still_be_adopted():
    run("""
        class Late:
            def __init__(self):
                self.memory = np.zeros(2)

        given = sl.task(lambda x: type(x).__name__)
        with sl.Runtime(1, 0, 0):
            assert given(Late()).result() == "Late"
            add("late", array_types=("__main__.Late",))
            assert given(Late()).result() == "ndarray"
    """)


def test_arrays_of_its_own_type_must_be_named_and_then_come_back_as_numpys():
    run("""
        class Wrapping(ToyDevice):
            def array(self, *arguments):
                return ToyArray(super().array(*arguments))

            def read(self, array):
                return array.get()

            def write(self, array, values):
                array.memory[...] = values

        add("wrapping", devices=lambda self: [Wrapping()])
        x = np.arange(6.0).reshape(2, 3)
        assert (sl.task(lambda x: x[1], on="wrapping")(x[:, 1:]).result() == [4, 5]).all()

        Wrapping.array = lambda *_: object()
        add("unnamed", devices=lambda self: [Wrapping()])
        with pytest.raises(TypeError, match="must name .*object.* in its array_types"):
            sl.Runtime(devices={"unnamed": 1}).open()
    """)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package with one back end that works, and one that does not."""
    (tmp_path / "plugin.py").write_text(
        "from toy_back_end import Toy\nclass Plug(Toy):\n    kind, array_types = 'plug', ()"
    )
    (about := tmp_path / "plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: plugin\nVersion: 1")
    (about / "entry_points.txt").write_text(
        "[starloom.devices]\nplug = plugin:Plug\nbroken = plugin:Absent"
    )
    path = os.pathsep.join([str(tmp_path), CHILD_ENVIRONMENT["PYTHONPATH"]])
    monkeypatch.setitem(CHILD_ENVIRONMENT, "PYTHONPATH", path)


def test_an_installed_back_end_loads_when_its_kind_is_named(installed):
    run_python("""
        with sl.Runtime(1):
            call(int)
        assert not {"plugin", "importlib.metadata"} & set(sys.modules)
        assert sl.task(abs, on="plug")(-1).result() == 1

        import pytest
        with pytest.raises(ValueError, match="plugin:Absent for 'broken' does not load"):
            sl.Runtime(devices={"broken": 1})
    """)


def test_info_looks_for_installed_back_ends(installed):
    report = json.loads(run_python("from starloom.cli import app; app(['info', '--json'])").stdout)
    assert [device["kind"] for device in report["devices"]].count("plug") == 2
    assert "broken" in [entry["what"] for entry in report["missing"]]
