"""Operands for the tests of sl.linalg, and the comparison with NumPy or SciPy."""

import numpy as np
import pytest


def numbers(dtype, *shape):
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    parts = rng.standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def hermitian(dtype, *shape):
    a = numbers(dtype, *shape, shape[-1])
    return a @ a.conj().swapaxes(-1, -2) + np.eye(shape[-1], dtype=dtype)


def assert_like_numpy(ours, theirs, *arguments, **options):
    try:
        expected = theirs(*arguments)
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            ours(*arguments, **options)
        return
    assert_same(ours(*arguments, **options), expected)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        ulps = 1 if expected.dtype == np.float16 else 100
        tolerance = ulps * np.finfo(expected.dtype).eps * scale
        np.testing.assert_allclose(found, expected, rtol=0, atol=float(tolerance))
    else:
        assert np.array_equal(found, expected)
