"""What would let tasks that contend for the GIL run in parallel."""

import math
import re
from typing import Any

import numpy as np

from starloom.trace.analysis.gil import sleeps_often
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.arrays import Ints

# An elementwise call on this much takes about 100 µs, several times what a hand-over of the GIL
# costs. More than eight workers need more, since each has to find the GIL free.
_PARALLEL_BYTES = 1 << 20
_FEWEST_ELEMENTS = 64
# A NumPy body stays below this, and a Python loop over the elements does not.
_NUMPY_NS, _NUMPY_NS_PER_ELEMENT = 20_000, 30

_RELEASE_IT = (
    "Larger tasks do not help bodies that hold the GIL, as Python loops, scipy.linalg.blas and "
    "scipy.linalg.lapack do. Release it with NumPy's `@` and ufuncs on large arrays, sl.linalg, "
    "Numba with nogil=True, or a native body. Otherwise use free-threaded Python, or a process "
    "for each core with MPI."
)


def advice(analysis: Analysis, rows: Ints) -> tuple[str, dict[str, Any]]:
    """The remedy for these tasks, which are of one variant, and the facts behind it."""
    run = analysis.run
    shape, item_bytes = _tile(run.tasks["arrays"][rows[0]].as_py() or "")
    elements = math.prod(shape)
    wanted = _PARALLEL_BYTES * max(len(run.workers) / len(run.ranks) / 8, 1) / item_bytes
    is_quick = np.quantile(run.duration[rows], 0.01) < _NUMPY_NS + _NUMPY_NS_PER_ELEMENT * elements
    # Only calls that release the GIL make a body lose it more often than the interpreter would.
    calls_numpy = is_quick or sleeps_often(run)[rows[0]]
    if not (calls_numpy and _FEWEST_ELEMENTS <= elements < wanted):
        return _RELEASE_IT, {"shape": None, "parallel_shape": None}
    larger = _enlarged(shape, max(wanted / elements, 2))
    remedy = (
        f"NumPy calls on arrays of shape {shape} release the GIL too briefly for another thread "
        f"to gain. They should run in parallel from a shape of about {larger}, which is an "
        "estimate. If the data is too small for that, compile the body with Numba and nogil=True."
    )
    return remedy, {"shape": list(shape), "parallel_shape": list(larger)}


def _tile(arrays: str) -> tuple[tuple[int, ...], int]:
    """The shape and item size of the largest array, or of one that only lacks its halo."""
    found = [
        (tuple(map(int, lengths.split(","))), max(int(bits or 8) // 8, 1))
        for bits, lengths in re.findall(r"[a-z](\d{0,3})\[(\d{1,18}(?:,\d{1,18})*)\]", arrays)
    ]
    largest = max((math.prod(shape) for shape, _ in found), default=0)
    near = [array for array in found if 2 * math.prod(array[0]) > largest]
    return min(near, key=lambda array: math.prod(array[0]), default=((), 1))


def _enlarged(shape: tuple[int, ...], factor: float) -> tuple[int, ...]:
    """Short axes, such as that of x, y and z, keep their length."""
    least = min(8, max(shape))
    each = factor ** (1 / sum(length >= least for length in shape))
    step = 32 if max(shape) * each >= 64 else 1
    return tuple(n if n < least else math.ceil(round(n * each) / step) * step for n in shape)
