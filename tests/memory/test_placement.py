import threading

import numpy as np
import pytest
from device_tasks import EVERYWHERE, bump, counting, identity, overwrite, runtime_with, update
from support import PATIENCE_S, Gate, call, stays_pending

import starloom as sl


@sl.task(on=("cpu", "cuda", "opencl"))
def library(*arrays: sl.InOut):
    return type(arrays[0]).__module__.partition(".")[0]


library.on("toy")(lambda *arrays: "toy")


def test_each_device_gets_its_own_implementation_and_arrays(kind):
    @sl.task
    def where(x, scale=2):
        return "cpu", scale

    @where.on("cuda", "opencl", "toy")
    def _(x, scale):
        return "device", scale, x.shape, x.dtype, x.flags.c_contiguous

    x = np.zeros((4, 6), np.float32)[::-1, ::2].T
    with runtime_with(kind) as rt:
        assert where.options(on="cpu")(x).result() == ("cpu", 2)
        assert where.options(on=kind)(x).result() == ("device", 2, (3, 4), np.float32, True)
        assert library.options(on=kind)(x).result() in ("pyopencl", "cupy", "toy")
    assert rt.stats().tasks_by_device == {"cpu": 1, kind: 2}


def test_a_task_for_no_active_device_raises_at_the_call(kind):
    with sl.Runtime(1, 0, 0), pytest.raises(RuntimeError, match=f"only on '{kind}'"):
        bump.options(on=kind)(counting(1))
    with runtime_with(kind, cpus=0), pytest.raises(RuntimeError, match="only on 'cpu'"):
        call(int)
    with pytest.raises(ValueError, match="no implementation"):
        call.options(on=kind)
    with pytest.raises(TypeError, match="same parameters"):
        bump.on(kind)(lambda x: None)


def test_cpu_and_device_work_at_the_same_time(kind):
    barrier = threading.Barrier(2)
    meet = sl.task(lambda: barrier.wait(PATIENCE_S), on=EVERYWHERE)
    with runtime_with(kind) as rt:
        meet(), meet()
    assert rt.stats().tasks_by_device == {"cpu": 1, kind: 1}


def test_priorities_hold_across_cpu_only_and_shared_tasks(kind):
    order, release = [], threading.Event()
    append = sl.opaque(order.append)
    record = sl.task(lambda k: append(k), on=EVERYWHERE)
    with runtime_with(kind):
        sl.task(lambda: release.wait(PATIENCE_S), on=kind)()
        with Gate():
            last = record.options(on="cpu", priority=-1)(3)
            record.options(priority=1)(2)
            record.options(on="cpu", priority=2)(1)
        last.result()
        release.set()
    assert order == [1, 2, 3]


def test_a_call_with_no_runtime_runs_at_once_on_a_device(kind):
    x = counting(3)
    assert bump.options(on=kind)(x).done()
    assert list(x) == [1, 2, 3]


def test_a_task_called_inside_a_device_body_runs_inline_there(kind):
    @sl.task(on=kind)
    def twice(x: sl.InOut):
        bump(x, 2), bump(x, k=3)

    with runtime_with(kind):
        twice(x := counting(2))
    assert list(x) == [5, 6]


def test_partly_overlapping_arguments_go_to_a_cpu_or_are_refused(kind):
    x = counting(8)
    with runtime_with(kind):
        assert library(x[:5], x[3:]).result() == "numpy"
        assert library.options(on=kind)(x[:5], x[:5], x[5:]).result() != "numpy"
        with pytest.raises(sl.AccessError, match="partly overlaps"):
            update.options(on=kind)(x[::-1], x, 1, 0)


@pytest.mark.parametrize("dtype", [object, ">f8"])
def test_types_that_only_the_host_has(kind, dtype):
    with runtime_with(kind):
        assert library(np.zeros(2, dtype)).result() == "numpy"
        with pytest.raises(TypeError, match="no accelerator"):
            library.options(on=kind)(np.zeros(2, dtype))


def test_sizes_that_add_up_beyond_64_bits_are_too_big_for_a_device(kind):
    huge = [np.broadcast_to(np.zeros(1), 2**59) for _ in range(4)]
    with runtime_with(kind), pytest.raises(MemoryError, match=f"needs {2**63 - 1} bytes"):
        sl.task(lambda a, b, c, d: None, on=kind)(*huge)


def test_a_task_too_big_for_a_device_runs_elsewhere_or_fails_with_both_sizes(kind):
    big = counting(126)
    with runtime_with(kind, device_memory=1000):
        assert library(big).result() == "numpy"
        with pytest.raises(MemoryError, match=r"1008 bytes.*1000"):
            bump.options(on=kind)(big)
        with Gate(big):  # the size is known only when the task starts
            moved, refused = (
                library.options(on=on)(call(np.copy, big)) for on in (EVERYWHERE, kind)
            )
        assert moved.result() == "numpy"
        with pytest.raises(MemoryError, match=r"1008 bytes.*1000"):
            refused.result()


def test_results_come_back_as_host_data(kind):
    x = counting(2, 3)
    with runtime_with(kind):
        boxed = identity.options(on=kind)({"k": [x.T, x[0, 1, ...], x[:0], "text"]})
        overwrite.options(on=kind)(counting(1), x, 0, 9)
    array, scalar, nothing, text = boxed.result()["k"]
    assert np.array_equal(array, counting(2, 3).T)
    assert (type(scalar), scalar, nothing.shape, text) == (np.uint64, 1, (0, 3), "text")


def test_a_view_that_a_body_keeps_outlives_the_devices_buffer(kind):
    @sl.task(on=kind)
    def keep(x, kept: sl.InOut):
        kept.append(x[1:])

    kept = []
    with runtime_with(kind, device_memory=32):
        keep(counting(4), kept).result()
        bump.options(on=kind)(counting(4), 10)
    assert list(kept[0]) == [1, 2, 3]


def test_a_cpu_task_may_wait_for_a_device_task(kind):
    with runtime_with(kind) as rt:
        with rt.acquire(x := counting(1)):
            waiter = call(bump.options(on=kind)(x).result)
            assert stays_pending(waiter)
        assert waiter.result() is None


def test_a_device_gets_no_array_of_a_type_that_it_lacks(kind, monkeypatch):
    monkeypatch.setattr(sl.devices.find(kind)[0], "refused_dtypes", "dD")
    a = np.ones((64, 64))
    with runtime_with(kind) as rt:
        assert {library(a.copy()).result() for _ in range(12)} == {"numpy"}
        with pytest.raises(TypeError, match="float64"):
            library.options(on=kind)(a)
        assert np.array_equal(sl.linalg.matmul(a, a), a @ a)
        assert rt.stats().bytes_moved == 0
        assert library.options(on=kind)(a.astype(np.float32)).result() != "numpy"
