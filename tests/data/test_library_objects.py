"""Objects of real libraries work as arguments and as variables, with no false refusal."""

import argparse
import configparser
import datetime
import decimal
import enum
import fractions
import functools
import logging
import pathlib
import re
import string
import struct

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.optimize
import scipy.signal
import scipy.sparse.linalg
import scipy.spatial
import scipy.stats
from data.sequential import each, interleave, sequential, step
from outside import module

import starloom as sl

X = np.linspace(0, 1, 6)
POINTS = np.random.default_rng(0).random((9, 2))
SPARSE = scipy.sparse.csc_array(np.eye(6) + np.eye(6, k=1))
Colour = enum.Flag("Colour", ["RED", "GREEN"])
ip = scipy.interpolate


def parser():
    made = configparser.ConfigParser()
    made.read_string("[run]\nsteps = 3")
    return made


def at_half(function):
    return function(0.5)


def at_a_point(function):
    return function([[0.5, 0.5]])


OBJECTS = each(
    namespace=(lambda: argparse.Namespace(n=3), lambda x: x.n),
    argument_parser=(argparse.ArgumentParser, lambda x: vars(x.parse_args([]))),
    config=(parser, lambda x: x["run"].getint("steps")),
    logger=(lambda: logging.getLogger("solver"), lambda x: x.debug("step") or x.name),
    flag=(lambda: Colour.RED, lambda x: (x is Colour.RED, x | Colour.GREEN)),
    path=(lambda: pathlib.Path("a/b.npy"), lambda x: (str(x), x.parent, x.parts, hash(x))),
    pattern=(lambda: re.compile("a+"), lambda x: x.findall("baab")),
    date=(lambda: datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), str),
    decimal_context=(decimal.Context, lambda x: x.divide(1, 3)),
    fraction=(lambda: fractions.Fraction(1, 3), lambda x: x + 1),
    template=(lambda: string.Template("$a"), lambda x: x.substitute(a=1)),
    structure=(lambda: struct.Struct("i"), lambda x: x.pack(1)),
    cache=(lambda: functools.cache(lambda x: x + 1), at_half),
    dtype=(lambda: np.dtype([("a", "f4")]), lambda x: x.itemsize),
    float_limits=(lambda: np.finfo("f4"), lambda x: (x.tiny, x.eps, str(x))),
    polynomial=(lambda: np.polynomial.Chebyshev([1, 2]), lambda x: x.deriv()(0.5)),
    poly1d=(lambda: np.poly1d([1, 2]), at_half),
    vectorized=(lambda: np.vectorize(lambda x: x + 1), at_half),
    masked_constant=(lambda: np.ma.masked, lambda x: x is np.ma.masked),
    interp1d=(lambda: ip.interp1d(X, X**2), at_half),
    cubic=(lambda: ip.CubicSpline(X, X**2), lambda x: (x(0.5), x.integrate(0, 1), x.roots())),
    b_spline=(lambda: ip.make_interp_spline(X, X**2), lambda x: (x(0.5), x.integrate(0, 1))),
    smoothing=(lambda: ip.UnivariateSpline(X, X**2), at_half),
    barycentric=(lambda: ip.BarycentricInterpolator(X, X**2, wi=X + 1), at_half),
    bivariate=(lambda: ip.RectBivariateSpline(X, X, np.outer(X, X)), lambda x: x(0.5, 0.5)),
    grid=(lambda: ip.RegularGridInterpolator((X, X), np.outer(X, X)), at_a_point),
    radial=(lambda: ip.RBFInterpolator(POINTS, POINTS[:, 0]), at_a_point),
    scattered=(lambda: ip.LinearNDInterpolator(POINTS, POINTS[:, 0]), at_a_point),
    clough=(lambda: ip.CloughTocher2DInterpolator(POINTS, POINTS[:, 0]), at_a_point),
    nearest=(lambda: ip.NearestNDInterpolator(POINTS, POINTS[:, 0]), at_a_point),
    kd_tree=(lambda: scipy.spatial.KDTree(POINTS), lambda x: (x.query([0, 0]), x.tree.children)),
    c_kd_tree=(lambda: scipy.spatial.cKDTree(POINTS), lambda x: x.query_ball_point([0, 0], 1)),
    delaunay=(lambda: scipy.spatial.Delaunay(POINTS), lambda x: x.find_simplex(POINTS / 2)),
    hull=(lambda: scipy.spatial.ConvexHull(POINTS), lambda x: x.vertices),
    rotation=(lambda: scipy.spatial.transform.Rotation.random(2, 1), lambda x: x.apply([1, 2, 3])),
    lu=(lambda: scipy.sparse.linalg.splu(SPARSE), lambda x: (x.solve(X), x.L)),
    operator=(lambda: scipy.sparse.linalg.aslinearoperator(SPARSE), lambda x: (x @ X, x.H @ X)),
    normal=(lambda: scipy.stats.norm(1, 2), lambda x: (x.pdf(X), x.mean(), x.ppf(0.3))),
    family=(lambda: scipy.stats.gamma, lambda x: x.cdf(X, 2)),
    multivariate=(lambda: scipy.stats.multivariate_normal([0, 0]), lambda x: x.pdf(POINTS)),
    density=(lambda: scipy.stats.gaussian_kde(X), at_half),
    result=(lambda: scipy.optimize.minimize(np.sum, [1], bounds=[(0, 1)]), lambda x: x.x),
    regression=(lambda: scipy.stats.linregress(X, X**2), lambda x: x.intercept_stderr),
    solution=(
        lambda: scipy.integrate.solve_ivp(lambda t, y: -y, (0, 1), [1], dense_output=True),
        lambda x: x.sol(0.5),
    ),
    system=(lambda: scipy.signal.lti([1], [1, 1]), lambda x: x.step(T=X)[1]),
    transform=(lambda: scipy.signal.ShortTimeFFT(np.ones(2), 1, 1), lambda x: x.istft(x.stft(X))),
)


