"""Seeded random programs, run line by line on NumPy and on `starloom.numpy`.

`python tests/arrays/random_programs.py FIRST COUNT` runs more of them than the tests do.
"""

import random
import sys
import threading
import warnings
from contextlib import contextmanager

import numpy

import starloom.numpy
from starloom._core import arrays as native

DTYPES = ["f8"] * 6 + ["f4", "f4", "i8", "i8", "i4", "i2", "u1", "u8", "?", "?", "c16", "c8", "f2"]
UNARY = [
    "negative", "absolute", "sqrt", "square", "exp", "log", "sin", "cos", "tanh", "floor", "rint",
    "sign", "isnan", "isfinite", "logical_not", "conjugate", "reciprocal", "invert", "arctan",
    "cbrt", "log1p",
]  # fmt: skip
BINARY = [
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "hypot", "arctan2",
    "less", "equal", "logical_and", "logical_xor", "floor_divide", "remainder", "power",
    "bitwise_and", "left_shift",
]  # fmt: skip
OPERATORS = ["+", "-", "*", "+", "-", "*", "/", "//", "%", "&", "|", "<", ">=", "==", "**"]
SCALARS = [
    "2", "-1", "0", "3", "0.5", "-1.5", "2.0", "0.0", "True", "300", "1j", "np.nan", "np.inf",
    "np.float32(1.5)", "np.float64(0.1)", "np.int8(3)", "np.int64(-2)",
]  # fmt: skip
LIMITS = [1, 1, 8], [1, 4, 16, 64], [2, 8, 32], [2, 16, 1024], [64, 64, 32, 0]
USUAL = 4096, 1024, 65536, 1024, 64  # with these, nothing in the programs is recorded
BATCHED = 1, 4, 32, 64, 64, 500  # and with these, most kernels are too short for tasks of their own
PRELUDE = """
def data(seed, shape, dtype):
    rng = numpy.random.default_rng(seed)
    values = rng.normal(size=shape) * 4
    kind = numpy.dtype(dtype).kind
    if kind in "fc" and seed % 3 == 0:
        odd = rng.choice([numpy.nan, numpy.inf, -numpy.inf, 0.0, -0.0, 1e-310], shape)
        values = numpy.where(rng.random(shape) < 0.1, odd, values)
    if kind == "c":
        values = values + 1j * rng.normal(size=shape)
    values = values > 0 if kind == "b" else abs(values) if kind == "u" else values
    return numpy.array(values).astype(dtype)

def whole(x):  # sums of these are exact in any order
    return np.where(abs(x) < 9, np.floor(x), 1) if x.dtype.kind == "f" else x
"""
PRELUDE_CODE = compile(PRELUDE, "prelude", "exec")


@contextmanager
def tiny_tiles(smallest=1, block=4, tile=8, window=16, vector_bytes=64, shared_ns=1e-3):
    old = native.set_limits(smallest, block, tile, window, vector_bytes, shared_ns)
    try:
        yield
    finally:
        native.set_limits(*old)


