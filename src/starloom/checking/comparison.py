"""Whether two outcomes of one call are the same, exactly or up to rounding."""

import dataclasses
import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from starloom.checking.byte_sets import Array
from starloom.checking.fills import Undefined, index_text, parts_of

_MOST_NESTING = 20
_NUMERIC = (np.ndarray, np.generic, int, float, complex)
_KNOWN = (*_NUMERIC, str, bytes, type(None), list, tuple, dict, set, frozenset)


class Tolerance:
    """How far two arrays may be apart, given the largest magnitude in either."""

    def __init__(self, stated: float | None, inputs: Callable[[], list[Array]]) -> None:
        self._stated, self._inputs = stated, inputs

    def allowance(self, scale: float, precision: float) -> float:
        """`precision` is the epsilon of the less precise array, or 0 for integers."""
        if self._stated is not None or not precision:
            return (self._stated or 0.0) * scale
        # A sum that cancels keeps the rounding errors of its terms.
        terms = [part for array in self._inputs() for part in parts_of(array)]
        terms = [part for part in terms if part.dtype.kind == "f" and part.size]
        precision = max([precision, *(_epsilon(part.dtype) for part in terms)])
        largest = max(
            (largest_magnitude(part) * math.sqrt(part.size) for part in terms), default=0.0
        )
        return math.sqrt(precision) * scale + 4 * precision * largest


EXACT = Tolerance(0.0, list)


def difference(first: Any, second: Any, tolerance: Tolerance, depth: int = 0) -> str | None:
    """How they differ, in words, or None. Objects that can't be compared count as equal."""
    if first is second or depth > _MOST_NESTING:
        return None
    if isinstance(first, _NUMERIC) and isinstance(second, _NUMERIC):
        return _array_difference(first, second, tolerance, depth)
    pairs: Any = None
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        pairs = zip(first, second, strict=True) if len(first) == len(second) else None
    elif isinstance(first, dict) and isinstance(second, dict):
        same_keys = first.keys() == second.keys()
        pairs = [(first[key], second[key]) for key in first] if same_keys else None
    elif type(first) is type(second) and dataclasses.is_dataclass(first):
        keys = [field.name for field in dataclasses.fields(first)]
        pairs = [(getattr(first, key, None), getattr(second, key, None)) for key in keys]
    elif not (isinstance(first, Undefined) or isinstance(second, Undefined)):
        if not (isinstance(first, _KNOWN) and isinstance(second, _KNOWN)):
            return None
        if not any(isinstance(one, _NUMERIC) for one in (first, second)) and first == second:
            return None
    if pairs is None:
        return f"one gives {reprlib.repr(first)} and the other {reprlib.repr(second)}"
    return next(filter(None, (difference(a, b, tolerance, depth + 1) for a, b in pairs)), None)


def _array_difference(first: Any, second: Any, tolerance: Tolerance, depth: int) -> str | None:
    a, b = np.asarray(first), np.asarray(second)
    if a.shape != b.shape:
        return f"one has shape {a.shape} and the other {b.shape}"
    if a.dtype.names or b.dtype.names:
        if a.dtype.names != b.dtype.names:
            return f"one has dtype {a.dtype} and the other {b.dtype}"
        fields = (
            _array_difference(a[key], b[key], tolerance, depth) for key in a.dtype.names or ()
        )
        return next(filter(None, fields), None)
    allowed = 0.0
    are_numbers = a.dtype.kind in "biufc" and b.dtype.kind in "biufc"
    if a.dtype == object or b.dtype == object:
        if not (isinstance(first, np.ndarray) or isinstance(second, np.ndarray)):  # huge integers
            return None if first == second else f"one gives {first} and the other {second}"
        pairs = zip(a.flat, b.flat, strict=True)
        verdicts = [difference(x, y, tolerance, depth + 1) is not None for x, y in pairs]
        differs = np.array(verdicts, bool).reshape(a.shape)
    elif are_numbers or a.dtype == b.dtype or a.dtype.kind == b.dtype.kind != "V":
        with np.errstate(all="ignore"):
            differs = np.asarray((a != b) & ((a == a) | (b == b)))  # NaN agrees with NaN
            if are_numbers and tolerance is not EXACT and differs.any():
                scale = max(largest_magnitude(a), largest_magnitude(b))
                allowed = tolerance.allowance(scale, max(_epsilon(a.dtype), _epsilon(b.dtype)))
            if allowed:
                wide = np.result_type(a, b, np.float64)
                differs &= ~(np.abs(a.astype(wide) - b.astype(wide)) <= allowed)
    else:
        return f"one has dtype {a.dtype} and the other {b.dtype}"
    if not differs.any():
        return None
    at = int(differs.argmax())
    values = f"one gives {a.flat[at]!s} and the other {b.flat[at]!s}"
    values += f", where {allowed:.3g} apart is allowed" if allowed else ""
    if not a.ndim:
        return values
    count = np.count_nonzero(differs)
    return f"{count} of {a.size} elements differ: at {index_text(at, a.shape)} {values}"


def _epsilon(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0


def largest_magnitude(array: Array) -> float:
    magnitudes = np.abs(array.astype(np.result_type(array, np.float64), copy=False))
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))
