"""The host's bookkeeping for device copies grows no faster than the program's own data."""

import gc
import sys
import weakref
from functools import partial

import numpy as np
import pytest
from device_tasks import bump, counting, identity, runtime_with
from outside import FREE_THREADED

import starloom as sl

frees_at_once = pytest.mark.skipif(FREE_THREADED, reason="its collector runs seldom")


def reader(kind):
    return sl.task(lambda *arrays: None, on=kind)


@pytest.fixture
def live_buffers(monkeypatch):
    buffers, device = weakref.WeakValueDictionary(), sl.devices.find("toy")[0]
    allocate = device.allocate

    def record(nbytes):
        buffer = allocate(nbytes)
        return buffers.setdefault(id(buffer), buffer)

    monkeypatch.setattr(device, "allocate", record)
    return buffers


def objects_added_by_more(task, views):
    """By the last 1,000, after the others have filled every cache."""
    counts = []
    with runtime_with("toy") as rt:
        for part in (views[:-1000], views[-1000:]):
            for view in part:
                task(view())
            rt.drain()
            gc.collect()
            counts.append(len(gc.get_objects()))
    return counts[1] - counts[0]


@pytest.mark.thorough
@frees_at_once
@pytest.mark.parametrize("borrowed", [False, True])
def test_views_of_one_array_do_not_pile_up(borrowed):
    x = counting(4000)

    def window(i):
        return np.frombuffer(x.data, x.dtype, 10, 8 * i) if borrowed else x[i : i + 10]

    assert objects_added_by_more(reader("toy"), [partial(window, i) for i in range(3300)]) < 3000


@pytest.mark.thorough
@frees_at_once
def test_views_that_were_written_reach_the_host_when_they_make_room():
    x = counting(3300, 2)
    assert objects_added_by_more(bump.options(on="toy"), [row.view for row in x]) < 3000
    assert np.array_equal(x, counting(3300, 2) + 1)


@frees_at_once
def test_large_windows_take_a_bounded_part_of_the_device(live_buffers):
    x, read = counting(1 << 16), reader("toy")
    with runtime_with("toy") as rt:
        for i in range(200):
            read(x[i : i + (1 << 15)])
            rt.drain()
        assert 0 < sum(buffer.nbytes for buffer in live_buffers.values()) < 12 << 20


def test_whole_arrays_stay_on_the_device_however_many_they_are(kind):
    arrays, read = [counting(1) for _ in range(2500)], reader(kind)
    with runtime_with(kind) as rt:
        read(*arrays), read(counting(1)), read(*arrays)
    assert rt.stats().bytes_moved == 8 * 2501


def test_buffers_of_ever_new_sizes_are_freed(live_buffers):
    with runtime_with("toy") as rt:
        for size in range(1, 400):
            x = counting(size)
            assert identity.options(on="toy")(x).result()[-1] == size - 1
            rt.wait(x)
        assert 0 < len(live_buffers) < 300


def one_call_with_many_arrays(rt, kind, n):
    arrays = [counting(2) for _ in range(n)]
    reader(kind)(*arrays)
    rt.wait()


def one_call_with_overlapping_views(rt, kind, n):
    x = counting(2 * n)
    reader(kind)(*(x[i : i + n] for i in range(n)))
    rt.wait()


def one_call_that_evicts_another(rt, kind, n):
    arrays = [counting(2) for _ in range(3 * n)]
    reader(kind)(*arrays[: 2 * n])
    reader(kind)(*arrays[:n], *arrays[2 * n :])
    rt.wait()


def overlapping_reads_on_both_sides(rt, kind, n):
    x = counting(2 * n)
    for i in range(n):
        reader(kind)(x[i : i + n]).result()
        reader("cpu")(x[i : i + n]).result()


def overlapping_writes(rt, kind, n):
    x = counting(2 * n)
    for i in range(n):
        bump.options(on=kind)(x[i : i + n]).result()


@pytest.mark.parametrize(
    "program",
    [
        one_call_with_many_arrays,
        one_call_with_overlapping_views,
        one_call_that_evicts_another,
        overlapping_reads_on_both_sides,
        overlapping_writes,
    ],
)
@pytest.mark.parametrize("n", [40, pytest.param(400, marks=pytest.mark.thorough)])
def test_the_bookkeeping_is_linear(kind, program, n):
    def lines_run(n):
        lines = []

        def trace(frame, event, _):
            lines.append(None)
            return trace if "starloom.memory" in frame.f_globals.get("__name__", "") else None

        cap = 32 * n if program is one_call_that_evicts_another else None
        with runtime_with(kind, device_memory=cap) as rt:
            for place in ("cpu", kind):
                sl.task(lambda: sys.settrace(trace), on=place)().result()
            sys.settrace(trace)
            try:
                program(rt, kind, n)
            finally:
                sys.settrace(None)
        return len(lines)

    assert lines_run(5 * n) < 7 * lines_run(n)
