"""`sl.sparse.csr_array`."""

import bisect
import itertools
from typing import Any

import numpy as np
import scipy.sparse

from starloom import _core
from starloom._core import arrays as native
from starloom.linalg.kernels import has_blas
from starloom.linalg.running import workspace
from starloom.runtime.registry import active_run

_LEAST_SHARED = 250_000  # multiplications; fewer take less time than waking the workers does
_ROW_COST = 2  # in non-zeros


class csr_array(scipy.sparse.csr_array):
    """SciPy's class, but its products with dense arrays are cut into tasks.

    It takes what SciPy's does, such as another sparse matrix, whose arrays it then shares.
    """

    def __matmul__(self, other: Any) -> Any:
        is_lazy = type(other) is native.Array
        if not (is_lazy or type(other) is np.ndarray):
            return super().__matmul__(other)
        is_usual = self.ndim == 2 and other.ndim in (1, 2) and len(other) == self.shape[1]
        width = other.shape[1] if other.ndim == 2 else 1
        if is_usual and len(self.data) * width >= _LEAST_SHARED and self._suits_kernel(other):
            return self._by_tasks(other, width)
        product = super().__matmul__(np.asarray(other))
        return native.adopt(product) if is_lazy else product

    def _suits_kernel(self, other: Any) -> bool:
        run, parts = active_run(), (self.data, self.indices, self.indptr)
        return (
            not _core.in_task()
            and not (run and (run.is_distributed or not run.runs_bodies))
            and other.dtype.kind in "biufc"
            and has_blas(np.result_type(self.dtype, other.dtype))
            and self.indices.dtype == self.indptr.dtype in (np.int32, np.int64)
            and all(
                type(each) is np.ndarray and each.flags.c_contiguous and each.flags.aligned
                for each in parts
            )
        )

    def _by_tasks(self, other: Any, width: int) -> Any:
        dtype, starts = np.result_type(self.dtype, other.dtype), self.indptr
        values = self.data.astype(dtype, copy=False)
        if not (other.dtype == dtype and other.flags.c_contiguous and other.flags.aligned):
            other = other.astype(dtype, order="C")
        # The program may change the matrix through SciPy, so the product ends before it returns.
        with workspace([other], waits=True, uses_blas=False) as work:
            x = work.take(other).reshape(-1, width)
            product = work.output(self.shape[:1] + other.shape[1:], dtype)
            y = work.take(product).reshape(-1, width)
            multiply = work.kernels(dtype).csrmm
            cpus = work.call.cpus
            parts = cpus * min(max(len(values) * width // (cpus * 4 * _LEAST_SHARED), 1), 4)
            for first, end in itertools.pairwise(balanced(starts, parts)):
                own = slice(starts[first], starts[end])
                multiply(starts[first : end + 1], self.indices[own], values[own], x, y[first:end])
        return work.result(product)


def balanced(starts: Any, parts: int) -> list[int]:
    """The rows at which to cut, so that each part has about as many non-zeros to go through."""
    rows = len(starts) - 1

    def cost(row: int) -> int:
        return int(starts[row]) + _ROW_COST * row

    shares = (cost(rows) * part // parts for part in range(1, parts))
    return sorted({0, rows, *(bisect.bisect(range(rows), share, key=cost) for share in shares)})
