"""The algorithms, as sequential loops over tiles. They submit tasks and do not wait."""

from typing import Any

from numpy.typing import NDArray

from starloom._core import Future
from starloom.linalg.kernels import clear, copy, gemm_trsm, has_gemm, product_kernel
from starloom.linalg.tiling import Tiling

Matrix = NDArray[Any]


def blocks(size: int, tile: int) -> list[slice]:
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def copy_rows(source: Matrix, target: Matrix, tile: int, lower_only: bool = False) -> None:
    for i in blocks(len(source), tile):
        columns = slice(i.stop if lower_only else None)
        copy(source[i, columns], target[i, columns])


def clear_upper_tiles(a: Matrix, tile: int) -> None:
    # Nothing waits for these, so they can fill the gaps when workers run short of other tasks.
    for i in blocks(len(a), tile)[:-1]:
        clear.options(priority=-1)(a[i, i.stop :])


def factorise(a: Matrix, tiling: Tiling) -> list[Future[None]]:
    """Replace the lower triangle by its Cholesky factor. Returns the tasks that can fail.

    Finishing one column at a time puts the critical path first, and lets a device that can't hold
    the matrix write each tile back only once.
    """
    potrf, trsm, syrk, gemm = tiling.kernels
    cuts = blocks(len(a), tiling.size)
    pivots = []
    for step, j in enumerate(cuts):
        # The newest column comes apart, so that the rest is off the critical path.
        if step:
            newest = cuts[step - 1]
            for k in [*blocks(newest.start, tiling.depth), newest]:
                syrk(a[j, k], a[j, j])
        pivots.append(potrf(a[j, j], j.start))
        # A fused update can't start before the pivot is done, so short columns would idle workers.
        earlier = blocks(j.start, tiling.depth)
        last = earlier.pop() if step and len(cuts) - step > tiling.fuse_from else None
        for i in cuts[step + 1 :]:
            for k in earlier:
                gemm(-1.0, a[i, k], False, a[j, k], True, a[i, j])
            if last:
                gemm_trsm(a[i, last], a[j, last], a[j, j], a[i, j])
            else:
                trsm(a[j, j], True, a[i, j], False)
    return pivots


def substitute(factor: Matrix, b: Matrix, transposed: bool, tiling: Tiling) -> None:
    """Replace b by inverse(factor) @ b, or by inverse(factor.T) @ b."""
    _, trsm, _, gemm = tiling.kernels
    cuts = blocks(len(factor), tiling.size)[:: -1 if transposed else 1]
    for j in blocks(b.shape[1], tiling.size):
        for step, k in enumerate(cuts):
            trsm(factor[k, k], transposed, b[k, j], True)
            for i in cuts[step + 1 :]:
                t = factor[k, i] if transposed else factor[i, k]
                gemm(-1.0, t, transposed, b[k, j], False, b[i, j])


def multiply(a: Matrix, b: Matrix, c: Matrix, tiling: Tiling) -> None:
    """Add a @ b to c."""
    add_product = product_kernel(c.dtype, tiling.kinds)
    # NumPy's loop for integers does nothing to stay in the cache.
    depth = tiling.depth if has_gemm(c.dtype) else tiling.size
    for i in blocks(c.shape[0], tiling.size):
        for j in blocks(c.shape[1], tiling.size):
            for k in blocks(len(b), depth):
                add_product(a[i, k], b[k, j], c[i, j])
