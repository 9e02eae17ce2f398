"""The workers share a histogram with equal bins, and give NumPy's counts and bits."""

import numpy
import pytest
from arrays.random_programs import description

import starloom as sl
import starloom.numpy as np

SIZE = 300_001


def values(kind):
    rng = numpy.random.default_rng(0)
    near_edges = numpy.linspace(0.1, 0.8, 8)[rng.integers(0, 8, SIZE)]
    return {
        "normal": rng.normal(size=SIZE),
        "at edges": near_edges + rng.integers(-2, 3, SIZE) * numpy.spacing(near_edges),
        "narrow": 1e9 + rng.random(SIZE) * 1e-4,
        "subnormal": rng.random(SIZE) * 1e-305,
        "equal": numpy.full(SIZE, 3.0),
        "odd": rng.choice([0.5, 0.1, 0.8, -0.0, numpy.nan, numpy.inf, -numpy.inf], SIZE),
    }[kind]


@pytest.mark.parametrize("kind", ["normal", "at edges", "narrow", "subnormal", "equal", "odd"])
def test_it_equals_numpys(kind, quiet):
    plain, weights = values(kind), values("normal")[::-1].copy()
    for options in (
        "",
        "7, (0.1, 0.8)",
        "100, weights=w",
        "7, (0, 1), True, w",
        "3, (1, 0)",
        "3, (np.array(0.0), np.array(1.0))",
        "[0, 0.3, 2]",
    ):
        outcomes = []
        for module in (np, numpy):
            names = {"np": module, "x": module.array(plain) * 1, "w": module.array(weights)}
            try:
                outcomes.append([*map(description, eval(f"np.histogram(x, {options})", names))])
            except ValueError as error:
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1], options


def test_the_workers_share_it(quiet, tmp_path):
    with sl.Runtime(2, 0, 0, trace=tmp_path / "run"):
        counts, _ = np.histogram(np.arange(600_000.0).reshape(-1, 3), 4)
    assert counts.tolist() == [150_000] * 4
    assert sl.trace.load(tmp_path / "run").tasks["name"].to_pylist().count("histogram") >= 2
