"""Matrix products."""

import math

import numpy as np

from starloom.linalg import tiling
from starloom.linalg.kernels import has_blas
from starloom.linalg.windows import Matrix, blocks
from starloom.linalg.workspace import DType, Workspace


def matmul(work: Workspace, a: Matrix, b: Matrix, product: Matrix, *, dtype: DType) -> None:
    (m, n), terms = product.shape, a.shape[1]
    if dtype.char in "fd" and a.dtype == dtype and m > 1 and _are_transposes(a, b):
        return _times_transpose(work, a, product)
    t = work.tiling(math.sqrt(m * n), dtype)
    # NumPy's loop for integers does nothing to stay in the cache.
    t = tiling.for_product(work.call, t, m, n) if has_blas(dtype) else t._replace(depth=t.size)
    kernels = work.kernels(dtype, t.kinds)
    a, b = work.usable(a, dtype), work.usable(b, dtype)
    columns = blocks(0, n, t.width)
    with work.working_on(product, dtype) as c, work.pruning(a, b, c) as (own_a, own_b, own_c):
        for sweep in blocks(0, terms, t.sweep) or [slice(0, 0)]:
            of_b = [*filter(own_b.column, columns)] if own_b.row(sweep) else []
            of_both = [j for j in columns if own_c.column(j) or (of_b and own_b.column(j))]
            for i in blocks(0, m, t.height):
                has_left = own_a.row(i) and own_a.column(sweep)
                for j in columns if has_left else of_both if own_c.row(i) else of_b:
                    block = c[i, j]
                    if not sweep.start:
                        kernels.clear(block)
                    for k in blocks(sweep.start, sweep.stop, t.depth):
                        kernels.gemm(1.0, a[i, k], False, b[k, j], False, block)


def _are_transposes(a: Matrix, b: Matrix) -> bool:
    return (
        type(a) is np.ndarray
        and a.ctypes.data == b.ctypes.data
        and (a.dtype, a.shape, a.strides) == (b.dtype, b.T.shape, b.T.strides)
    )


def _times_transpose(work: Workspace, a: Matrix, product: Matrix) -> None:
    """a @ a.T for a real matrix. It takes half the work, and is exactly symmetric, as in NumPy."""
    n, terms = a.shape
    t = work.tiling(n, a.dtype)
    across = 2 * math.ceil(math.sqrt(work.call.cpus / 2) * max(n / 4000, 1))
    cuts = blocks(0, n, -(-n // (16 * across)) * 16 if t.is_free else t.size)
    kernels = work.kernels(a.dtype, t.kinds)
    a = work.usable(a, a.dtype)
    for step, i in enumerate(cuts):
        for j in cuts[:step]:
            kernels.clear(product[i, j])
            for k in blocks(0, terms, t.depth):
                kernels.gemm(1.0, a[i, k], False, a[j, k], True, product[i, j])
            kernels.copy(product[i, j].T, product[j, i])
    for i in cuts:
        kernels.clear(product[i, i])
        for k in blocks(0, terms, t.depth):
            kernels.syrk(1.0, a[i, k], product[i, i])
        kernels.mirror(product[i, i])
