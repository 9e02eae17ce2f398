"""Chooses how much of a matrix one task takes, and the devices that the tasks go to."""

import math
import operator
from typing import NamedTuple

from starloom.linalg.windows import blocks
from starloom.runtime.routine import Routine

# From this size on, a tile on one CPU core takes so long that a GPU would sit waiting for it.
_GPU_ONLY_TILE = 1024
_TILES_ON_DEVICE = 16
_EVERYWHERE = ("cpu", "cuda", "opencl")
_LEAF_ELEMENTS = 1 << 16
WHOLE = 2**40


class Tiling(NamedTuple):
    """The other lengths are multiples of `size`. Tasks that span many tiles suit BLAS, but a device
    or a rank needs each task to take the same tiles that it holds."""

    size: int
    height: int  # of the block that one task updates
    width: int
    depth: int  # how many terms of a product one task adds up
    # So many terms are added to the whole result before the next. Few let a rank soon drop the
    # copies that it receives, and many let a device finish with each tile in one visit.
    sweep: int = WHOLE
    kinds: tuple[str, ...] = ("cpu",)
    fuse_from: float = math.inf  # with this many tiles below a pivot, one task updates and solves

    @property
    def is_free(self) -> bool:
        """Whether an algorithm may choose other lengths."""
        return self.depth == WHOLE

    def columns_after(self, panel: slice, end: int) -> list[slice]:
        """The next panel comes apart, so that it is factorised while the rest is updated."""
        after = blocks(panel.stop, end, self.size)[0].stop if panel.stop < end else end
        return blocks(panel.stop, after, self.size) + blocks(after, end, self.width)


def choose(call: Routine, tile: int | None, extent: float, itemsize: int) -> Tiling:
    """`extent` is the side of a square with the area that workers can share."""
    gpu_bytes = call.capacity_of("cuda")
    if tile is not None:
        size = operator.index(tile)
    elif gpu_bytes:
        fitting = math.sqrt(gpu_bytes / _TILES_ON_DEVICE / itemsize)
        size = _rounded(min(max(extent / 8, _GPU_ONLY_TILE), fitting, 4096))
    else:
        # Large tiles make BLAS efficient, and many tiles keep all workers busy.
        share = extent / math.sqrt(max(call.cpus, 1))
        size = _rounded(min(max(share / 7.5, min(share / 3, 256)), 1024))

    if min(size, extent) >= _GPU_ONLY_TILE and 3 * size * size * itemsize <= gpu_bytes:
        return Tiling(size, size, size, size, kinds=("cuda",))
    if tile is not None or gpu_bytes or call.capacity_of("opencl"):
        return Tiling(size, size, size, size, kinds=_EVERYWHERE)
    return Tiling(size, size, size, WHOLE)


def for_cholesky(call: Routine, tiling: Tiling, n: int) -> Tiling:
    if not tiling.is_free:
        return tiling
    if n / tiling.size < 4 * call.cpus:  # many workers need short updates to share
        return tiling._replace(depth=tiling.size)
    return tiling._replace(fuse_from=call.cpus if call.can_run("gemm_trsm") else math.inf)


def for_panels(call: Routine, tiling: Tiling, rows: int, columns: int, steps: int) -> Tiling:
    """For `steps` rows or columns that are finished a panel at a time. A panel has one worker."""
    if not tiling.is_free:
        return tiling
    size = min(max(steps // (8 * call.cpus) // 32 * 32, 64 if call.cpus < 8 else 96), 256)
    across = min(3 * call.cpus, max(columns // size, 1))
    down = min(-(-2 * call.cpus // across), max(rows // 256, 1))
    height, width = (
        -(-n // (parts * size)) * size for n, parts in [(rows, down), (columns, across)]
    )
    return Tiling(size, max(height, size), max(width, size), size)


def band(tiling: Tiling, rows: int, columns: int) -> int:
    """The rows in one leaf of a QR's tree, or zero if the matrix is not tall enough for one.

    A leaf should fit the cache. Each is as much extra work as its triangle is of its rows.
    """
    least = (
        max(16 * columns, _LEAF_ELEMENTS // columns)
        if tiling.is_free
        else max(4 * columns, tiling.size)
    )
    return least if rows >= 2 * least else 0


def for_leaf(tiling: Tiling, columns: int) -> Tiling:
    return Tiling(64 if columns <= 256 else 128, WHOLE, WHOLE, WHOLE) if tiling.is_free else tiling


def for_product(call: Routine, tiling: Tiling, rows: int, columns: int) -> Tiling:
    """Equal blocks, as nearly square as their number allows, and the same for each worker."""
    if not tiling.is_free:
        return tiling
    count = call.cpus * min(max(rows * columns // (call.cpus * 1200**2), 1), 16)
    down = min(
        (n for n in range(count, 0, -1) if count % n == 0),
        key=lambda n: rows / n + columns * n / count,
    )
    height, width = (
        -(-n // (16 * parts)) * 16 for n, parts in [(rows, down), (columns, count // down)]
    )
    return tiling._replace(height=max(height, 1), width=max(width, 1))


def _rounded(ideal: float) -> int:
    return max(int(ideal) // 64 * 64, 128)
