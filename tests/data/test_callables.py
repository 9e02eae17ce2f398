"""Partials, bound methods and callable objects, as bodies and as arguments."""

import functools
import operator
from functools import partial

import numpy as np
import pytest
from data.sequential import each, sequential, step

import starloom as sl


def axpy(a, x: sl.In, y: sl.InOut):
    y *= 2
    y += a * x


class Solver:
    def __init__(self, x):
        self.x, self.count = x, 0

    def advance(self: sl.InOut, k=1):
        step(self.x, k)
        self.count += 1

    def undeclared(self, k=1):
        self.x *= 2
        self.x += k

    def total(self):
        return self.x.sum()

    def into(self, out: sl.InOut, k=1):
        step(out, k)

    __call__ = advance
    by_three = functools.partialmethod(advance, 3)


def all_of(*arrays: sl.InOut, **named: sl.InOut):
    for array in (*arrays, *named.values()):
        step(array)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


WRITERS = each(
    positional=lambda x: partial(step, x),
    keyword=lambda x: partial(axpy, 2, np.ones(3, int), y=x),
    nested=lambda x: partial(partial(axpy, 2, np.ones(3, int)), x),
    star=lambda x: partial(all_of, x),
    stars=lambda x: partial(all_of, named=x),
    decorated=lambda x: partial(decorated(step), x),
    method=lambda x: Solver(x).advance,
    method_with_no_mode=lambda x: Solver(x).undeclared,
    partial_of_a_method=lambda x: partial(Solver(None).into, x),
    partialmethod=lambda x: Solver(x).by_three,
    callable_object=Solver,
    partial_of_a_callable_object=lambda x: partial(Solver(x), 4),
    method_of_an_array=lambda x: partial(x.fill, 3),
    ufunc_with_out=lambda x: partial(np.multiply, x, 3, out=x),
)


def between_steps(run, x, call):
    seen = []
    for k in range(2):
        run.task(step)(x, k)
        seen += [call(), run.task(np.copy)(x)]
    return seen[1::2], x


@pytest.mark.parametrize("make", WRITERS)
@sequential
def test_a_body_has_the_modes_of_the_function_inside(run, make):
    x = np.arange(3)
    return between_steps(run, x, run.task(make(x)))


@pytest.mark.parametrize("make", [case for case in WRITERS if case.id != "callable_object"])
@sequential
def test_an_argument_has_the_modes_of_the_function_inside(run, make):
    x, call = np.arange(3), run.task(lambda function: function())
    function = make(x)
    return between_steps(run, x, lambda: call(function))


@sequential
def test_a_partial_of_a_task(run):
    x, call = np.arange(3), run.task(lambda function: type(function()))
    function = partial(run.task(step), x)
    return between_steps(run, x, lambda: call(function))


@sequential
def test_the_open_parameters_of_a_partial_keep_their_modes(run):
    x, y = np.arange(3), np.ones(3, int)
    update = run.task(partial(axpy, 2, x))
    return between_steps(run, x, lambda: update(y)), y


@pytest.mark.parametrize(
    "make",
    each(
        partial=lambda x: partial(np.sum, x),
        keyword=lambda x: partial(np.sum, a=x),
        method=lambda x: Solver(x).total,
        built_in_method=lambda x: x.sum,
        method_wrapper=lambda x: partial(x.__mul__, 2),
        closure=lambda x: lambda: x.sum(),
        default=lambda x: lambda x=x: x.sum(),
        keyword_default=lambda x: lambda *, x=x: x.sum(),
        decorated=lambda x: decorated(lambda: x.sum()),
        cached=lambda x: functools.lru_cache(0)(lambda: x.sum()),
        vectorized=lambda x: partial(np.vectorize(lambda i: x[i]), [0, 2]),
        single_dispatch=lambda x: partial(functools.singledispatch(lambda i: x[i]), 1),
        method_caller=lambda x: partial(operator.methodcaller("dot", x), np.ones(3)),
        item_getter=lambda x: partial(operator.itemgetter(x), np.arange(1000)),
    ),
)
@pytest.mark.parametrize("as_body", [True, False], ids=["body", "argument"])
@sequential
def test_a_callable_that_reads(run, make, as_body):
    x, seen = np.arange(3), []
    call = run.task(make(x)) if as_body else partial(run.task(lambda f: f()), make(x))
    for k in range(3):
        run.task(step)(x, k)
        seen.append(call())
    return seen


@sequential
def test_a_partial_has_its_plain_values_as_at_the_call(run):
    options, seen = {"scale": 0}, []
    scale = run.task(partial(lambda options, x: options["scale"] * x, options))
    for options["scale"] in range(3):
        seen.append(scale(2))
    return seen


@sequential
def test_a_partial_keeps_its_attributes(run):
    named = functools.update_wrapper(partial(axpy, 1, np.ones(2)), axpy)
    return run.task(lambda function: function.__name__)(named)


@sequential
def test_a_method_that_writes_self_keeps_its_plain_changes(run):
    solver = Solver(np.arange(3))
    advance, count = run.task(solver.advance), run.task(lambda solver: solver.count)
    return [(advance(k), count(solver)) for k in range(3)], vars(solver)


@sequential
def test_class_methods_and_static_methods(run):
    class Grid:
        weights = np.arange(3)

        @classmethod
        def weigh(cls, x):
            return cls.weights @ x

        @staticmethod
        def weigh_again(x):
            return Grid.weights @ x

    seen = []
    for k in range(2):
        run.task(step)(Grid.weights, k)
        seen += [run.task(each)(np.ones(3)) for each in (Grid.weigh, Grid.weigh_again)]
    return seen


@sequential
def test_a_method_of_a_list_as_a_callback(run):
    log, call = [], run.task(lambda function, value: function(value))
    for k in range(4):
        call(log.append, k)
    return log