class Writer:
    """Writes each line for the arrays that NumPy has by then."""

    def __init__(self, rng, names):
        self.rng, self.names, self.count = rng, names, 0
        self.pick = rng.choice
        lengths = [0, 1, 1, 2, 3, 3, 4, 5, 7, 9, 13] if rng.random() < 0.2 else [2, 3, 4, 5, 7, 9]
        ndim = self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 4])
        self.shape = tuple(self.pick(lengths) * (7 if ndim == 1 else 1) for _ in range(ndim))
        if ndim > 1 and rng.random() < 0.3:
            self.shape = self.shape[:1] * ndim
        self.dtypes = rng.sample(DTYPES, 3)

    def arrays(self):
        return [n for n, v in self.names.items() if type(v) is numpy.ndarray]

    def target(self):
        if self.arrays() and self.rng.random() < 0.3:
            return self.pick(self.arrays())
        self.count += 1
        return f"v{self.count}"

    def made(self, shape, dtype=None):
        dtype, seed = dtype or self.pick(self.dtypes), self.rng.randrange(1000)
        values = f"data({seed}, {shape}, {dtype!r})"
        return self.pick(
            [f"np.array({values})"] * 6
            + [f"np.array({values}, order='F')", f"np.asarray({values})", values]
            + [f"np.zeros({shape}, {dtype!r})", f"np.full({shape}, 2, dtype={dtype!r})"]
        )

    def window(self, length, wanted):
        step = self.pick([s for s in (1, 1, 1, 1, -1, 2, -2) if (wanted - 1) * abs(s) < length])
        span = max((wanted - 1) * abs(step) + 1, 0)
        start = self.rng.randint(0, max(length - span, 0))
        return (
            f"{start}:{start + span}:{step}"
            if step > 0
            else f"{start + span - 1}:{start - 1 if start else ''}:{step}"
            if wanted
            else "0:0"
        )

    def view(self, shape, broadcasts=False, prefer=None):
        """Of some array, with this shape."""
        names = sorted(self.arrays(), key=lambda _: self.rng.random())
        for name in [prefer, *names] if prefer and self.rng.random() < 0.4 else names:
            array = self.names[name]
            if array.shape == shape and self.rng.random() < 0.7:
                return name
            if self.rng.random() < 0.15:
                name, array = f"{name}.T", array.T
            wanted = [1 if broadcasts and self.rng.random() < 0.1 else n for n in shape]
            wanted = wanted[-array.ndim :] if broadcasts and array.ndim else wanted
            extra = array.ndim - len(wanted)
            dropped = self.rng.sample(range(array.ndim), max(extra, 0))
            rest = iter(wanted)
            pairs = [(n, None if d in dropped else next(rest)) for d, n in enumerate(array.shape)]
            if extra >= 0 and array.size and all((w or 0) <= n for n, w in pairs):
                parts = [
                    str(self.rng.randrange(-n, n)) if w is None else self.window(n, w)
                    for n, w in pairs
                ]
                return f"{name}[{', '.join([*parts, '...'])}]"
        return self.made(shape)

    def expression(self, shape, depth=2, prefer=None, broadcasts=False):
        if depth == 0 or self.rng.random() < 0.15:
            return self.view(shape, broadcasts, prefer)
        a = self.expression(shape, depth - 1, prefer, broadcasts)
        has_array = self.rng.random() < 0.6
        other = self.expression(shape, depth - 1, prefer, True) if has_array else self.pick(SCALARS)
        left, right = self.rng.sample([a, other], 2)
        axis = self.rng.randrange(-len(shape), len(shape)) if shape else None
        if self.rng.random() < 0.45:
            return f"({left} {self.pick(OPERATORS)} {right})"
        return self.pick(
            [
                f"({a} ** {self.pick(['2', '0.5', '-1', '3', '1', '0', '2.0'])})",
                f"np.{self.pick(UNARY)}({a})",
                f"np.{self.pick(UNARY)}({a})",
                f"np.{self.pick(BINARY)}({left}, {right})",
                f"np.where({self.mask(shape)}, {left}, {right})",
                f"np.roll({a}, {self.rng.randint(-3, 3)}, {self.pick([axis, axis, None])})",
                f"{a}.astype({self.pick(['f8', 'f4', 'c16', '?'])!r})",
                f"{a}.copy()",
                f"np.clip({a}, -1, {self.pick(['2', '2.5', 'None'])})",
            ]
        )

    def mask(self, shape):
        return f"({self.view(shape)} > {self.pick([0, 0, 3, -3, 100])})"

    def indices(self, length, shape):
        low = self.pick([0, 0, -length, -length - 1])
        seed = self.rng.randrange(1000)
        return (
            f"np.array(numpy.random.default_rng({seed}).integers({low}, {max(length, 1)}, {shape}))"
        )

    def line(self):
        rng, pick = self.rng, self.pick
        if len(self.arrays()) < 2:
            return f"{self.target()} = {self.made(self.shape)}"
        name = pick(self.arrays())
        own = self.names[name].shape
        inner = tuple(max(n - rng.randint(0, 2), 1) if n else 0 for n in own[rng.random() < 0.2 :])
        shape = pick([own, own, inner])
        kinds = [self.define] * 5 + [self.assign] * 4 + [self.reduce, self.rearrange] * 2
        return pick([*kinds, self.select, self.select, self.escape])(name, shape)

    def define(self, name, shape):
        value = self.expression(shape, self.pick([0, 1, 1, 2, 3]), name)
        return f"{self.target()} = {value}"

    def assign(self, name, shape):
        place, value = (
            self.view(shape, prefer=name),
            self.expression(shape, self.pick([0, 1, 2]), name, True),
        )
        if place[0] != "v":
            return f"del {name}"
        a, b = self.view(shape, prefer=name), self.view(shape, True, name)
        ufunc = self.pick(["add", "subtract", "multiply", "divide", "maximum"])
        return self.pick(
            [f"{place}[...] = {value}", f"{place}[...] {self.pick('+-*/')}= {value}"] * 3
            + [
                f"{name} {self.pick('+*/')}= {self.pick(SCALARS)}",
                f"{name} **= {self.pick(['2', '0.5', '3'])}",
                f"{place}[...] = {self.pick(SCALARS)}",
                f"np.{ufunc}({a}, {b}, out={place})",
                f"np.{ufunc}({a}, {b}, out={place}, where={self.mask(shape)})",
                f"np.{self.pick(['sqrt', 'absolute', 'square'])}({a}, {place})",
                f"np.copyto({place}, {value}, where={self.pick(['True', self.mask(shape)])})",
                f"{place}.fill({self.pick(SCALARS)})",
            ]
        )

    def reduce(self, name, shape):
        value, ndim = self.expression(shape, 1, name), len(shape)
        axes = tuple(self.rng.sample(range(ndim), self.rng.randint(min(ndim, 1), ndim)))
        options = f"axis={self.pick([None, axes, axes])}, keepdims={self.pick([True, False])}"
        exact = f"whole(np.real({value}).astype({self.pick(['f8', 'f4'])!r}))"
        call = self.pick(
            [
                f"{exact}.sum({options})",
                f"np.mean({exact}, {options})",
                f"np.sum({self.mask(shape)}, {options})",
                f"np.{self.pick(['sum', 'prod', 'max'])}({exact}.astype('i2'), {options})",
                f"np.{self.pick(['max', 'min'])}({value}, {options}) + 0",  # either zero will do
                f"np.{self.pick(['any', 'all', 'count_nonzero'])}({value}, {options})",
                f"{exact} @ whole({self.view(shape[-1:])}.real.astype('f8')) + 0",
            ]
        )
        return self.pick([f"{self.target()} = {call}"] * 3 + [f"{name} -= {call}"])

    def rearrange(self, name, shape):
        a, b = self.expression(shape, 1, name), self.expression(shape, 1, name)
        axis = self.rng.randrange(-len(shape), len(shape)) if shape else 0
        mode = self.pick(["constant", "edge", "wrap", "reflect"])
        small = self.view(shape[-1:])
        calls = [
            *(f"{a}.{each}" for each in ("T", "ravel()", "flatten()", "real", "imag", "conj()")),
            *(f"{a}.{each}" for each in ("reshape(-1)", f"reshape({shape[::-1]})", "copy('K')")),
            *(f"np.{each}({a})" for each in ("flip", "squeeze", "zeros_like", "triu", "array")),
            f"np.ascontiguousarray({a})",
            f"np.moveaxis({a}, {axis}, 0)",
            f"np.diff({a}, axis={axis})",
            f"np.{self.pick(['cumsum', 'cumprod', 'argmax', 'argmin'])}({a}, axis={axis})",
            f"np.{self.pick(['sort', 'argsort'])}({a}, axis={axis}, kind='stable')",
            f"np.searchsorted(np.arange(-2, 3), {a})",
            f"np.extract({self.mask(shape)}, {a})",
            f"np.place({name}, m := {self.mask(self.names[name].shape)}, (2 * {name})[m])",
            f"np.putmask({name}, {self.mask(shape)}, {a})",
            f"(lambda f: f({name}) * f({name}))(lambda x: np.exp(-x) + 1)",
            f"np.isclose({a}, {b})",
            f"np.full_like({a}, 3)",
            f"np.gradient({a}, axis={axis})",
            f"np.broadcast_to({a}, {(2, *shape)})",
        ]
        if self.names[name].size < 300:
            calls += [
                f"np.concatenate([{a}, {b}], {axis})",
                f"np.{self.pick(['stack', 'hstack', 'vstack', 'array'])}([{a}, {b}])",
                f"np.pad({a}, 1, {mode!r})",
                f"np.repeat({a}, 2, {axis})",
                f"np.tile({a}, 2)",
                f"np.{self.pick(['outer', 'add.outer'])}({small}, {small})",
                f"np.meshgrid({small}, {small})[1]",
            ]
        return f"{self.target()} = {self.pick(calls)}"

    def select(self, name, _):
        shape = self.names[name].shape
        if not shape:
            return f"{name}[()] = {self.pick(SCALARS)}"
        axis = self.rng.randrange(len(shape))
        some = [self.rng.randint(-shape[axis], max(shape[axis] - 1, 0)) for _ in range(3)]
        key = self.pick(
            [self.mask(shape)] * 3
            + [
                f"{':, ' * axis}{some}",
                f"..., {some}",
                f"0, {':, ' * axis}{some}",
                f"{':, ' * axis}{self.mask(shape[axis : axis + 2])}",
                f"-1, {self.mask(shape[1:])}",
                ", ".join(self.indices(n, (4, 5)) for n in shape),
                self.indices(shape[0], 70),
                f"..., {self.indices(shape[-1], 70)}",
                ", ".join(str(self.rng.randint(-n, max(n - 1, 0))) for n in shape),
            ]
        )
        source = self.pick([name, self.view(shape)])
        return self.pick(
            [
                f"{self.target()} = {name}[{key}]",
                f"{name}[{key}] = {self.pick(SCALARS)}",
                f"{name}[{key}] = {source}[{key}]",
                f"{name}[{key}] *= 2",
            ]
        )

    def escape(self, name, _):
        return self.pick(
            [
                f"{self.target()} = numpy.asarray({name})",
                f"{self.target()} = np.asarray({name})",
                f"{self.target()} = numpy.asarray(memoryview({name}))",
                f"{self.target()} = numpy.from_dlpack({name})",
                f"{self.target()} = {name}.tolist()",
                f"{name}.sort(kind='stable')",
                f"del {name}",
                f"del {name}",
            ]
        )


