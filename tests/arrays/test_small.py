"""Small operations run at once, by ways of their own. Each gives NumPy's bits and warnings."""

import itertools
import warnings

import numpy
import pytest
from arrays.random_programs import USUAL, bits, check_batch, description, tiny_tiles
from arrays.test_bits import operands

import starloom.numpy as np
from starloom.arrays.loops import UFUNCS

EMPTY_INDEX = "x[0, x[0, :0].astype(int)]"


def both(line, **plain):
    """Its description and its warnings, in Starloom and in NumPy."""
    for module in (np, numpy):
        names = {name: module.array(value) for name, value in plain.items()}
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                result = description(eval(line, {"np": module, **names}))
            except Exception as error:
                result = type(error)
        yield result, [str(each.message) for each in caught]


@pytest.mark.parametrize("first", [3000, 3050])
def test_programs_agree(first):
    assert check_batch(range(first, first + 50), limits=USUAL) == []


@pytest.mark.parametrize("vector_bytes", [64, 32])
def test_every_vector_form_on_short_rows(vector_bytes, quiet):
    keys = [numpy.s_[:, 1:], numpy.s_[:, 3:4], numpy.s_[2:3, 1:], numpy.s_[:, :0:-1]]
    with tiny_tiles(*USUAL[:-1], vector_bytes):
        for ufunc in UFUNCS - {numpy.matmul, numpy.power}:
            for codes in {each.partition("-")[0] for each in ufunc.types}:
                if not {*codes} <= {*"?ilfd"} or ufunc.nin != 2 or ufunc.nout > 1:
                    continue
                a, b = (each.reshape(15, 15) for each in operands(ufunc, codes))
                for left, right in [(keys[0], key) for key in keys] + [(keys[1], keys[2])]:
                    got = ufunc(np.array(a)[left], np.array(b)[right])
                    assert bits(got) == bits(ufunc(a[left], b[right])), (ufunc, codes)


def test_every_loop_with_gaps_in_its_output(quiet):
    """Short rows make the long axis the inner one. The oracle gets contiguous copies."""
    for ufunc in UFUNCS - {numpy.matmul, numpy.power}:
        for codes in {each.partition("-")[0] for each in ufunc.types}:
            if not {*codes} <= {*"?bHilfd"} or ufunc.nout > 1:
                continue
            plain = [numpy.resize(each, (300, 4)) for each in operands(ufunc, codes)]
            for key in (numpy.s_[:, 2::-1], numpy.s_[:, 1:], numpy.s_[:, 1]):
                try:
                    expected = ufunc(*(each[key].copy() for each in plain))
                except TypeError:
                    continue
                out = np.zeros((300, 4), expected.dtype)[key]
                for options in ({}, {"out": out}):
                    got = ufunc(*(np.array(each)[key] for each in plain), **options)
                    close = numpy.allclose(numpy.array(got), expected, 1e-5, 0, equal_nan=True)
                    assert close, (ufunc, codes, key)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "i4", "c16", "?"])
def test_reductions_have_numpys_bits(dtype):
    x = (numpy.random.default_rng(0).normal(size=(5, 6, 1, 4, 19)) * 9).astype(dtype)
    choices = [axes for n in range(1, 5) for axes in itertools.combinations((0, 1, 3, -1), n)]
    for view, axis in itertools.product(["x", "x[:, 1:, :, :, 2:9]", "x.T"], [None, *choices]):
        for call in (f"{view}.sum({axis})", f"np.max({view}, axis={axis}, keepdims=True)"):
            ours, theirs = both(call, x=x)
            assert ours == theirs, call


@pytest.mark.parametrize(
    "line",
    [
        *("x.sum((0, 0))", "x.sum(2)", "x.min(True)", "x.sum(())", "x.sum(0, axis=1)"),
        *("(x * -0.0).sum(0)", "(x[0] * -0.0).sum()", "(x * 0 + 1e308).sum(0)", "x[:0].max()"),
        *(f"x[0, {key}]" for key in ("-99:99", "3:1", "2**70:", ":-2**70", "True:", "1.0:")),
        *(
            "x[np.uint64(2**63)]",
            "x[2**70]",
            "x[0.0:, 0.0]",
            "x[np.int8(-1), np.uint32(2) : np.int32(-1)]",
        ),
        *(EMPTY_INDEX, f"{EMPTY_INDEX} @ {EMPTY_INDEX}", f"{EMPTY_INDEX}.strides", "x[x > 99]"),
        *(
            "np.flip(x[:, ::2])",
            "np.flip(x, 1)",
            "x[:, 1] @ x[:, 2]",
            "(x[0] + 1e200) @ (x[1] + 1e200)",
        ),
        *("1 / x", "x.astype('f4') * 1e300", "x.astype('u1') + 300", "x + 2**53 + 2**62 + True"),
        *("np.float64(1) / x", "np.float32(2) - x.astype('i1')", "np.float64(2) * x[0, 0, ...]"),
        *("np.float32(2) * x.astype('U3')", "np.float64(2) + x[:0]", "np.float64(2) * [1, 2]"),
    ],
)
def test_edge_cases(line):
    ours, theirs = both(line, x=numpy.arange(24.0).reshape(4, 6))
    assert ours == theirs


@pytest.mark.parametrize(
    "line", ["x * x", "x.T[1:] + x.T[:1]", "x[0] @ x[1]", "x.sum()", "x.max()"]
)
def test_a_flag_that_other_code_left_gives_no_warning(line):
    large, x = 1e308, np.ones((8, 8))
    code = compile(f"(large * large, {line})", "line", "eval")
    for _ in range(2):
        with np.errstate(all="raise"):
            assert eval(code, {"large": large, "x": x})[0] == numpy.inf


@pytest.mark.parametrize("size", [40, 300])
def test_a_row_and_a_column_of_the_array_that_is_written(size, quiet):
    def shortest_paths(np):
        paths = np.array(numpy.random.default_rng(0).integers(1, 999, (size, size), "i4"))
        for k in range(size):
            paths[:] = np.minimum(paths, np.add.outer(paths[:, k], paths[k]))
        return description(paths)

    assert shortest_paths(np) == shortest_paths(numpy)
