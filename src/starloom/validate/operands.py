"""Matrices whose whole product is known, so that every element of a result can be checked.

Each row of op(A) is drawn at random from a small pool of random rows, with a random sign, and each
column of op(B) likewise. Every element of the product is then one of a few thousand dot products,
which are computed once, in higher precision and without BLAS. Multiplying the result by random
vectors would cost as much, but the rounding of a row of bf16 or fp8 values hides one wrong element.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.devices.cpu import usable_cores
from starloom.validate.errors import Unsupported
from starloom.validate.gemm import Gemm, dtype_of, float_limits

_POOL_ROWS, _POOL_COLUMNS = 53, 47
_TILE_ROWS, _TILE_ELEMENTS = 2048, 1 << 16  # a tile's temporaries stay in cache
_ELEMENTS_PER_THREAD = 1 << 21
_FP8_SUM_EPSILON = 2.0**-13  # NVIDIA's fp8 units keep 14 bits of a sum
_TF32_BITS = 11

Array = NDArray[Any]


class Check(NamedTuple):
    error: float  # the largest, as a multiple of its tolerance
    wrong: str | None = None  # what is wrong


def workspace_bytes(gemm: Gemm) -> int:
    pools = (min(gemm.m, _POOL_ROWS) + min(gemm.n, _POOL_COLUMNS)) * gemm.k
    return 48 * pools + 24 * (gemm.m + gemm.n * gemm.batch)


class Operands:
    def __init__(self, gemm: Gemm, seed: int) -> None:
        self._gemm = gemm
        self._exact = gemm.input == "int8"
        self._random = random = np.random.default_rng(seed)
        rows, columns = min(gemm.m, _POOL_ROWS), min(gemm.n, _POOL_COLUMNS)
        peak = self._peak()
        self._a = _rounded(peak * self._values(rows, gemm.k, 0), gemm.precision)
        self._b = _rounded(peak * self._values(columns, gemm.k, self._a.size), gemm.precision)
        c_peak = peak**2 * 2.0 ** round(math.log2(math.sqrt(gemm.k) / 3))  # like the product
        self._c = _rounded(c_peak * self._values(columns, rows, 0), gemm.output)

        # An index beyond a pool stands for the negated entry. A changes sign from one member of a
        # batch to the next, which for the product is the same as negating its columns.
        self._rows = random.integers(2 * rows, size=gemm.m)
        self._b_columns = random.integers(2 * columns, size=(gemm.batch, gemm.n))
        self._columns = self._b_columns.copy()
        self._columns[1::2] = (self._columns[1::2] + columns) % (2 * columns)

    def _peak(self) -> float:
        """The largest input: a power of two that keeps results inside the output's range."""
        gemm = self._gemm
        growth = (8 * abs(gemm.alpha) + abs(gemm.beta)) * math.sqrt(gemm.k)
        largest = 2.0**31 if self._exact else float(float_limits(gemm.output).max)
        if gemm.compute == "float16":
            growth, largest = max(growth, 8 * math.sqrt(gemm.k)), min(largest, 65504.0)
        wanted = 64 if self._exact else 8 if gemm.init == "rand" else 1
        return min(wanted, 2.0 ** math.floor(math.log2(largest / growth) / 2))

    def _values(self, rows: int, columns: int, first: int) -> Array:
        """Values within ±1. Random signs keep partial sums small, as the tolerance assumes."""
        shape = rows, columns
        if self._gemm.init == "trig":
            sizes = np.sin(np.arange(first + 1, first + 1 + rows * columns)).reshape(shape)
        elif self._gemm.init == "rand":
            sizes = self._random.integers(1, 9, shape) / 8
        else:
            sizes = self._random.uniform(2.0**-8, 1, shape)
        signed: Array = sizes * (2 * self._random.integers(2, size=shape, dtype=np.int8) - 1)
        return signed

    def write(self, a_memory: Array, b_memory: Array, c_memory: Array) -> None:
        gemm = self._gemm
        a, b, c = (
            layout.view(memory)
            for layout, memory in zip(gemm.layouts, (a_memory, b_memory, c_memory), strict=True)
        )
        for memory, view in zip((a_memory, b_memory, c_memory), (a, b, c), strict=True):
            if memory.nbytes != view.nbytes:  # padding
                memory.fill(0)
        for member, pool in enumerate((self._a, -self._a)[: gemm.batch]):
            _gather(_signed(pool, a.dtype), self._rows, a[member], as_rows=gemm.transa)
            a[member + 2 :: 2] = a[member]
        pool = _signed(self._b, b.dtype)
        for member, columns in enumerate(self._b_columns):
            _gather(pool, columns, b[member], as_rows=not gemm.transb)
        if gemm.beta == 0:  # NaN, or a large integer, to show elements that were never written
            c[...] = np.array(2**31 - 1 if self._exact else np.nan).astype(c.dtype)
            return
        table = _all_signs(self._c).astype(c.dtype)
        for rows, tiles in self._tiles():
            part = table[:, self._rows[rows]]
            for tile in tiles:
                c[(*tile, rows)] = part[self._columns[tile]]

    @cached_property
    def _reference(self) -> tuple[Array, Array]:
        """The right values, and 1 / tolerance, by pool column and pool row."""
        gemm = self._gemm
        product = _accurate_product(self._b, self._a, split=gemm.compute == "float64")
        right = gemm.alpha * product + gemm.beta * self._c
        norms = [np.sqrt(np.einsum("ik,ik->i", pool, pool)) for pool in (self._b, self._a)]
        typical = abs(gemm.alpha) * np.outer(*norms) / math.sqrt(gemm.k)
        if self._exact:
            tolerance = np.full_like(right, 0.5)
        else:
            output = float_limits(gemm.output)
            sums = typical + abs(gemm.beta * self._c)
            tolerance = (
                _sum_error(gemm) * typical
                + float(output.eps) * abs(right)  # the last rounding
                + 4 * max(min(float(output.eps), 2.0**-7), _epsilon(gemm)) * sums  # split sums
                + float(output.smallest_normal)
            )
        if np.median(tolerance - typical) >= 0:
            raise Unsupported(
                "rounding could exceed the product itself, so the result cannot be verified"
            )
        wide = np.float64 if gemm.output in ("float64", "int32") else np.float32
        return _all_signs(right).astype(wide), np.tile(1 / tolerance, (2, 2)).astype(wide)

    def check(self, c_memory: Array) -> Check:
        c = self._gemm.layouts[2].view(c_memory)
        self._reference  # noqa: B018 (computed before the threads start)
        threads = min(usable_cores(), c.size // _ELEMENTS_PER_THREAD)
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                parts = list(pool.map(lambda i: self._errors(c, i, threads), range(threads)))
        else:
            parts = [self._errors(c, 0, 1)]
        worst, (member, column, row) = max((error, place) for error, _, place in parts)
        if worst <= 1:
            return Check(worst)
        right = self._reference[0][self._columns[member, column], self._rows[row]]
        element = f"C[{row}, {column}]" + (f" of member {member}" if len(c) > 1 else "")
        return Check(
            worst,
            f"{sum(count for _, count, _ in parts)} of {c.size} elements are wrong: "
            f"{element} is {float(c[member, column, row]):.9g} instead of {right:.9g}",
        )

    def _errors(self, c: Array, first: int, step: int) -> tuple[float, int, tuple[int, ...]]:
        """In every `step`th tile: the largest error, the number wrong, and the worst's place."""
        worst, count, place = 0.0, 0, (0, 0, 0)
        for rows, tiles in self._tiles():
            right, weight = (table.take(self._rows[rows], axis=1) for table in self._reference)
            for tile in tiles[first::step]:
                with np.errstate(all="ignore"):
                    errors = right[self._columns[tile]]
                    errors -= c[(*tile, rows)].astype(errors.dtype, copy=False)
                    errors *= weight[self._columns[tile]]
                    largest = float(np.maximum(errors.max(), -errors.min()))
                if not largest <= 1:
                    errors = np.nan_to_num(abs(errors), nan=np.inf, posinf=np.inf)
                    count += int(np.count_nonzero(errors > 1))
                    if (largest := float(errors.max())) > worst:
                        i, j, k = map(int, np.unravel_index(errors.argmax(), errors.shape))
                        place = tile[0].start + i, tile[1].start + j, rows.start + k
                worst = max(worst, largest)
        return worst, count, place

    def _tiles(self) -> Iterator[tuple[slice, list[tuple[slice, slice]]]]:
        """Each band of rows, with its tiles as slices of members and columns."""
        gemm = self._gemm
        width = _TILE_ELEMENTS // min(gemm.m, _TILE_ROWS)
        depth = max(1, width // gemm.n)
        tiles = [
            (slice(member, member + depth), slice(column, column + width))
            for member in range(0, gemm.batch, depth)
            for column in range(0, gemm.n, width)
        ]
        for row in range(0, gemm.m, _TILE_ROWS):
            yield slice(row, row + _TILE_ROWS), tiles

    def corrupt(self, c_memory: Array, count: int) -> None:
        """Zero elements for `error_inject`, among those that are far from zero."""
        c = self._gemm.layouts[2].view(c_memory)
        drawn = self._random.choice(c.size, min(64 * count, c.size, 1 << 22), replace=False)
        largest = np.argsort(-abs(c[np.unravel_index(drawn, c.shape)].astype(np.float64)))
        c[np.unravel_index(drawn[largest[:count]], c.shape)] = 0


def _epsilon(gemm: Gemm) -> float:
    return float(np.finfo("float32" if gemm.compute == "tf32" else gemm.compute).eps)


def _sum_error(gemm: Gemm) -> float:
    """A bound on the rounding of a sum of k products, relative to a typical sum."""
    epsilon = _FP8_SUM_EPSILON if gemm.input.startswith("float8") else _epsilon(gemm)
    random_walk = 8 * math.sqrt(gemm.k) * epsilon
    # Matrix units round sums towards zero, so their errors add up instead of cancelling.
    truncates = gemm.precision != gemm.compute or gemm.compute == "tf32"
    return random_walk + (2 * gemm.k * _epsilon(gemm) if truncates else 0)


def _rounded(values: Array, type: str) -> Array:
    """The nearest values that the type holds, as float64."""
    if type == "tf32":
        fractions, exponents = np.frexp(values)
        values = np.ldexp(np.rint(np.ldexp(fractions, _TF32_BITS)), exponents - _TF32_BITS)
    elif type.startswith("int"):
        values = np.rint(values)
    else:
        values = values.astype(dtype_of(type)).astype(np.float64)
    return values


def _accurate_product(x: Array, y: Array, split: bool) -> Array:
    """x times y transposed, in float64. `split` gains about 20 bits, for checking float64."""

    def product(x: Array, y: Array) -> Array:
        return np.asarray(np.einsum("ik,jk->ij", x, y))  # NumPy's own loops, not a BLAS

    if not split:
        return product(x, y)
    # The leading parts are so short that their products and sums are exact.
    bits = (52 - x.shape[1].bit_length()) // 2
    grids = (2.0 ** (math.frexp(abs(pool).max())[1] - bits) for pool in (x, y))
    x_high, y_high = (np.rint(p / grid) * grid for p, grid in zip((x, y), grids, strict=True))
    rest = product(x_high, y - y_high) + product(x - x_high, y)
    return np.asarray(product(x_high, y_high) + rest)


def _signed(pool: Array, dtype: np.dtype[Any]) -> Array:
    return np.concatenate([pool, -pool]).astype(dtype)


def _all_signs(table: Array) -> Array:
    return np.block([[table, -table], [-table, table]])


def _gather(pool: Array, chosen: Array, out: Array, as_rows: bool) -> None:
    """Write the chosen pool entries as the rows of `out`, or as its columns."""
    bits = f"u{pool.itemsize}"  # NumPy copies its own types faster
    pool, out = pool.view(bits), out.view(bits)
    source = pool if as_rows else np.ascontiguousarray(pool.T)
    step = max(1, _TILE_ELEMENTS // out.shape[1])
    for start in range(0, len(out), step):
        band = slice(start, start + step)
        out[band] = source[chosen[band]] if as_rows else source[band].take(chosen, axis=1)
