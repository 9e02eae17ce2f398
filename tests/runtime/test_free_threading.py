"""What holds where Python has no GIL, and what Python 3.14 changes."""

import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from outside import GIL_IS_OFF, module
from support import PATIENCE_S, Gate, call, eventually, run_python, total

import starloom as sl

without_gil = pytest.mark.skipif(not GIL_IS_OFF, reason="needs free-threaded Python")


class Meeting:
    """Threads spin until all are here. None of them blocks, so none lets go of a lock."""

    def __init__(self, size):
        self._size, self._arrived = size, []

    def attend(self, *_):
        self._arrived.append(None)
        deadline = time.monotonic() + PATIENCE_S
        while len(self._arrived) < self._size:
            assert time.monotonic() < deadline, "the others could not run meanwhile"
        return True


@pytest.mark.thorough
@without_gil
def test_no_part_of_the_base_install_turns_the_gil_on(tmp_path):
    done = run_python(f"""
        import importlib, pkgutil, warnings
        warnings.simplefilter("error")
        sys.modules.update(dict.fromkeys(["pyopencl", "cupy", "mpi4py", "numba"]))
        for found in pkgutil.walk_packages(sl.__path__, "starloom.", onerror=lambda name: None):
            try:
                if not found.name.endswith("__main__"):
                    importlib.import_module(found.name)
            except ImportError:  # it needs an extra
                assert not found.name.rpartition(".")[2].startswith("_"), found.name
        with sl.Runtime(2, trace={str(tmp_path)!r}):
            sl.linalg.cholesky(positive_definite(64), tile=16)
        from starloom.cli import main
        os.chdir({str(tmp_path)!r})
        for command in [
            "info",
            "explain . -o report.html",
            "simulate .",
            "trace convert . --to parquet -o tables",
            "models plot potrf -o model.png",
        ]:
            sys.argv = ["starloom", *command.split()]
            try:
                main()
            except SystemExit as ended:
                assert not ended.code, command
        print(sys._is_gil_enabled(), *sys.modules)
    """)
    enabled, *loaded = done.stdout.splitlines()[-1].split()
    extensions = {"_core", "_fxt", "_native", "_ranks"}
    assert enabled == "False"
    assert extensions <= {name.rpartition(".")[2] for name in loaded}


def test_bodies_a_callback_and_the_submitter_all_run_at_once():
    meeting = Meeting(4)
    with sl.Runtime(2, 0, 0):
        with Gate() as gate:
            gate.future.add_done_callback(meeting.attend)
        attend = sl.opaque(meeting.attend)
        futures = [call(attend), call(lambda: call(sl.opaque(attend)).result())]
        assert eventually(lambda: len(meeting._arrived) == 3)
        assert not any(future.done() for future in futures)
        meeting.attend()
    assert [future.result() for future in futures] == [True, True]


def test_inline_bodies_run_at_once():
    meeting = Meeting(2)
    other = threading.Thread(target=call, args=(sl.opaque(meeting.attend),))
    other.start()
    assert call(sl.opaque(meeting.attend)).result()
    other.join()


def test_an_operator_of_a_reduction_holds_no_other_task_up(rt):
    meeting, x = Meeting(2), np.zeros(1)
    mode = sl.reduction(lambda a, b: meeting.attend() and a + b, 0)
    sl.task(lambda x: x.fill(5), modes={0: mode})(x)
    assert eventually(lambda: meeting._arrived)
    assert call(sl.opaque(meeting.attend)).result()
    rt.wait()
    assert x == 5


class Thing:
    pass


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (Thing, lambda thing: thing),
        (lambda: np.ones(4), lambda array: array),
        (lambda: np.ones(4), lambda array: array[1:]),
        (lambda: np.ones(4), lambda array: {"nested": [array[1:]]}),
    ],
    ids=["object", "array", "view", "nested"],
)
def test_an_argument_is_freed_while_its_maker_sleeps(make, wrap):
    freed = threading.Lock()
    freed.acquire()
    with sl.Runtime(1, 0, 0), Gate() as gate:
        made = make()
        weakref.finalize(made, freed.release)
        call(id, wrap(made))
        del made
        threading.Timer(0.02, gate.opened.set).start()
        assert freed.acquire(timeout=PATIENCE_S)  # runs no Python meanwhile


