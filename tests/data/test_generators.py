"""Tasks draw the numbers that the sequential program draws."""

# ruff: noqa: NPY002

import copy
import random
import threading
import weakref
from functools import partial
from random import gauss
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from data.sequential import are_ordered, each, sequential
from numpy.random import standard_normal

import starloom as sl

SOURCES = each(
    generator=lambda: np.random.default_rng(1),
    philox=lambda: np.random.Generator(np.random.Philox(1)),
    legacy=lambda: np.random.RandomState(1),
    python=lambda: random.Random(1),
)


class Walker:
    def __init__(self, source):
        self.source = source

    def move(self):
        return self.source.random()


@pytest.mark.parametrize("make", SOURCES)
@sequential(may_block=True)
def test_a_shared_generator_wherever_it_stands(run, make):
    source, call = make(), run.task(lambda function: function())
    calls = [
        partial(run.task(lambda source: source.random()), source),
        partial(run.task(lambda options: options["rng"][0].random()), {"rng": [source]}),
        partial(run.task(lambda walker: walker.move()), Walker(source)),
        partial(call, Walker(source).move),
        partial(call, source.random),
        run.task(source.random),
        run.task(lambda: source.random()),
        run.task(lambda source=source: source.random()),
    ]
    return [each() for each in calls * 2]


@sequential
def test_generators_that_share_a_bit_generator(run):
    bits, draw = np.random.MT19937(1), run.task(lambda source: source.random())
    sources = np.random.Generator(bits), np.random.RandomState(bits), np.random.Generator(bits)
    return [*map(draw, sources), run.task(lambda bits: bits.random_raw())(bits)]


@sequential
def test_spawning_in_tasks(run):
    source, seeds = np.random.default_rng(1), np.random.SeedSequence(1)
    child = run.task(lambda source: np.random.default_rng(source.spawn(1)[0]).random())
    return [child(each) for each in (source, seeds) * 2]


def test_spawned_generators_are_independent():
    first, second = np.random.default_rng(1).spawn(2)
    assert not are_ordered(first, second, sl.In, sl.In)
    assert are_ordered(first, first, sl.In, sl.In)


def imports_numpy():
    import numpy.random as source

    return source.rand()


def imports_a_function():
    from random import random

    return random()


def through_an_alias():
    source = np.random
    return source.rand()


def shuffled():
    items = list(range(20))
    random.shuffle(items)
    return items


NORMAL = scipy.stats.norm(1, 2)
DRAWS = each(
    numpy=lambda: np.random.rand(),
    numpy_function=lambda: standard_normal(),
    numpy_itself=np.random.rand,
    numpy_sample=lambda: np.random.sample(),
    numpy_import=imports_numpy,
    numpy_alias=through_an_alias,
    numpy_by_name=lambda: getattr(np.random, "rand")(),  # noqa: B009
    numpy_default=lambda source=np.random: source.rand(),
    numpy_in_an_object=Walker(np.random).move,
    python=lambda: random.random(),
    python_function=lambda: gauss(0, 1),
    python_itself=random.random,
    python_import=imports_a_function,
    python_shuffle=shuffled,
    scipy=lambda: scipy.stats.norm.rvs(),
    scipy_frozen=lambda: NORMAL.rvs(),
    scipy_itself=NORMAL.rvs,
    scipy_multivariate=lambda: scipy.stats.multivariate_normal([0, 0]).rvs(),
    scipy_sparse=lambda: scipy.sparse.random(3, 3, 0.5),
    scipy_density=lambda: scipy.stats.gaussian_kde([1, 2, 4]).resample(2),
)


def seed_all(seed):
    np.random.seed(seed)
    random.seed(seed)


@pytest.mark.parametrize("draw", DRAWS)
@sequential
def test_the_global_generators(run, draw):
    both = run.task(lambda: (np.random.rand(), random.random()))
    run.task(seed_all)(1)
    return [(run.task(draw)(), both()) for _ in range(2)]


