"""Errors raise at their line, and warnings name theirs."""

import sys
import warnings

import numpy
import pytest
from support import run_python

import starloom as sl
import starloom.numpy as np

SIZE = 20_000


@pytest.mark.parametrize(
    "line",
    [
        "x + x[1:]",
        "x[len(x)]",
        "x[np.full(140_000, len(x))]",
        "x[(x > 0)[1:]]",
        "x[x > 0] = x[:5]",
        "x.astype(int).__iadd__(x)",
        "x.astype(int) ** -1",
        "x.astype('u1') + 300",
        "x.sum(axis=1)",
        "x.reshape(7)",
        "np.concatenate([x, x[None]])",
        "np.roll(x, 1, 3)",
        "x @ x[1:]",
        "np.broadcast_to(x, (2, len(x)))[0] = 1",
        "bool(x)",
        "hash(x)",
        "np.empty(2**60)",
    ],
)
def test_an_error_is_numpys(line, quiet):
    def error_in(np):
        try:
            exec(line, {"np": np, "x": np.ones(SIZE) * 2})
        except Exception as error:
            return type(error), str(error).replace("starloom.Array", "numpy.ndarray")

    assert error_in(np) == error_in(numpy) is not None


def test_an_error_state_that_raises_does_so_at_the_line():
    x = np.zeros(SIZE)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="in divide"):
        1 / x


def test_a_warning_that_is_an_error_raises_at_the_line():
    x = np.zeros(SIZE)
    with pytest.raises(RuntimeWarning, match="divide by zero encountered in log"):
        np.log(x)


def test_a_recorded_warning_comes_within_its_block():
    x = np.zeros(SIZE)
    with pytest.warns(RuntimeWarning, match="invalid value encountered in divide") as seen:
        x / x
    assert (seen[0].filename, seen[0].lineno) == (__file__, sys._getframe().f_lineno - 1)


@pytest.mark.parametrize("dtype", ["f2", "u8"])
def test_numpys_own_warning_inside_a_tiled_form_names_the_line(dtype):
    x = np.full(SIZE, -1e300)
    with pytest.warns(RuntimeWarning, match="encountered in cast") as seen:
        x.astype(dtype, copy=False)
    assert (seen[0].filename, seen[0].lineno) == (__file__, sys._getframe().f_lineno - 1)


def test_an_ignored_warning_stays_ignored_when_its_operation_runs():
    x = np.zeros(SIZE)
    with np.errstate(all="ignore"):
        first = 1 / x
    with warnings.catch_warnings(action="ignore"):
        second = x / x
    sl.wait()
    assert (first[0], np.isnan(second[0])) == (np.inf, True)


def test_fused_operations_warn_as_numpys_do():
    program = """
        import {} as np
        x = np.arange(50_000.0)
        y = x * 2
        z = 1 / y
        y -= 4
        y /= x - 2
        z = np.sqrt(y - 3) + z * 1e308 * 1e308
        print(np.nansum(y), np.isnan(z).sum())
    """
    ours, plain = (run_python(program.format(name)) for name in ("starloom.numpy", "numpy"))
    assert ours.stdout == plain.stdout
    assert sorted(ours.stderr.splitlines()) == sorted(plain.stderr.splitlines())
    assert plain.stderr.count("RuntimeWarning") == 4
