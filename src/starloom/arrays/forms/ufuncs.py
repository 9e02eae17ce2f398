"""The methods of ufuncs, and calls with `where=`."""

from typing import Any

import numpy as np

from starloom.arrays.forms.basics import as_array, fits, is_lazy
from starloom.arrays.forms.basics import where as choose
from starloom.arrays.forms.copies import assign_where
from starloom.arrays.forms.reductions import accumulate, reduce

# Their bits don't depend on an element's neighbours, and ones give them nothing to warn of.
_MASKABLE = {np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.reciprocal, np.negative}


def tiled_ufunc(ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    if method == "reduce":
        return reduce(ufunc, *inputs, **options)
    if method == "accumulate" and ufunc in (np.add, np.multiply):
        out = options.get("out", [None])[0]
        return accumulate(ufunc, inputs[0], options.get("axis", 0), options.get("dtype"), out)
    if method == "outer" and ufunc.nin == 2 and not options:
        left, right = map(as_array, inputs)
        if is_lazy(left) and is_lazy(right) and left.ndim and right.ndim:
            return ufunc(left[(..., *[None] * right.ndim)], right)
    if method == "__call__" and options.keys() == {"out", "where"} and ufunc in _MASKABLE:
        return _masked(ufunc, inputs, options["out"][0], options["where"])
    return NotImplemented


def _masked(ufunc: Any, inputs: tuple[Any, ...], out: Any, mask: Any) -> Any:
    def suits(value: Any) -> bool:
        if is_lazy(value):
            return bool(value.dtype == out.dtype and fits(value.shape, out.shape))
        return type(value) in (int, float) and 1e-30 < abs(value) < 1e30

    if not (is_lazy(out) and out.dtype.char in "fd" and out.flags.writeable and out.ndim):
        return NotImplemented
    is_mask = is_lazy(mask) and mask.dtype == bool and fits(mask.shape, out.shape)
    if not (is_mask and all(map(suits, inputs)) and any(map(is_lazy, inputs))):
        return NotImplemented
    values = ufunc(*(choose(mask, each, 1) if is_lazy(each) else each for each in inputs))
    assign_where(out, values, mask)
    return out