@pytest.mark.parametrize("draw", DRAWS[:2] + DRAWS[9:11])
@sequential(may_block=True)
def test_reseeding_between_calls(run, draw):
    seen = []
    for seed in range(3):
        seed_all(seed)
        seen.append(run.task(draw)())
    return seen


@pytest.mark.parametrize("make", SOURCES)
@sequential(may_block=True)
def test_the_program_draws_between_calls(run, make):
    source, draw = make(), run.task(lambda source: source.random())
    return [(draw(source), source.random()) for _ in range(3)]


class Particle:
    def __init__(self, source):
        self.position = source.random()


def draw_from(source):
    return source.random()


@pytest.mark.parametrize(
    "way",
    ["helper", "method", "class", "attribute", "item", "bound", "scipy", "state", "copy", "spawn"],
)
@sequential(may_block=True)
def test_the_program_draws_in_a_roundabout_way(run, way):
    def by_helper(source):
        return [(draw(source), draw_from(source)) for _ in range(3)]

    def by_method(source):
        walker = Walker(source)
        return [(draw(walker.source), walker.move()) for _ in range(3)]

    def by_attribute(source):
        model = SimpleNamespace(source=source)
        return [(draw(model.source), model.source.random()) for _ in range(3)]

    def by_item(source):
        sources = {"noise": source}
        return [(draw(sources["noise"]), sources["noise"].random()) for _ in range(3)]

    def by_bound(source):
        uniform = source.uniform
        return [(draw(source), uniform()) for _ in range(3)]

    def by_scipy(source):
        return [(draw(source), NORMAL.rvs(random_state=source)) for _ in range(3)]

    def by_state(source):
        return [(draw(source), source.bit_generator.state) for _ in range(3)]

    def by_class(source):
        return [(draw(source), Particle(source).position) for _ in range(3)]

    def by_copy(source):
        return [(draw(source), copy.deepcopy(source).random()) for _ in range(3)]

    def by_spawn(source):
        child = run.task(lambda source: source.spawn(1)[0].random())
        return [(child(source), source.spawn(1)[0].random()) for _ in range(3)]

    draw = run.task(draw_from)
    return locals()[f"by_{way}"](np.random.default_rng(1))


@sequential
def test_a_distribution_with_a_generator_of_its_own(run):
    source, normal = np.random.default_rng(1), scipy.stats.norm()
    normal.random_state = source
    draw = run.task(lambda distribution: distribution.rvs())
    return [draw(normal), run.task(draw_from)(source), draw(normal)]


@sequential
def test_a_quasi_random_sequence(run):
    sequence = scipy.stats.qmc.Halton(2, seed=1)
    return [run.task(lambda sequence: sequence.random(2))(sequence) for _ in range(3)]


@sequential
def test_a_generator_that_a_task_returns(run):
    source = run.task(lambda: np.random.default_rng(1))()
    return [run.task(draw_from)(source) for _ in range(3)]


@sequential
def test_a_subclass_of_pythons_generator(run):
    class Counting(random.Random):
        draws = 0

        def random(self):
            self.draws += 1
            return super().random() + self.draws

    source = Counting(1)
    return [run.task(draw_from)(source) for _ in range(3)]


def test_tasks_that_seed_their_own_generators_run_together(rt):
    barrier = threading.Barrier(2)

    @sl.task
    def draw(seed):
        barrier.wait(20)
        source = np.random.default_rng(seed)
        return source.random(), random.Random(seed).random(), NORMAL.rvs(random_state=source)

    first, second = draw(1), draw(1)
    assert first.result() == second.result()


@sequential
def test_calls_on_spawned_generators_do_not_wait(run):
    parent, draw = np.random.default_rng(1), run.task(draw_from)
    seen = [parent.random(), draw_from(parent)]
    for child in parent.spawn(3):
        seen.append(draw(child))
    return seen


def test_looking_at_the_caller_keeps_no_array_alive(rt):
    def program():
        x = np.zeros(1)
        reference = weakref.ref(x)
        sl.task(draw_from)(np.random.default_rng())
        del x
        return reference()

    assert program() is None
