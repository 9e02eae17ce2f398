import math
import random
import statistics

import numpy as np
import pytest

from starloom.models import Footprint, Model, Summary, model


def vector(n, dtype="|u1", **scalars):
    return Footprint((((n,), dtype),), tuple(scalars.items()))


def learned(cost, sizes):
    return Model({vector(n): Summary(10, cost(n)) for n in sizes})


def gemm(m, n, k, dtype="<f8"):
    shapes = (((m, k), dtype), ((k, n), dtype))
    return Footprint(shapes, (), (("mnk", m * n * k), ("mn", m * n)))


def test_size_counts_every_array():
    arrays = (((3, 4), "<f8"), ((), "<c16"), ((0, 9), "<f4"), ((2,), "<U5"))
    assert Footprint(arrays).size_bytes == 96 + 16 + 40
    assert Footprint.of_size(7).size_bytes == 7


def test_merging_keeps_a_tiny_deviation_of_a_huge_mean():
    samples = 1e9 + np.random.default_rng(0).normal(0, 1e-3, 3000)
    total = Summary(0, 0)
    for part in np.split(samples, [1, 2, 700, 701]):
        total = total.merge(Summary(len(part), part.mean(), part.var() * len(part)))
    assert total.count == 3000
    assert total.mean == pytest.approx(samples.mean(), abs=1e-6)
    assert total.std == pytest.approx(samples.std(), rel=1e-3)


def test_a_seen_footprint_answers_from_its_history():
    estimate = Model({vector(8): Summary(4, 2.0, 1.0)}).predict(vector(8))
    assert (estimate.mean, estimate.std, estimate.source) == (2.0, 0.5, "history")


@pytest.mark.parametrize("size", [300, 3000, 50_000, 10**7])
@pytest.mark.parametrize(
    ("cost", "source"),
    [(lambda n: 2e-9 * n**1.5, "power"), (lambda n: 1e-9 * n**1.2 + 5e-5, "power+constant")],
)
def test_each_regression_recovers_its_law(cost, source, size):
    estimate = learned(cost, [1000 * 4**i for i in range(6)]).predict(vector(size))
    assert estimate.source == source
    assert estimate.mean == pytest.approx(cost(size), rel=0.01)


def test_a_cache_cliff_spoils_only_its_own_gap():
    def cost(n):
        return n * (1e-9 if n < 3e5 else 6e-9)

    known = learned(cost, [2**i for i in range(12, 25, 2)])
    for size in (2**13, 2**17, 2**21, 2**23):
        estimate = known.predict(vector(size))
        assert estimate.source == "interpolation"
        assert estimate.mean == pytest.approx(cost(size), rel=0.01)
    across, beside = known.predict(vector(2**19)), known.predict(vector(2**13))
    assert across.std / across.mean > beside.std / beside.mean
    assert known.predict(vector(2**25)).mean == pytest.approx(cost(2**25), rel=0.25)


@pytest.mark.parametrize("count", [30, 2000])
def test_many_noisy_sizes_are_averaged(count):
    rng = random.Random(count)
    sizes = [round(10 ** rng.uniform(3, 7)) for _ in range(count)]
    known = learned(lambda n: n * rng.lognormvariate(0, 0.2), sizes)
    errors = [abs(known.predict(vector(n + 1)).mean / n - 1) for n in sizes]
    assert statistics.median(errors) < 0.06


def test_spread_grows_with_extrapolation():
    known = learned(lambda n: n * 1e-9, [1000, 2000, 4000])
    for sizes in ([3000, 5000, 50_000, 10**7], [1500, 900, 90, 1]):
        spreads = [e.std / e.mean for e in (known.predict(vector(n)) for n in sizes)]
        assert spreads == sorted(set(spreads))


@pytest.mark.parametrize("seen", [{1000: 1.0}, {1000: 1.1, 1001: 0.9}])
def test_one_size_gives_a_labelled_guess(seen):
    estimate = learned(seen.get, seen).predict(vector(4000))
    assert estimate.source == "proportional"
    assert estimate.mean == pytest.approx(4, rel=0.01)
    assert estimate.std > 2


def test_named_terms_tell_shapes_of_one_size_apart():
    def cost(m, n, k):
        return 1e-5 + 1e-10 * m * n * k + 3e-9 * m * n

    shapes = [(10, 10, 10), (500, 20, 30), (40, 600, 300), (200, 200, 200), (900, 900, 4)]
    known = Model({gemm(*shape): Summary(5, cost(*shape)) for shape in shapes})
    for shape in [(1000, 1000, 10), (10, 10, 1000)]:
        estimate = known.predict(gemm(*shape))
        assert estimate.source == "terms"
        assert estimate.mean == pytest.approx(cost(*shape))
    assert known.predict(gemm(9, 9, 9, "<f4")) is None


