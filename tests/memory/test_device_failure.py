import threading

import numpy as np
import pytest
from device_tasks import (
    bump,
    cl_queue,
    counting,
    identity,
    overwrite,
    require,
    runtime_with,
    update,
)
from support import PATIENCE_S, call, stays_pending, total

import starloom as sl


def bad_source(x):
    if hasattr(x, "queue"):
        import pyopencl as cl

        cl.Program(x.context, "__kernel void k() { no_such_name; }").build()
    else:
        import cupy

        cupy.RawKernel('extern "C" __global__ void k() { no_such_name; }', "k")((1,), (1,), ())


def bad_launch(x):
    if hasattr(x, "queue"):
        from device_tasks import kernel

        kernel(x.queue, "bump")(x.queue, (1 << 30,), (1 << 30,), x.data, np.uint64(0))
    else:
        import cupy

        cupy.RawKernel('extern "C" __global__ void k() {}', "k")((1,), (1 << 20,), ())


def too_much_memory(x):
    if hasattr(x, "queue"):
        import pyopencl.array

        pyopencl.array.empty(x.queue, 1 << 46, np.uint8)
    else:
        import cupy

        cupy.empty(1 << 46, np.uint8)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (bad_source, "no_such_name"),
        (bad_launch, "INVALID_(WORK|VALUE)"),
        (too_much_memory, "INVALID_BUFFER_SIZE|Out of memory"),
    ],
)
@pytest.mark.parametrize("kind", ["opencl", "cuda"], indirect=True)
def test_a_driver_error_fails_that_task_alone(kind, body, message):
    x, other = counting(4), counting(4)
    with runtime_with(kind) as rt:
        bump.options(on=kind)(x)
        sl.task(body, on=kind, modes={"x": sl.InOut})(x)
        stopped = bump.options(on=kind)(x)
        bump.options(on=kind)(other)
        with pytest.raises(Exception, match=message):
            rt.wait()
        assert isinstance(stopped.exception(), sl.DependencyError)
        assert list(x) == list(other) == [1, 2, 3, 4]
        assert identity.options(on=kind)(x).result()[0] == 1


def test_a_failed_out_leaves_the_host_array_as_it_was(kind):
    x = counting(4)
    with runtime_with(kind):
        sl.task(lambda x: 1 / 0, on=kind, modes={"x": sl.Out})(x).exception()
    assert list(x) == [0, 1, 2, 3]


@pytest.fixture
def faulty(kind, monkeypatch):
    """A device whose work fails while `broken` is set, and does not end while `slow` is."""

    class Faulty:
        def __init__(self):
            self.broken, self.released = False, threading.Event()
            self.released.set()
            device = sl.devices.find(kind)[0]
            wait = device.wait

            def faulty_wait(event):
                wait(event)
                assert self.released.wait(PATIENCE_S)
                if self.broken:
                    raise RuntimeError("the device fell off the bus")

            monkeypatch.setattr(device, "wait", faulty_wait)

    return Faulty


def test_a_failure_after_launch_reaches_the_task_and_stops_dependants(kind, faulty):
    x, y = counting(4), counting(4)
    with runtime_with(kind) as rt:
        device = faulty()
        update.options(on=kind)(y, x, 1, 0).exception()
        device.released.clear()
        failed = bump.options(on=kind)(x)
        stopped = [bump.options(on=kind)(x), total(x[1:]), call.options(after=failed)(int)]
        assert stays_pending(failed)
        device.broken = True
        device.released.set()
        with pytest.raises(sl.DeviceError, match=r"(?s)fell off the bus.*task bump.*no valid copy"):
            rt.wait()
        assert all(isinstance(future.exception(), sl.DependencyError) for future in stopped)
        device.broken = False
        overwrite.options(on=kind)(y[:1], x, 0, 7)
    assert list(x) == [7] * 4


