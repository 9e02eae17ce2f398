"""Tasks that run on every kind of device, and a way to reach a device's own library."""

import os
from functools import cache

import numpy as np
import pytest
from outside import skip_if_it_needs_the_gil
from toy_back_end import ToyArray

import starloom as sl
from starloom.devices import discovery

EVERYWHERE = ("cpu", "cuda", "opencl", "toy")


def require(kind):
    """The number of devices of this kind. STARLOOM_TEST_DEVICES names kinds that must exist."""
    if kind == "opencl":
        skip_if_it_needs_the_gil("pyopencl")
    if not discovery.exists(kind):
        assert kind not in os.environ.get("STARLOOM_TEST_DEVICES", ""), f"no {kind} device"
        pytest.skip(f"no {kind} device")
    return len(sl.devices.find(kind))


def require_played_gpus(count=1):
    """For faults that only the played driver can produce. `.ci/check-cuda` runs these tests."""
    if int(os.environ.get("PLAYED_GPUS", 0)) < count:
        pytest.skip(f"needs {count} played GPU(s)")


def runtime_with(kind, count=1, cpus=1, **options):
    return sl.Runtime(cpus, devices={"cuda": 0, "opencl": 0, kind: count}, **options)


SOURCE = """
__kernel void blend(__global ulong* source, long count,
                    __global ulong* target, ulong keep, ulong k) {
    const ulong i = get_global_id(0);
    target[i] = (keep ? target[i] * keep : 0) + source[i % count] * (2 * i + 1) + k;
}
__kernel void bump(__global ulong* x, ulong k) { x[get_global_id(0)] += k; }
"""


@cache
def kernel(queue, name):
    import pyopencl as cl

    return cl.Kernel(cl.Program(queue.context, SOURCE).build(devices=[queue.device]), name)


def blend(source, target, keep, k):
    """Depends on the position of every element. With `keep` 0, it does not read the target."""
    if not (source.size and target.size):
        if target.size and not keep:
            target.fill(np.uint64(k))
    elif hasattr(target, "queue"):
        numbers = np.int64(source.size), target.data, np.uint64(keep), np.uint64(k)
        kernel(target.queue, "blend")(target.queue, (target.size,), None, source.data, *numbers)
    else:
        i = np.arange(target.size, dtype=np.uint64, like=target)
        values = source.ravel()[i % source.size] * (2 * i + 1) + k
        if keep:
            values += target.ravel() * keep
        target[...] = values.reshape(target.shape)


def blend_task(mode):
    return sl.task(blend, on=EVERYWHERE, modes={"target": mode})


update, overwrite = blend_task(sl.InOut), blend_task(sl.Out)


@sl.task(on=("cpu", "cuda", "toy"))
def bump(x: sl.InOut, k=1):
    x += np.uint64(k)


@bump.on("opencl")
def _(x, k):
    kernel(x.queue, "bump")(x.queue, (x.size,), None, x.data, np.uint64(k))


@sl.task(on=EVERYWHERE)
def identity(x):
    return x


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)


def on_device(kind, values):
    """An array of the device's own library, made on a queue of the user's own."""
    if kind == "toy":
        return ToyArray(values.copy())
    if kind == "cuda":
        import cupy

        return cupy.asarray(values)
    import pyopencl.array

    return pyopencl.array.to_device(
        pyopencl.CommandQueue(pyopencl.Context([first_cl_device()])), values
    )


def cl_queue(index=0):
    """Where the runtime launches on that OpenCL device."""
    device = sl.devices.find("opencl")[index]
    device.open()
    return device.array(None, (0,), np.dtype("u1")).queue


def first_cl_device():
    return cl_queue().device


def hide_device_libraries(monkeypatch):
    monkeypatch.setattr("starloom.devices.built_in.find_spec", lambda name: None)
    monkeypatch.setattr(discovery, "_found", {})