class User:
    def use(self, use):
        return use(SHARED)


def used_everywhere(run, make, use):
    global SHARED
    argument, variable, SHARED = make(), make(), make()
    calls = [
        functools.partial(run.task(lambda x: use(x)), argument),
        run.task(lambda: use(variable)),
        run.task(lambda: User().use(use)),
    ]
    return [call() for call in calls * 2]


@pytest.mark.parametrize(("make", "use"), OBJECTS)
@sequential
def test_reading_an_object(run, make, use):
    return used_everywhere(run, make, use)


@pytest.mark.parametrize(
    ("make", "use"),
    each(
        grid=(lambda x: ip.RegularGridInterpolator((X,), x), lambda x: x([0.5])),
        spline=(lambda x: ip.BSpline(np.arange(8.0), x, 1), lambda x: x(2.5)),
        tree=(lambda x: scipy.spatial.KDTree(x[:, None]), lambda x: x.data.sum()),
        c_tree=(lambda x: scipy.spatial.cKDTree(x[:, None]), lambda x: x.data.sum()),
        normal=(scipy.stats.norm, lambda x: x.mean()),
        operator=(
            lambda x: scipy.sparse.linalg.LinearOperator((6, 6), lambda v: x * v, dtype=float),
            lambda x: x @ X,
        ),
    ),
)
@sequential
def test_an_object_is_ordered_with_the_array_that_it_keeps(run, make, use):
    x = X.copy()
    return interleave(run, x, make(x), use, writes=False)


@pytest.mark.thorough
@sequential
def test_numba_functions(run):
    numba = module("numba")
    total, x = numba.njit(lambda x: x.sum()), np.arange(3.0)
    in_place, items = numba.njit(lambda x: x.fill(x.sum())), numba.typed.List([x])
    fill = run.task(lambda x: in_place(x), modes={"x": sl.InOut})
    seen = [(fill(x), run.task(total)(x), run.task(lambda: total(x))()) for _ in range(2)]
    return seen, interleave(run, x, items, lambda items: items[0])


@pytest.mark.thorough
@sequential(or_refuses="victim")
def test_an_undeclared_write_in_numba(run):
    fill, x = module("numba").njit("void(f8[:])")(lambda x: x.fill(x.sum())), np.arange(3.0)
    run.task(lambda victim: fill(victim))(x)
    return x


@pytest.mark.thorough
@sequential(may_block=True)
def test_training_and_evaluating_a_pytorch_model(run):
    torch = module("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    optimizer, x = torch.optim.Adam(model.parameters(), 0.1), torch.ones(4, 2)

    @run.task
    def train(model: sl.InOut, optimizer: sl.InOut):
        optimizer.zero_grad()
        model(x + torch.randn(4, 2)).square().sum().backward()
        optimizer.step()

    by_argument = run.task(lambda model: model(x).tolist())
    by_closure = run.task(lambda: model(x).tolist())
    return [(train(model, optimizer), by_argument(model), by_closure()) for _ in range(3)]


@pytest.mark.thorough
@pytest.mark.parametrize("layer", ["Dropout", "Linear"])
@sequential
def test_pytorch_layers_that_draw(run, layer):
    torch, dropout = module("torch"), module("torch").nn.Dropout()
    x = torch.ones(20)
    draw = {
        "Dropout": lambda: dropout(x).tolist(),
        "Linear": lambda: torch.nn.Linear(2, 2).weight.tolist(),
    }[layer]
    run.task(lambda: bool(torch.manual_seed(1)))()
    return [run.task(draw)() for _ in range(3)]


@pytest.mark.thorough
@sequential
def test_a_tensor_in_an_object_is_ordered_with_its_array(run):
    x = np.arange(3)
    holder = argparse.Namespace(tensor=module("torch").from_numpy(x))
    run.task(step)(x)
    return interleave(run, x, holder, lambda holder: holder.tensor.numpy())