@pytest.mark.parametrize(
    "read",
    [
        lambda rt, x: rt.wait(x),
        lambda rt, x: rt.wait(),
        lambda rt, x: rt.close(),
        lambda rt, x: total(x[1:]).result(),
        lambda rt, x: identity.options(on=list(rt.stats().device_time_s))(x[1:]).result(),
        lambda rt, x: rt.acquire(x, sl.In).__enter__(),
    ],
)
def test_data_whose_only_copy_is_lost_is_reported(kind, faulty, read):
    x = counting(8)
    with runtime_with(kind) as rt:
        device = faulty()
        bump.options(on=kind)(x).exception()
        device.broken = True
        with pytest.raises((sl.DataLostError, sl.DeviceError), match="fell off the bus"):
            read(rt, x)
        device.broken = False
        with rt.acquire(x, sl.Out) as array:
            array[...] = 3
    assert list(x) == [3] * 8


@pytest.mark.parametrize("place", ["cpu", "device"])
@pytest.mark.parametrize("lost_in", ["a launch", "a download"])
def test_an_out_repairs_lost_data_and_asking_for_a_result_does_not(kind, faulty, place, lost_in):
    x, seed = counting(8), counting(1)
    with runtime_with(kind):
        device = faulty()
        (written := bump.options(on=kind)(x)).exception()
        device.broken = True
        if lost_in == "a launch":
            assert bump.options(on=kind)(x).exception()
        for _ in range(2):
            with pytest.raises(sl.DataLostError):
                written.result()
            device.broken = False
        overwrite.options(on="cpu" if place == "cpu" else kind)(seed, x, 0, 7).result()
    assert list(x) == [7] * 8


def test_an_out_whose_values_fail_to_arrive_fails(kind, monkeypatch):
    x = counting(8)
    with runtime_with(kind) as rt:
        device = sl.devices.find(kind)[0]
        wait = device.wait

        def uploads_fail(event):
            wait(event)
            assert "uploads" not in threading.current_thread().name, "no upload"

        monkeypatch.setattr(device, "wait", uploads_fail)
        sl.task(lambda x: None, on=kind, modes={"x": sl.Out})(x)
        with pytest.raises(sl.DeviceError, match="no upload"):
            rt.wait()


def test_a_failed_upload_fails_its_task_and_is_tried_again_for_the_next(kind, faulty):
    x = counting(8)
    with runtime_with(kind):
        device = faulty()
        device.broken = True
        assert isinstance(sl.task(lambda x: None, on=kind)(x).exception(), sl.DeviceError)
        device.broken = False
        assert np.array_equal(identity.options(on=kind)(x).result(), counting(8))


def test_dependent_tasks_are_launched_and_inputs_prefetched_while_the_device_is_busy():
    require("opencl")
    import pyopencl as cl

    launched = threading.Semaphore(0)
    x, later_input = counting(8), counting(8)
    with runtime_with("opencl") as rt:
        busy = cl.UserEvent(cl_queue().context)

        @sl.task(on="opencl")
        def step(x: sl.InOut, other, first=False):
            if first:
                cl.enqueue_barrier(x.queue, wait_for=[busy])
            bump(x)
            launched.release()

        futures = [step(x, None, first=True), step(x, None), step(x, later_input)]
        try:
            assert all(launched.acquire(timeout=PATIENCE_S) for _ in futures)
            assert rt.stats().bytes_moved == x.nbytes + later_input.nbytes
            assert stays_pending(futures[0])
        finally:
            busy.set_status(cl.command_execution_status.COMPLETE)
    assert x[0] == 3


def test_a_failure_in_the_middle_of_a_run_of_short_tasks(kind):
    @sl.task(on=kind)
    def step(x: sl.InOut, k):
        bump(x)
        assert k != 700

    x = counting(4)
    with runtime_with(kind) as rt:
        futures = [step(x, k) for k in range(1000)]
        with pytest.raises(AssertionError):
            rt.wait()
    assert [future.exception() is None for future in futures] == [k < 700 for k in range(1000)]
    assert x[0] == 701
