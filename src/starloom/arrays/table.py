"""Says how each of NumPy's functions and methods runs on sl.Arrays.

One that is not here waits for its arrays, and runs NumPy's own code on their memory.
"""

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy._core import _methods

from starloom.arrays.borrowing import borrowed
from starloom.arrays.forms import (
    batches,
    copies,
    einsum,
    fft,
    histograms,
    indexing,
    linalg,
    masks,
    products,
    reductions,
    shapes,
)
from starloom.arrays.functions import FUNCTIONS, wrap

_SMALLEST = 32768  # elements. Below that, only pending arrays are worth a tiled form.
_VIEWS = """shape ndim size iscomplexobj isrealobj isscalar iterable real imag transpose swapaxes
    moveaxis rollaxis squeeze expand_dims flip fliplr flipud rot90 matrix_transpose diagonal"""
_SMALLER = {
    **dict.fromkeys([*_VIEWS.split(), "broadcast_arrays"], 0),
    **dict.fromkeys([f"linalg.{name}" for name in (*linalg.TILED, *linalg.THREADED)], 16384),
    **dict.fromkeys(["outer", "meshgrid", "tile", "repeat"], 256),  # their results are far larger
    # The order of a sum must depend on its shape alone, so its form sees all that it may take.
    **dict.fromkeys(["sum", "mean", "var", "std", "average", "trapezoid", "linalg.norm"], 4096),
}

_TOTALS = {
    **{name: name for name in ("sum", "min", "max")},
    **dict.fromkeys(["mean", "var", "std"], "total"),
}
_SHORTCUTS = {
    **_TOTALS,
    **{name: name for name in ("concatenate", "full", "flip")},
    **{name: name for name in ("empty", "zeros", "ones", "empty_like", "zeros_like", "ones_like")},
    **{name: name for name in ("copy", "array", "asarray", "reshape", "ravel", "where", "dot")},
    "asanyarray": "asarray",
}
_REDUCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_FORMS: dict[str, Any] = {
    **{name: reductions.direct(ufunc) for name, ufunc in _REDUCTIONS.items()},
    "array": copies.array,
    "asarray": copies.asarray,
    "asanyarray": copies.asarray,
    "ascontiguousarray": copies.ascontiguousarray,
    "copyto": copies.copyto,
    "concatenate": shapes.concatenate,
    "roll": shapes.roll,
    "broadcast_to": shapes.broadcast_to,
    "broadcast_arrays": shapes.broadcast_arrays,
    "count_nonzero": reductions.count_nonzero,
    "cumsum": partial(reductions.accumulate, np.add),
    "cumprod": partial(reductions.accumulate, np.multiply),
    **{name: batches.along_an_axis(name) for name in batches.ALONG_AN_AXIS},
    **{name: batches.look_up(name) for name in batches.LOOK_UPS},
    "histogram": histograms.histogram,
    "extract": masks.extract,
    "place": masks.place,
    "putmask": masks.putmask,
    "dot": products.dot,
    "vdot": products.vdot,
    "inner": products.inner,
    "einsum": einsum.einsum,
    **{f"linalg.{name}": linalg.form(name) for name in (*linalg.TILED, *linalg.THREADED)},
    **{f"fft.{name}": fft.form(name) for name in fft.NAMES},
    "result_type": copies.result_type,
}
# NumPy builds these from views and from operations that are recorded.
_BORROWED = f"""
    {_VIEWS} reshape ravel atleast_1d atleast_2d atleast_3d split array_split
    copy astype zeros_like ones_like full_like repeat take
    stack vstack hstack dstack column_stack append tile pad meshgrid outer triu tril
    prod amin amax ptp any all mean var std average trapezoid linalg.norm
    tensordot linalg.tensordot linalg.matmul linalg.multi_dot linalg.matrix_power
    clip round around diff gradient cross angle sinc polyval isclose allclose array_equal select
    vander polyfit
"""
# By how many leading arguments they never write. It saves waiting for what else reads those.
_READERS = {
    1: """array asarray asanyarray ascontiguousarray asfortranarray empty_like concatenate roll
        broadcast_to count_nonzero argmax argmin nonzero flatnonzero argwhere sort argsort cumsum
        cumprod unique trace diag nansum nanmean nanmin nanmax nanstd histogram array2string
        sum min max""",
    2: """dot vdot inner tensordot kron convolve correlate cov corrcoef searchsorted digitize
        bincount isin take outer append cross isclose allclose array_equal save savetxt
        extract polyfit""",
    3: "where interp",
}
_CONVERTERS = {"array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"}

_METHOD_SHORTCUTS = {
    **_TOTALS,
    **{name: name for name in ("astype", "reshape", "ravel", "flatten", "dot")},
    **dict.fromkeys(["transpose", "swapaxes", "squeeze", "diagonal"], "only_views"),
    "__copy__": "copy",
    "copy": "copy_in_c_order",
}
_METHOD_FORMS: dict[str, Any] = {
    **{
        name: _FORMS[name]
        for name in (*_REDUCTIONS, "cumsum", "cumprod", "argsort", "argmax", "argmin")
    },
    "astype": copies.astype,
    "copy": copies.copy,
    "fill": copies.fill,
    "round": copies.rounded,
    "conj": copies.conjugate,
    "conjugate": copies.conjugate,
    "view": shapes.view,
    "ravel": shapes.ravel,
    "repeat": shapes.repeat,
    "take": indexing.take,
    "dot": products.dot,
}
_BORROWED_METHODS = {"prod", "any", "all", "mean", "var", "std", "clip"}
_WRITING_METHODS = {"byteswap", "fill", "partition", "put", "setfield", "sort", "__dlpack__"}


def register_functions() -> None:
    reads = dict.fromkeys(_BORROWED.split(), 1)
    reads |= {name: count for count, names in _READERS.items() for name in names.split()}
    forms = {name: borrowed(attrgetter(name)(np)) for name in _BORROWED.split()} | _FORMS
    for name in {*_SHORTCUTS, *forms, *reads}:
        original = attrgetter(name)(np)
        FUNCTIONS[original] = wrap(
            original,
            shortcut=_SHORTCUTS.get(name, ""),
            tiled=forms.get(name),
            smallest=_SMALLER.get(name, _SMALLEST),
            only_reads=(1 << reads.get(name, 0)) - 1,
            adopts=name in _CONVERTERS,
        )


def options_of_method(name: str) -> dict[str, Any]:
    is_borrowed = name in _BORROWED_METHODS
    return {
        "shortcut": _METHOD_SHORTCUTS.get(name, ""),
        "tiled": borrowed(getattr(_methods, f"_{name}"))
        if is_borrowed
        else _METHOD_FORMS.get(name),
        "smallest": _SMALLER.get(name, _SMALLEST),
        "only_reads": 0b11 if name == "dot" else int(name not in _WRITING_METHODS),
    }