def test_terms_that_the_entries_do_not_determine_give_way_to_size():
    known = Model({gemm(n, n, 8): Summary(5, n * n * 1e-8) for n in (10, 20, 40, 80)})
    assert known.predict(gemm(30, 30, 8)).source == "terms"
    assert known.predict(gemm(30, 30, 9)).source == "power"


def test_terms_span_named_scalars():
    def call(steps):
        return Footprint((), (("steps", steps),), (("steps", steps),))

    known = Model({call(steps): Summary(3, 1 + 2 * steps) for steps in (1, 2, 5)})
    assert known.predict(call(50)).mean == pytest.approx(101)


def test_no_regression_across_dtypes_or_scalars():
    known = learned(float, [10, 100])
    known.set(vector(10, steps=1), Summary(1, 7.0))
    assert known.predict(vector(50, "<f8")) is None
    assert known.predict(vector(10, steps=2)) is None
    assert known.predict(vector(20, steps=1)).mean == pytest.approx(14)
    assert known.predict(vector(50)).mean == pytest.approx(50)


def test_sizes_and_shapes_answer_each_other():
    assert Model({Footprint.of_size(80): Summary(1, 3.0)}).predict(vector(10, "<f8")).mean == 3
    known = Model({vector(10, "<f8"): Summary(1, 3.0), vector(10, "<f4"): Summary(1, 1.0)})
    assert [known.predict(Footprint.of_size(n)).mean for n in (80, 40)] == [3, 1]
    other_shape = known.predict(Footprint((((2, 5), "<f8"),)))
    assert (other_shape.mean, other_shape.source) == (3, "same size")
    assert other_shape.std > 0


def test_predictions_follow_what_is_set():
    known = learned(float, [100 * i for i in range(1, 40)])
    assert known.predict(vector(150)).mean == pytest.approx(150)
    for size in (100, 200):
        known.set(vector(size), Summary(1, 10.0 * size))
    assert known.predict(vector(150)).mean == pytest.approx(1500)


def test_ever_new_footprints_are_not_refitted_each_time(monkeypatch):
    fits, real = [], model.SizeCurve
    monkeypatch.setattr(model, "SizeCurve", lambda sizes: fits.append(1) or real(sizes))
    known = Model()
    for size in range(1, 3000):
        known.set(vector(size), Summary(1, float(size)))
        assert known.predict(vector(size + 1)).mean == pytest.approx(size + 1)
    assert len(fits) < 100


@pytest.mark.parametrize("bad", [(0, 1.0), (1, math.nan), (1, -1.0), (1, 1.0, math.inf)])
def test_an_unusable_summary_is_ignored(bad):
    assert Model({vector(1): Summary(*bad)}).predict(vector(1)) is None


def test_zeros_and_extremes_never_give_nan_or_a_negative():
    rng = random.Random(1)
    sizes, costs = [0, 0, 1, 2, 3, 1000, 1001, 10**9, 2**60], [0, 0, 1e-12, 1e-6, 1, 1e6]

    def call():
        terms = tuple((name, rng.choice([0, 1, -3, 1e18, math.nan])) for name in names)
        return Footprint(vector(rng.choice(sizes)).arrays, (), terms)

    answered = 0
    for _ in range(800):
        names = rng.choice(["", "", "a", "ab"])
        seen = {call(): Summary(2, rng.choice(costs), rng.choice(costs)) for _ in range(9)}
        known = Model(dict(list(seen.items())[: rng.randint(1, 9)]))
        for estimate in filter(None, [known.predict(call()) for _ in range(6)]):
            answered += 1
            assert 0 <= estimate.mean < math.inf
            assert 0 <= estimate.std < math.inf
    assert answered > 4000


def test_other_numbers_of_cores_give_a_cautious_guess_and_pollute_nothing():
    one = Footprint((((8,), "<f8"),), terms=(("n", 8.0),))
    model = Model({one.on_cores(4): Summary(3, 1.0)})
    assert model.predict(one.on_cores(4)).source == "history"
    guesses = [model.predict(one.on_cores(cores)) for cores in (1, 2, 8)]
    assert [(each.mean, each.source) for each in guesses] == [(n, "other cores") for n in (4, 2, 1)]
    model.set(one, Summary(3, 3.0))
    larger = Footprint((((16,), "<f8"),), terms=(("n", 16.0),))
    assert [model.predict(larger.on_cores(n)).mean for n in (1, 4)] == pytest.approx([6, 2])
