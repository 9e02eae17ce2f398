"""Each operation and type that the generator knows, against NumPy. On CUDA, NVRTC compiles them."""

import itertools
import re
import warnings
from contextlib import suppress
from unittest import mock

import numpy
import pytest
from arrays.on_devices import forced, late_warnings, launches
from arrays.random_programs import bits, tiny_tiles
from device_tasks import require
from numpy._core import umath
from support import STRESS

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.arrays import device_times
from starloom.devices.kernels import operations, source

pytestmark = pytest.mark.thorough

ULPS = 8  # as in docs/arrays-on-devices.md
CODES = "?bBhHiIlLfdFD"
# PoCL takes seconds for each, and the two languages share all but their headings.
CASES = [("cuda", code) for code in CODES] + [("opencl", c) for c in (CODES if STRESS > 1 else "h")]


def samples(code):
    dtype, rng = numpy.dtype(code), numpy.random.default_rng(0)
    if dtype.kind == "b":
        return numpy.array([False, True] * 3)
    if dtype.kind in "iu":
        low, high = numpy.iinfo(dtype).min, numpy.iinfo(dtype).max
        edges = [low, low + 1, high, high - 1, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65]
        edges += [-1, -2, -3, -7] if low else []
        return numpy.concatenate([numpy.array(edges, dtype), rng.integers(low, high, 9, dtype)])
    info = numpy.finfo(dtype)
    edges = [0.0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 100, 300.7, 70000, 2.0**31, 2.0**63, numpy.inf]
    edges += [info.max, info.tiny, info.smallest_subnormal, *10.0 ** rng.uniform(-3, 3, 12)]
    real = numpy.array([*edges, *(-each for each in edges), numpy.nan], info.dtype)
    if dtype.kind == "f":
        return real
    parts = [0.0, -0.0, 1, -2.5, 0.1, 1e5], [0.0, 1, -0.3, 7, 1e-5]
    odd = [complex(numpy.inf, 1), complex(numpy.nan, numpy.nan)]
    return numpy.array([*itertools.starmap(complex, itertools.product(*parts)), *odd], dtype)


def expressions(code):
    """With whether each must give NumPy's bits."""
    kind = numpy.dtype(code).kind
    rounded = operations.ROUNDED.get(kind, {})
    for name in [*operations.EXACT[kind], *rounded, "divmod"]:
        ufunc = getattr(umath, name)
        if not any(types.startswith(f"{code * ufunc.nin}->") for types in ufunc.types):
            continue
        if name == "divmod":
            yield from ((f"np.divmod(a, b)[{i}]", True) for i in range(2))
        elif name == "clip":
            yield "clip(a, b, c)", True
            yield "clip(a, a.dtype.type(0), a.dtype.type(1))", True
        elif name == "power" and kind == "i":
            yield "np.power(a, 13)", True
        else:
            yield f"np.{name}({', '.join('ab'[: ufunc.nin])})", name not in rounded
    if kind == "f":
        yield "np.power(a, 0.5)", False
    yield "np.where(a != b, a, c)", True
    for other in CODES:
        if other in "FD" or (kind != "c" and not (kind == "f" and other in "IL")):
            yield f"a.astype({other!r})", True


def mixed_expressions():
    """Each pair of types, and each type with Python's scalars."""
    real = CODES[:-2]
    for a, b in itertools.combinations(range(len(real)), 2):
        yield f"x{a} {'+-*'[(a + b) % 3]} x{b}[::-1]"
        yield f"x{a}[::-1] < x{b}"
        yield f"np.{('floor_divide', 'remainder', 'maximum', 'divide')[(a + b) % 4]}(x{b}, x{a})"
        if b < 9:
            with suppress(TypeError):  # uint64 and a signed type have no common one
                numpy.left_shift.resolve_dtypes((numpy.dtype(real[a]), numpy.dtype(real[b]), None))
                yield f"x{a} {'<<' if a % 2 else '>>'} x{b}[::-1]"
    for at in range(len(CODES)):
        yield from (f"x{at} + {scalar}" for scalar in ("True", "3", "0.1", "1j"))
    for at in range(len(real)):
        yield from (f"x{at} {rest}" for rest in ("// 0", "% 7", "/ 0", "> -1", "== 300", "< 1e40"))
    for at, code in itertools.product((9, 10), "ILe"):  # these casts stay on the CPUs
        yield f"x{at}.astype({code!r})"


def assert_near(got, expected, text):
    assert (numpy.isnan(got) == numpy.isnan(expected)).all(), text
    is_finite = numpy.isfinite(expected)
    assert bits(got[~is_finite]) == bits(expected[~is_finite]), text
    got, expected = got[is_finite], expected[is_finite]
    unit = numpy.maximum(
        abs(expected) * numpy.finfo(got.dtype).eps, numpy.finfo(got.dtype).smallest_subnormal
    )
    if got.dtype.kind == "f":
        unit = abs(expected) - numpy.nextafter(abs(expected), -1)
    assert (abs(got - expected) <= ULPS * unit).all(), text


