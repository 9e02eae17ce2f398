"""What is meant to be recorded is. NumPy's own code would give the same answers, but slowly."""

import itertools

import numpy
import pytest
from arrays.random_programs import description
from arrays.test_bits import ODD

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native

LINES = """
    x * 2 + y; -x; x ** 2; x ** 0.5; x ** y; 2 ** x; np.float64(2) * x; x * i; x * m; i / 2; i // 3
    x * np.arange(8); x.astype('f4') * y; x * 1j; abs(x * 1j); (x * 1j).real; m & ~m
    divmod(x, y)[1]; np.exp(x.T); np.maximum(x, 0); np.where(m, x, 0); np.where(x, i, 0.5)
    np.clip(x, 1, 2); x.round(); np.add(x, y, out=y); np.divide(x, y, out=y, where=m)
    np.add.outer(x[0], y[0]); np.outer(x, y); x.copy(); x.T.copy(); np.array(x); np.array([x, y])
    np.ascontiguousarray(x.T); x.T.ravel(); np.zeros((9, 9)); np.full(9, 2); np.ones_like(x)
    np.full_like(x, 2); x.fill(2) or x; np.copyto(x, y) or x; x.sum(0); x.sum(1); m.sum(1)
    i.prod(1); x.max(axis=0); m.any(1); x.mean(0); x.std(1); np.ptp(x, 0); np.count_nonzero(x, 0)
    np.linalg.norm(x, axis=1); (x * 2) @ y[0]; y[:, 0] @ (x * 2); np.roll(x, 1)
    np.roll(x, (1, -1), (0, 1)); np.concatenate([x, i], 1); np.stack([x, y], -1); np.pad(x, 1)
    np.pad(x, 1, 'edge'); np.pad(x, 2, 'wrap'); np.repeat(x, 2, 0); np.tile(x, 2); np.diff(x)
    np.gradient(x)[1]; np.meshgrid(x[0], y[0])[0]; np.triu(x + 1); np.isclose(x, y)
    np.cross(x[:, :3], y[:, :3]); np.angle(x * 1j); np.select([m], [x]); np.polyval([1, 2], x)
    np.flip(x + 1); np.moveaxis(x + 1, 0, 1); np.expand_dims(x + 1, 0)
    np.broadcast_to(x + 1, (2, 6, 8)); x[m]; x[[0, 2]]; x[:, [1, 0]]; x.ravel()[i]; x[i % 6, i % 8]
    x.take(i); x[np.tile(i % 6, 2)]; put(x, m, 0); put(x, m, y[m]); put(x, (slice(None), m[0]), 1)
    put(x, [0, 1], y[2:4]); put(x, 0, y[1]); x.cumsum(0); np.cumprod(i % 3, 1)
    np.vander(x.ravel(), 4)
    np.extract(m, x); np.place(x, m, y[m]) or x; np.putmask(x, m, y) or x
    x[:, np.tile(i[0], 9)]; np.divide(x, y, out=y, where=m[:1]); (x * 2) @ y[:1].T
"""


def put(array, key, value):
    array[key] = value
    return array


@pytest.mark.parametrize("line", [e.strip() for e in LINES.strip().replace("\n", ";").split(";")])
def test_it_is_recorded(line, tiny):
    def result_in(np):
        i = np.arange(48).reshape(6, 8)
        names = {"np": np, "put": put, "i": i, "x": i / 4, "y": i % 5 + 1.0, "m": i % 3 > 0}
        if np is not numpy:
            native.settle_everything()
        return eval(line, names)

    result_in(np)  # the first use of a loop checks it, and waits
    is_old_select = "select" in line and numpy.__version__.startswith("2.0.")
    assert native.is_pending(got := result_in(np)) or is_old_select
    expected = result_in(numpy)
    assert description(got)[:-1] == description(expected)[:-1]
    assert numpy.allclose(numpy.asarray(got), expected, rtol=1e-14, atol=0)


def test_casts_are_recorded_and_equal_numpys(tiny):
    for source, target in itertools.permutations("?bBhHiIlLfdFD", 2):
        if (source in "FD" and target not in "FD") or (source in "fd" and target in "IL"):
            continue
        plain = numpy.array(ODD * 3).astype(source)
        got = np.array(plain).astype(target)
        assert native.is_pending(got), (source, target)
        assert description(got) == description(plain.astype(target)), (source, target)


BATCHES = """
    np.sort(x, 0); np.sort(x.reshape(4, 5, 6)); np.argsort(x, kind='stable'); x.argsort(0)
    x.argmax(1); np.argmin(x.reshape(4, 5, 6), 0, keepdims=True); np.argmin(x.reshape(4, 5, 6), 1)
    np.searchsorted(t, x, side='right'); np.digitize(x, t); np.interp(x, t, t * t, left=-1.0)
"""


@pytest.mark.parametrize("line", [e.strip() for e in BATCHES.strip().replace("\n", ";").split(";")])
def test_the_workers_share_a_batch(line, tiny, tmp_path):
    def result_in(np):
        x = np.random.default_rng(0).normal(size=(12, 10))
        return eval(line, {"np": np, "x": x, "t": np.linspace(-1, 1, 7)})

    with sl.Runtime(2, 0, 0, trace=tmp_path / "run"):
        assert description(result_in(np)) == description(result_in(numpy))
    names = sl.trace.load(tmp_path / "run").tasks["name"].to_pylist()
    assert sum(f"{name}(" in line for name in names) >= 2


def test_a_fit_of_a_polynomial(tiny):
    x = np.linspace(0, 2, 200)
    assert numpy.allclose(np.polyfit(x, 3 * x**2 - x + 2, 2), [3, -1, 2], rtol=1e-12)
    with pytest.warns(np.exceptions.RankWarning):
        np.polyfit(x * 0 + 1, x, 2)
