"""Finds the inner loop that NumPy would run for some types, and checks it on first use."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy._core import umath

from starloom._core import arrays as native

# Other libraries' loops may need the GIL, or keep state.
UFUNCS = {
    each
    for each in (*vars(np).values(), umath.clip)  # type: ignore[attr-defined]
    if isinstance(each, np.ufunc) and (each.signature is None or each is np.matmul)
}

_DTYPES: dict[int, Any] = {np.dtype(code).num: np.dtype(code) for code in "?bBhHiIlLqQefdgFDG"}
_DTYPES |= {24: int, 25: float, 26: complex}  # as WeakType in native/python/arrays/ufuncs.hpp

_TESTS = """equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_xor logical_not isnan isinf isfinite signbit"""
_EXACT_FOR_COMPLEX = {*f"{_TESTS} add subtract negative positive conjugate".split()}
_QUIET = {*f"{_TESTS} negative positive absolute conjugate maximum minimum copysign".split()}
_CHEAP = _EXACT_FOR_COMPLEX | _QUIET | {"multiply", "square", "floor", "ceil", "trunc", "rint"}
_INTEGER_DIVISIONS = {"floor_divide", "remainder", "fmod", "divmod", "reciprocal"}
# IEEE 754 leaves these no choice. The others have vector and scalar code that may differ.
_EXACT = _CHEAP | _INTEGER_DIVISIONS | {"divide", "sqrt", "sign", "fabs"}

_checked: dict[tuple[object, str], bool] = {}


class Found(NamedTuple):
    types: tuple[int, ...]  # of the inputs, and then of the outputs
    index: int = 0  # type: ignore[assignment]  # in the ufunc's table
    signature: str = ""
    is_exact: bool = True
    may_warn: bool = False
    nanoseconds: float = 0.0  # a guess for one element in the cache
    id: int = 0


def find_loop(ufunc: Any, numbers: Sequence[int]) -> Found | None:
    given = [_DTYPES[number] for number in numbers]
    if ufunc is np.where:
        chosen = np.result_type(*(each() if isinstance(each, type) else each for each in given[1:]))
        return Found((np.dtype(bool).num, *[chosen.num] * 3))
    try:
        dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
        codes = "".join(dtype.char for dtype in dtypes)
        signature = f"{codes[: ufunc.nin]}->{codes[ufunc.nin :]}"
        index = ufunc.types.index(signature)
    except (TypeError, ValueError):
        return None
    name, kinds = ufunc.__name__, {dtype.kind for dtype in dtypes}
    if not kinds <= set("biufc"):
        return None
    if name in ("fmax", "fmin") and "f" in kinds:  # a zero's sign depends on its place in the loop
        return None
    if "c" in kinds:
        is_exact, may_warn = name in _EXACT_FOR_COMPLEX, True
    elif "f" in kinds:
        is_exact, may_warn = name in _EXACT, name not in _QUIET
    else:
        is_exact, may_warn = True, name in _INTEGER_DIVISIONS
    nanoseconds = 0.02 if name in _CHEAP else 0.1 if is_exact else 0.5
    return Found(
        tuple(dtype.num for dtype in dtypes),
        index,
        signature,
        is_exact,
        may_warn,
        nanoseconds * dtypes[0].itemsize,
        zlib.crc32(f"{name} {signature}".encode()),
    )


def check_loop(ufunc: Any, found: Found) -> bool:
    """NumPy may stop using an entry of its table, so each must first give what the ufunc does."""
    key = ufunc, found.signature
    if ufunc is not np.where and key not in _checked:
        _checked[key] = True  # for the check itself
        with np.errstate(all="ignore"):
            dtypes = [_DTYPES[number] for number in found.types[: ufunc.nin]]
            inputs = [_samples(dtype, at) for at, dtype in enumerate(dtypes)]
            ours = ufunc(*(native.adopt(each.copy()) for each in inputs))
            _checked[key] = all(
                np.array_equal(np.asarray(got), expected, equal_nan=True)
                for got, expected in zip(ours, ufunc(*inputs), strict=True)
            )
    return _checked.get(key, True)


def _samples(dtype: np.dtype[Any], position: int) -> Any:
    values = (np.arange(1, 50) * (0.37 + position)).reshape(7, 7) % 5.1
    return (values + values.T * 1j if dtype.kind == "c" else values).astype(dtype)


class _Spy(np.ndarray[Any, Any]):
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return ufunc, inputs


@lru_cache(maxsize=256, typed=True)
def ufunc_for_power(number: int, exponent: Any) -> np.ufunc | None:
    """What `array ** exponent` calls. None if NumPy also converts something first."""
    base: Any = np.ones(1, _DTYPES[number]).view(_Spy)
    ufunc, inputs = base**exponent
    is_same = inputs[0] is base and all(type(each) is type(exponent) for each in inputs[1:])
    return ufunc if is_same and ufunc in UFUNCS else None
