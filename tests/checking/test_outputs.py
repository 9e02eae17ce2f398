"""`Out` arrays that are read, or not fully written."""

import itertools

import numpy as np
import pytest
from checking.found import finding, verdict
from device_tasks import bump, counting, overwrite, runtime_with
from support import fill

import starloom as sl

READ, UNWRITTEN = "read output", "unwritten output"
RECORD = np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", "O")], align=True)
NUMBERS = ["?", "i1", "u1", "i2", ">i4", "u8", "f2", "f4", ">f8", "g", "c8", "c16"]
DTYPES = [*NUMBERS, "M8[s]", "m8[s]", "S3", "U1", "V3", "O", "T", RECORD]


def thorough(*values):
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


@sl.task
def copy_some(source, out: sl.Out, count):
    out[:count] = source[:count]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_missing_element_of_any_type(rt, dtype):
    source, out = np.zeros(5, dtype), np.zeros(5, dtype)
    copy_some(source, out, 5).result()
    error = finding(copy_some, source, out, 4)
    assert (error.kind, error.argument) == (UNWRITTEN, "out")
    assert "did not write 1 of the 5 elements, the first at [4]," in str(error)
    assert (out == source).all()  # no poison is left behind


@pytest.mark.parametrize("dtype", [*DTYPES[::4], *thorough(*DTYPES[1::2], *DTYPES[2::4])], ids=str)
def test_a_read_of_any_type_that_is_then_overwritten(rt, dtype):
    @sl.task
    def swap(source, out: sl.Out):
        old = out.copy()
        out[...] = source
        return old

    assert verdict(swap, np.zeros(3, dtype), np.zeros(3, dtype)) == (READ, "out")


READS = {
    "sum": lambda x, out: np.add(out, x, out=out),
    "maximum": lambda x, out: np.maximum(out, x, out=out),
    "fmax": lambda x, out: np.fmax(out, x, out=out),
    "fmin": lambda x, out: np.fmin(out, x, out=out),
    "greater": lambda x, out: np.copyto(out, np.where(out > 5, 0, x)),
    "is zero": lambda x, out: np.copyto(out, np.where(out == 0, 0, x)),
    "raises": lambda x, out: out.fill(int(out[0]) % 7),
}


@pytest.mark.parametrize("dtype", ["f8", "u1", *thorough("f4", "i4")])
@pytest.mark.parametrize("read", READS)
def test_reads_that_may_not_spread_a_nan(rt, read, dtype):
    @sl.task
    def body(x, innocent: sl.Out, out: sl.Out):
        innocent[...] = x
        READS[read](x, out)

    assert verdict(body, *np.ones((3, 1), dtype)) == (READ, "out")


def test_a_field_or_an_imaginary_part_that_is_left_out(rt):
    @sl.task
    def partly(out: sl.Out):
        (out["b"] if out.dtype.names else out.real)[...] = 1

    for dtype in (RECORD, complex):
        assert verdict(partly, np.zeros((2, 2), dtype)) == (UNWRITTEN, "out")


def test_layouts_containers_and_data(rt, tmp_path):
    @sl.task
    def all_but_last(outs: sl.Out):
        for out in outs:
            out.flat[: out.size - 1] = 1

    mapped = np.memmap(tmp_path / "file", "f4", "w+", shape=(3, 3))
    future = sl.task(np.zeros)(3)
    for out in (np.zeros((6, 6))[::-2, 1::2].T, np.zeros(()), mapped, sl.empty(4, int), future):
        assert verdict(all_but_last, [np.zeros(0), out]) == (UNWRITTEN, "outs[1]")


def test_a_later_call_is_checked_too(rt):
    x, out = np.ones(9, bool), np.ones(9, bool)
    for count in (9, 9, 9):
        copy_some(x, out, count).result()
    assert verdict(copy_some, x, out, 8) == (UNWRITTEN, "out")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "O"])
def test_a_body_that_can_not_be_repeated_is_judged_by_one_run(rt, dtype):
    counter = itertools.count()

    @sl.task
    def half(out: sl.Out, count):
        next(counter)
        out[:count] = 1

    half(np.zeros(200, dtype), 200).result()
    assert verdict(half, np.zeros(200, dtype), 100) == (UNWRITTEN, "out")
    assert next(counter) == 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_is_left_unwritten_keeps_its_values_found_or_not(rt, dtype):
    once = sl.task(copy_some.__wrapped__, repeatable=False)
    source, out = np.zeros(300, dtype), np.zeros(300, dtype)
    if np.dtype(dtype).kind in "biufc":
        source[...], out[...] = np.random.default_rng(0).integers(0, 100, (2, 300))
    expected = out.copy()
    expected[:200] = source[:200]
    error = once(source, out, 200).exception()
    assert error is None or error.kind == UNWRITTEN
    assert (out == expected).all()


@pytest.mark.parametrize("mode", [sl.Out, sl.InOut])
def test_assigning_to_the_name(rt, mode):
    def slip(x, out):
        out = x + 1  # noqa: F841

    error = finding(sl.task(slip, modes={"out": mode}), np.ones(2), np.ones(2))
    assert "Write `out[...] = ...`" in str(error)


def test_native_bodies(rt, library):
    some = sl.native(library.set, "void set(double *out, long first, long last)")
    add = sl.native(library.add, "void add(double *x, double *out, long n)")
    modes = {"out": sl.Out}
    assert verdict(sl.task(some, modes=modes), np.zeros(4), 1, 3) == (UNWRITTEN, "out")
    assert verdict(sl.task(add, modes=modes), np.ones(4), np.zeros(8)[::2], 4) == (READ, "out")


def test_device_bodies(kind):
    @sl.task(on=kind)
    def accumulates(out: sl.Out):
        bump(out)

    @sl.task(on=kind)
    def half(out: sl.Out):
        out[:2].fill(1)

    with runtime_with(kind, check=True):
        assert verdict(accumulates, counting(4)) == (READ, "out")
        assert verdict(half, counting(4)) == (UNWRITTEN, "out")
        assert verdict(overwrite.options(on=kind), counting(4), counting(4), 3, 0)[0] == READ


def test_a_body_that_fails_by_itself_keeps_its_exception_and_its_data(rt):
    x = np.arange(3.0)
    assert isinstance(fill(x, "text").exception(), ValueError)
    rt.wait()
    assert list(x) == [0, 1, 2]
