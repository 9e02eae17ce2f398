"""Functions that amount to indexing with a mask."""

from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_lazy
from starloom.arrays.forms.copies import assign_where


def extract(condition: Any, arr: Any) -> Any:
    return arr[condition] if _is_mask_of(condition, arr) else NotImplemented


def place(arr: Any, mask: Any, vals: Any) -> Any:
    if not (_can_put(arr, mask, vals) and vals.ndim == 1):
        return NotImplemented
    if vals.size != np.count_nonzero(mask):  # they would be repeated, or cut short
        return NotImplemented
    arr[mask] = vals
    return None


def putmask(a: Any, /, mask: Any, values: Any) -> Any:
    is_usable = _can_put(a, mask, values) and values.shape == a.shape
    return assign_where(a, values, mask) if is_usable else NotImplemented


def _is_mask_of(mask: Any, array: Any) -> bool:
    are_lazy = is_lazy(mask) and is_lazy(array) and array.ndim > 0
    return bool(are_lazy and mask.dtype == bool and mask.shape == array.shape)


def _can_put(array: Any, mask: Any, values: Any) -> bool:
    """NumPy goes from element to element, so it matters if the array overlaps the others."""
    if not (_is_mask_of(mask, array) and is_lazy(values) and values.dtype == array.dtype):
        return False
    is_alone = not native.is_shared(array) and array is not mask and array is not values
    return bool(is_alone and array.flags.writeable and array.base is None)