def evaluate(module, texts, inputs):
    names = {
        "np": module,
        "clip": umath.clip,
        **{name: module.array(each) for name, each in inputs.items()},
    }
    with late_warnings() as shown:
        results = [eval(compile(text, text.partition("[")[0], "eval"), names) for text in texts]
        sl.wait()
    return results, {(file, text) for text, file, _ in shown}


@pytest.mark.parametrize(("kind", "code"), CASES)
def test_every_operation_gives_numpys_values_and_warnings(kind, code):
    require(kind)
    a, b = (each.ravel() for each in numpy.meshgrid(samples(code), samples(code)))
    inputs = {"a": a, "b": b, "c": numpy.roll(a, 7)}
    is_exact = dict(expressions(code))
    expected, expected_warnings = evaluate(numpy, is_exact, inputs)
    evaluate(np, is_exact, inputs)  # each loop is checked at its first use, by a kernel of its own
    device_times.notes.clear()
    with tiny_tiles(block=64, tile=1024, window=1024), forced(kind):
        got, got_warnings = evaluate(np, is_exact, inputs)
        assert not device_times.notes
        on_host = [
            text for text, each in zip(is_exact, got, strict=True) if not native.is_pending(each)
        ]
        assert not on_host
    for text, ours, plain in zip(is_exact, map(numpy.asarray, got), expected, strict=True):
        assert ours.dtype == plain.dtype, text
        if is_exact[text]:
            assert bits(ours) == bits(plain), text
        else:
            with numpy.errstate(all="ignore"):
                assert_near(ours, plain, text)
    assert got_warnings == expected_warnings


@pytest.mark.parametrize("kind", ["cuda", "opencl"][:STRESS])
def test_types_are_promoted_as_in_numpy(kind):
    require(kind)
    inputs = {f"x{at}": numpy.resize(samples(code), 59 * 31) for at, code in enumerate(CODES)}
    texts = list(mixed_expressions())
    expected, _ = evaluate(numpy, texts, inputs)
    with tiny_tiles(block=64, tile=1024, window=1024):
        _, on_cpus_warnings = evaluate(np, texts, inputs)
    # One operation that the device lacks keeps its whole kernel on the CPUs.
    lacking = [t for t in texts if re.search(r"astype|x[1357]\[::-1] < x8", t)]
    others = [t for t in texts if t not in lacking]
    got, got_warnings = {}, set()
    with tiny_tiles(block=64, tile=1024, window=1024), forced(kind):
        for some in [lacking, *(others[at : at + 40] for at in range(0, len(others), 40))]:
            results, shown = evaluate(np, some, inputs)
            got |= zip(some, results, strict=True)
            got_warnings |= shown
        assert sum(map(native.is_pending, got.values())) > 0.9 * len(others)
    for text, plain in zip(texts, expected, strict=True):
        assert (got[text].dtype, bits(got[text])) == (plain.dtype, bits(plain)), text
    assert got_warnings == on_cpus_warnings


@pytest.mark.parametrize(
    ("kind", "codes"), [("cuda", CODES[:7]), ("cuda", CODES[7:]), ("opencl", "?d")]
)
def test_every_reduction(kind, codes):
    require(kind)
    values = numpy.random.default_rng(1).integers(-2, 3, (37, 70))

    def reductions(module):
        for code in codes:
            x = module.array((values | 1 if code not in "?fd" else values).astype(code))
            if code in "fd":
                x[3, 5] = numpy.nan
            yield x.sum(1, dtype=code, keepdims=True)
            if code not in "FD":
                yield from (x.min(1), x.max(1))
            if code not in "fdFD":
                yield module.multiply.reduce(x, 1, code)
            if code == "?":
                yield from (x.any(1), x.all(1), x.sum(1))

    with tiny_tiles(), warnings.catch_warnings(action="ignore"):
        list(reductions(np))
    with tiny_tiles(block=64, window=1024), forced(kind), warnings.catch_warnings(action="ignore"):
        got = list(reductions(np))
        assert launches()
        assert all(map(native.is_pending, got))
        for ours, plain in zip(got, reductions(numpy), strict=True):
            assert (ours.dtype, bits(ours)) == (plain.dtype, bits(plain))


@pytest.mark.parametrize("kind", ["cuda", "opencl"])
def test_nothing_is_contracted_or_flushed(kind):
    """A played kernel is compiled for the CPU, so for CUDA this also reads what NVRTC makes."""
    require(kind)
    plain = numpy.random.default_rng(0).random(8192, "f")
    generate = mock.patch.object(source, "generate", wraps=source.generate)
    with forced(kind), generate as spy, np.errstate(all="ignore"):
        got, expected = ((x * x - 0.3) * 1e-39 / x for x in (np.array(plain), plain))
        assert launches()
        assert bits(got) == bits(expected)
    if kind == "cuda":
        from cupy.cuda import compiler

        from starloom.devices.kernels.cuda_queue import OPTIONS

        program = compiler._NVRTCProgram(source.generate(*spy.call_args.args), method="ptx")
        ptx = program.compile((*OPTIONS, "-arch=compute_90"))[0].decode()
        assert {*re.findall(r"\b(?:fma|mul|sub|div)\S*f32", ptx)} == {
            f"{name}.rn.f32" for name in ("mul", "sub", "div")
        }
