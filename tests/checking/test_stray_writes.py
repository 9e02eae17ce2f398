"""Writes to what a task did not declare as written."""

import ctypes
import functools
import pickle
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
from checking.found import finding, verdict
from device_tasks import bump, counting, on_device, runtime_with
from support import fill, total

import starloom as sl

TABLE = np.zeros(4)
UNDECLARED = "undeclared write"


def scribble(array):
    """As native code can, whatever the array's flags say."""
    ctypes.c_double.from_address(array.ctypes.data).value += 1


def helper():
    scribble(TABLE)


@dataclass(slots=True)
class Slotted:
    grid: np.ndarray


class Solver:
    shared = np.zeros(20_000)  # too large for an unchecked run to watch

    def __init__(self):
        self.parts = {"left": [None, Slotted(np.zeros(3))]}

    def poke(self):
        scribble(self.parts["left"][1].grid)

    @sl.task
    def step(self):
        self.poke()

    @sl.task
    def declared_step(self: sl.InOut):
        self.poke()

    def __call__(self):
        np.copyto(self.shared, self.shared + 1)


def routes():
    hidden, settings = np.zeros(4), types.ModuleType("settings")
    settings.table = np.zeros(2)
    view = memoryview(hidden)

    def closure():
        scribble(hidden)

    def default(box=types.SimpleNamespace(x=np.zeros(1))):  # noqa: B008
        scribble(box.x)

    def of_module():
        scribble(settings.table)

    def nested():
        (lambda: [helper() for _ in range(1)])()

    def buffer():
        scribble(np.asarray(view))

    inner = sl.task(closure)
    return [
        (closure, "hidden"),
        (helper, "TABLE"),
        (nested, "TABLE"),
        (default, "box.x"),
        (of_module, "settings.table"),
        (buffer, "view"),
        (lambda: inner(), "hidden"),
        (functools.lru_cache(0)(closure), "hidden"),
        (Solver().poke, "self.parts['left'][1].grid"),
        (Solver(), "self.shared"),
    ]


@pytest.mark.parametrize(("body", "path"), routes())
def test_each_route_to_an_array_is_named(rt, body, path):
    assert verdict(sl.task(body)) == (UNDECLARED, path)


def test_an_object_argument_may_be_changed_only_with_a_mode(rt):
    solver = Solver()
    solver.declared_step().result()
    error = finding(solver.step)
    assert (error.task, error.argument) == ("step", "self.parts['left'][1].grid")
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_a_write_that_the_code_shows_is_ordered_and_so_no_finding(rt):
    a = np.zeros((4, 4))

    @sl.task
    def write(declared: sl.InOut, out: sl.Out):
        a[:, :3] += 1
        out[...] = a[0, 0]

    x = np.zeros(1)
    write(a[:, :2], x), write(a[:, :2], x)
    rt.wait()
    assert (list(a[0]), x[0]) == ([2, 2, 2, 0], 2)


def test_a_closure_may_write_the_bytes_that_an_argument_declares(rt):
    a = np.zeros((4, 4))

    @sl.task
    def write(declared: sl.InOut, column):
        scribble(a[0, column:])

    write(a[:, :2], 1).result()
    assert verdict(write, a[:, :2], 2) == (UNDECLARED, "a")


def test_an_opaque_array_is_not_watched(rt):
    a = np.zeros(4)
    sl.task(lambda tile, rest: rest.fill(1), modes={0: sl.InOut})(a[:2], sl.opaque(a[2:])).result()
    assert list(a) == [0, 0, 1, 1]


def test_a_finding_is_a_failure_like_any_other(rt):
    x, y = np.zeros(2), np.ones(2)

    @sl.task
    def leak(x: sl.InOut):
        helper()

    leak(x)
    stopped, unaffected = total(x), total(y)
    with pytest.raises(sl.CheckError, match="wrote to global `TABLE`") as raised:
        rt.wait()
    assert raised.value.__notes__ == [f"Raised by task leak(), submitted at {raised.value.site}"]
    assert isinstance(stopped.exception(), sl.DependencyError)
    assert (unaffected.result(), total(x).result()) == (2, 0)


@pytest.mark.parametrize(
    "cheat",
    [
        lambda x: x.base.fill(1),
        lambda x: ctypes.memset(x.ctypes.data, 1, 1),
        lambda x: (x.setflags(write=True), x.fill(1)),
    ],
)
def test_getting_round_the_read_only_flag(rt, cheat):
    @sl.task
    def reader(items):
        cheat(items["x"][0])

    x = np.zeros(4)
    error = finding(reader, {"x": [x]})
    assert (error.kind, error.argument) == (UNDECLARED, "items['x'][0]")
    assert "which is sl.In" in str(error)


def test_a_python_body_that_writes_beside_its_tile(rt):
    @sl.task
    def spill(tile: sl.InOut):
        np.lib.stride_tricks.as_strided(tile, (8, 9))[...] = 1

    error = finding(spill, np.zeros((300, 300))[8:16, 8:16])
    assert "wrote outside argument `tile`" in str(error)