def bits(value):
    """A NaN's sign and payload are the processor's choice."""
    array = numpy.array(value, order="C", ndmin=1)
    if array.dtype.kind in "fc":
        array = array.view(array.real.dtype)
        array[array != array] = numpy.nan
    return array.tobytes()


def description(value):
    if not isinstance(value, starloom.numpy.ndarray):
        return type(value), bits(value)
    strides = [step for step, n in zip(value.strides, value.shape, strict=True) if n > 1]
    return value.dtype, value.shape, value.size and strides, value.flags.writeable, bits(value)


def outcome(code, names):
    try:
        exec(code, names)
    except Exception as error:
        return type(error)
    return None


def check(seed):
    rng = random.Random(seed)
    plain, ours = ({"np": np, "numpy": numpy} for np in (numpy, starloom.numpy))
    for names in (plain, ours):
        exec(PRELUDE_CODE, names)
    writer, lines = Writer(rng, plain), []

    def fail(what):
        raise AssertionError("\n".join([f"seed {seed}: {what}", *lines]))

    for _ in range(rng.randint(4, 20)):
        lines.append(writer.line())
        code = compile(lines[-1], "program", "exec")
        if (expected := outcome(code, plain)) != (got := outcome(code, ours)):
            fail(f"the last line gave {got}, and not {expected}")
    names = [name for name in plain if name[0] == "v"]
    for name in rng.sample(names, len(names)):
        if description(ours[name]) != description(plain[name]):
            got, expected = (f"{n[name]!r} {description(n[name])[:-1]}" for n in (ours, plain))
            fail(f"{name} is\n{got}, and not\n{expected}")


def check_batch(seeds, threads=1, limits=None):
    """By default, the batch's first seed picks the limits."""
    rng, failures = random.Random(seeds[0]), []

    def run(share):
        for seed in share:
            try:
                check(seed)
            except Exception as failure:
                failures.append(failure)

    limits = limits or [rng.choice(each) for each in LIMITS]
    with tiny_tiles(*limits), warnings.catch_warnings(action=rng.choice(["ignore", "once"])):
        warnings.showwarning = lambda *_: None
        others = [
            threading.Thread(target=run, args=(seeds[i::threads],)) for i in range(1, threads)
        ]
        for thread in others:
            thread.start()
        run(seeds[::threads])
        for thread in others:
            thread.join()
    return failures


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = 0
    for start in range(first, first + count, 50):
        threads, limits = 1 + (start % 500 == 450) * 2, {0: USUAL, 50: BATCHED}.get(start % 200)
        for failure in check_batch(range(start, start + 50), threads, limits):
            failed += 1
            print(failure, end="\n\n", flush=True)
    sys.exit(f"{failed} of {count} programs failed" if failed else print(f"{count} programs agree"))
