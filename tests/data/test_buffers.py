"""Memory that is not a NumPy array."""

import array
import ctypes
import mmap
import uuid
from multiprocessing import shared_memory

import numpy as np
import pytest
from data.sequential import are_ordered, each, interleave, sequential

import starloom as sl


class Record(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int64), ("pair", ctypes.c_int32 * 2))


class Labelled(bytearray):
    label = "none"


def elements(buffer):
    return np.frombuffer(buffer, np.int64)


BUFFERS = each(
    bytearray=lambda: bytearray(16),
    subclass=lambda: Labelled(16),
    array=lambda: array.array("q", [1, 2]),
    memoryview=lambda: memoryview(bytearray(16)),
    typed_view=lambda: memoryview(np.zeros((2, 1))),
    mmap=lambda: mmap.mmap(-1, 16),
    ctypes_array=lambda: (ctypes.c_int64 * 2)(),
    ctypes_structure=Record,
    ctypes_number=ctypes.c_int64,
)


@pytest.mark.parametrize("make", BUFFERS)
@sequential
def test_a_buffer_is_ordered_by_its_bytes(run, make):
    buffer = make()
    return interleave(run, elements(buffer), {"buffer": buffer}, lambda d: elements(d["buffer"]))


@pytest.mark.parametrize("make", BUFFERS)
@sequential
def test_a_buffer_arrives_as_its_own_type(run, make):
    return run.task(lambda x: (type(x), memoryview(x).format, memoryview(x).shape))(make())


@pytest.mark.parametrize("make", BUFFERS)
@sequential(or_refuses="victim")
def test_an_undeclared_write(run, make):
    buffer = make()
    for k in (1, 2):
        run.task(lambda victim, k: np.copyto(elements(victim), 2 * elements(victim) + k))(buffer, k)
    return elements(buffer)


def test_slices_of_one_buffer_are_independent():
    view = memoryview(bytearray(16))
    assert not are_ordered(view[:8], view[8:])
    assert not are_ordered(view[::2], view[1::2])
    assert are_ordered(view[:9], view[8:])


@sequential
def test_a_strided_memoryview(run):
    x = np.arange(6)
    return interleave(run, x, memoryview(x)[::-2], lambda view: view)


@pytest.mark.parametrize("make", [bytearray, lambda: array.array("B")], ids=["bytearray", "array"])
@sequential
def test_a_buffer_that_tasks_grow(run, make):
    buffer, grow = make(), run.task(lambda x, k: x.extend([k] * 50**k), modes={"x": sl.InOut})
    return [(grow(buffer, k), run.task(sum)(buffer)) for k in range(3)], run.task(len)(buffer)


def test_a_map_can_be_closed_while_its_tasks_futures_live(rt):
    with mmap.mmap(-1, 8) as memory:
        future = sl.task(lambda x: x.write(b"ab"), modes={"x": sl.InOut})(memory)
        rt.wait(memory)
        assert memory[:2] == b"ab"
    assert future.result() == 2


@pytest.mark.parametrize(
    "make",
    each(
        typed=lambda x: x.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)),
        untyped=lambda x: x.ctypes.data_as(ctypes.c_void_p),
        interface=lambda x: x.ctypes,
    ),
)
@sequential
def test_a_pointer_that_numpy_made(run, make):
    def behind(pointer):
        return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int64)), (3,))

    x = np.arange(3)
    return interleave(run, x, make(x), behind)


def test_shared_memory():
    block = shared_memory.SharedMemory(f"starloom-{uuid.uuid4().hex[:12]}", create=True, size=16)

    @sequential
    def program(run):
        elements(block.buf).fill(0)
        seen, x = interleave(run, elements(block.buf), block, lambda block: elements(block.buf))
        run.wait()
        return seen, x.copy()

    try:
        program()
    finally:
        block.unlink()