@pytest.fixture
def set_range(library):
    body = sl.native(library.set, "void set(double *x, long first, long last)")
    return lambda mode: sl.task(body, modes={"x": mode})


def test_a_native_body_that_writes_its_input(rt, set_range):
    for x in (np.zeros(4), np.zeros(8)[::2], np.zeros(9000)[4000:4004]):
        error = finding(set_range(sl.In), x, 0, 0)
        assert "wrote to argument `x`, which is sl.In" in str(error)


@pytest.mark.parametrize(("first", "last"), [(0, 4), (-1, 3), (40, 40)])
@pytest.mark.parametrize("where", ["whole", "first", "middle", "last", "strided"])
def test_a_native_body_that_overruns(rt, set_range, where, first, last):
    a = np.zeros(50_000)
    views = {"first": a[:4], "middle": a[9000:9004], "last": a[-4:], "strided": a[:8:2]}
    x = views.get(where, np.zeros(4))
    set_range(sl.InOut)(x, 0, 3).result()
    assert list(x) == [7] * 4
    assert "wrote outside argument `x`" in str(finding(set_range(sl.InOut), x, first, last))


@pytest.mark.parametrize("extent", [(9, 8), (8, 9)])
@pytest.mark.parametrize("corner", [0, 100, 292])
def test_a_native_body_that_overruns_a_block(rt, library, corner, extent):
    body = sl.native(library.set_block, "void f(sl_array *a, long rows, long columns)")
    block = np.zeros((300, 300))[corner : corner + 8, corner : corner + 8]
    assert verdict(sl.task(body, modes={"a": sl.InOut}), block, *extent) == (UNDECLARED, "a")


def test_a_native_body_that_kept_an_address(rt, library):
    workspace = np.zeros(4)
    library.keep(ctypes.c_void_p(workspace.ctypes.data))
    body = sl.native(library.set_kept, "void f(double *x)")
    with pytest.raises(sl.CheckError, match="wrote to the caller's `workspace`"):
        sl.task(body)(np.zeros(1)).result()
    workspace[0] = 0
    sl.task(body, modes={"x": sl.InOut})(workspace).result()
    assert workspace[0] == 7


def test_a_ctypes_callback_with_a_closure(rt):
    hidden = np.zeros(1)
    callback = ctypes.CFUNCTYPE(None)(lambda: hidden.fill(1))
    with pytest.raises(sl.CheckError, match="wrote to the caller's `hidden`"):
        sl.task(callback)().result()


@pytest.mark.thorough
def test_numba_bodies(rt):
    numba = pytest.importorskip("numba")

    @numba.cfunc("void(CPointer(float64), intp)")
    def compiled(x, n):
        for i in range(n):
            x[i] = 1

    @numba.njit
    def kernel(x):
        for i in range(x.size + 1):
            x[i] = 1

    @sl.task
    def wrapper(x: sl.InOut):
        kernel(x)

    assert "which is sl.In" in str(finding(sl.task(compiled), np.zeros(4), 4))
    assert "outside" in str(finding(sl.task(compiled, modes={"x": sl.Out}), np.zeros(4), 5))
    assert "outside" in str(finding(wrapper, np.zeros(8)[:4]))


def test_device_bodies(kind):
    @sl.task(on=kind)
    def writes_input(x):
        bump(x)

    resident = on_device(kind, counting(4))

    @sl.task(on=kind)
    def writes_closure(x):
        resident.fill(9)

    with runtime_with(kind, check=True):
        assert verdict(writes_input, counting(4)) == (UNDECLARED, "x")
        assert verdict(writes_closure, counting(4)) == (UNDECLARED, "resident")


def test_a_change_that_another_thread_may_have_made_is_not_blamed_on_the_body(rt):
    shared, asked, answered = np.zeros(2), threading.Event(), threading.Event()

    def writer():
        asked.wait(20)
        shared[1] = 1
        answered.set()

    @sl.task
    def read(beside: sl.InOut):
        asked.set()
        answered.wait(20)
        return shared[0]

    thread = threading.Thread(target=writer)
    thread.start()
    assert read(shared[:1]).result() == 0
    thread.join()
    rt.wait()


def test_a_thread_of_a_progress_bar_does_not_excuse_a_body(rt):
    asked, answered = threading.Event(), threading.Event()

    def redraw():
        asked.wait(20)
        answered.set()

    redraw.__module__ = "tqdm.std"
    thread = threading.Thread(target=redraw)
    thread.start()
    body = sl.task(lambda: (asked.set(), answered.wait(20), helper()))
    assert verdict(body) == (UNDECLARED, "TABLE")
    thread.join()


def test_without_the_option_nothing_is_found():
    with sl.Runtime(1, 0, 0) as rt:
        sl.task(helper)().result()
        fill(np.zeros(1), 1)
        assert rt._run.session.router is None