def test_what_a_task_drops_is_freed_while_its_maker_waits_for_tasks(rt):
    holder, freed = Thing(), threading.Event()
    holder.held = Thing()
    weakref.finalize(holder.held, freed.set)

    def drop():
        time.sleep(0.03)
        del holder.held
        return freed.wait(PATIENCE_S)

    assert call(sl.opaque(drop)).result()


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (Thing, lambda thing: thing),
        (lambda: np.ones(4), lambda array: array[1:]),
        (lambda: np.ones(4), lambda array: ({"nested": array},)),
        (lambda: np.ones(4), lambda array: SimpleNamespace(hidden=array)),
    ],
    ids=["object", "view", "nested", "attribute"],
)
def test_a_result_is_freed_while_its_worker_sleeps(rt, make, wrap):
    references = []

    def produce():
        made = make()
        references.append(weakref.ref(made))
        return wrap(made)

    call(produce).result()
    assert eventually(lambda: references[0]() is None)


def on_dask(rt, function):
    return module("starloom.dask").get({"made": (function,)}, "made")


def on_executor(rt, function):
    return rt.executor().submit(function).result()


def as_task(rt, function):
    return call(function).result()


@pytest.mark.parametrize("compute", [as_task, on_executor, on_dask])
@pytest.mark.parametrize(
    "wrap",
    [lambda array: array, lambda array: array[1:], lambda array: ({"nested": [array[1:]]},)],
    ids=["array", "view", "nested"],
)
def test_a_result_is_freed_while_its_worker_is_blocked(compute, wrap):
    references = []

    def produce():
        references.append(weakref.ref(array := np.ones(4)))
        return wrap(array)

    with sl.Runtime(1, 0, 0) as rt:
        result = compute(rt, produce)
        with Gate():
            time.sleep(0.01)  # by now it runs no Python
            del result
            assert eventually(lambda: references[0]() is None)


@pytest.mark.parametrize("compute", [on_executor, on_dask])
def test_a_plain_result_may_be_cyclic_or_deep(rt, compute):
    def produce():
        deep = cyclic = [np.ones(4)]
        cyclic += [cyclic, cyclic]
        for _ in range(50_000):
            deep = [deep, deep]
        return cyclic, deep

    cyclic, _ = compute(rt, produce)
    assert cyclic[1] is cyclic[2] is cyclic


def test_what_a_task_left_elsewhere_is_freed_while_its_worker_sleeps(rt):
    left = []
    call(lambda: left.append(Thing())).result()
    reference = weakref.ref(left[0])
    left.clear()
    assert eventually(lambda: reference() is None)


def test_a_slice_made_for_one_call_arrives_read_only(rt):
    x = np.ones(4)
    with Gate(x):
        future = call(lambda view: view.flags.writeable, x[1:])
    assert not future.result()
    assert x.flags.writeable
    assert total(x).result() == 4


LAZY = """
def outer(mode):
    def body(x: {}, other: OnlyForTypeCheckers = None):
        return x.flags.writeable
    return body
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy")
@pytest.mark.parametrize(
    ("annotation", "writes"),
    [
        ("sl.InOut", True),
        ("sl.Out[Missing]", True),
        ("sl.Out[missing.Array[np.float64]] | None", True),
        ("Missing | sl.InOut", True),
        ("Missing[sl.InOut]", True),
        ("Annotated[Missing, sl.InOut]", True),
        ("imported_elsewhere.Out[int]", True),
        ("mode", True),
        ("Missing[mode]", True),
        ("mode[missing.Array[int]] | None", True),
        ("Missing", False),
        ("sl.In[Missing]", False),
    ],
)
def test_lazy_annotations_may_name_what_is_not_there(annotation, writes):
    names = {"sl": sl, "np": np}
    exec(LAZY.format(annotation), names)
    assert sl.task(names["outer"](sl.InOut))(np.zeros(1)).result() == writes
