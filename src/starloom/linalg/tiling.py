"""Chooses the tile size, and the devices that the tiles go to."""

import math
import operator
from typing import NamedTuple

from starloom.linalg.kernels import Kernels, kernels_on
from starloom.runtime.routine import Routine

# From this size on, a tile on one CPU core takes so long that a GPU would sit waiting for it.
_GPU_ONLY_TILE = 1024
_TILES_ON_DEVICE = 16


class Tiling(NamedTuple):
    size: int
    depth: int  # how many terms of a product one task adds up: a multiple of the size
    kinds: tuple[str, ...]  # of device
    # With this many tiles below a pivot, one task updates and solves each.
    fuse_from: float = math.inf

    @property
    def kernels(self) -> Kernels:
        return kernels_on(*self.kinds)


def choose(call: Routine, tile: int | None, extent: float, itemsize: int) -> Tiling:
    """`extent` is the side of a square with the area that workers can share."""
    gpu_bytes = call.capacity_of("cuda")
    if tile is not None:
        if (size := operator.index(tile)) < 1:
            raise ValueError(f"tile must be at least 1, not {tile}")
    elif gpu_bytes:
        fitting = math.sqrt(gpu_bytes / _TILES_ON_DEVICE / itemsize)
        size = _rounded(min(max(extent / 8, _GPU_ONLY_TILE), fitting, 4096))
    else:
        # Large tiles make BLAS efficient, and many tiles keep all workers busy.
        share = extent / math.sqrt(max(call.cpus, 1))
        size = _rounded(min(max(share / 7.5, min(share / 3, 256)), 1024))

    if min(size, extent) >= _GPU_ONLY_TILE and 3 * size * size * itemsize <= gpu_bytes:
        return Tiling(size, size, ("cuda",))
    # One long update of a tile is faster than many short ones. But a device needs its inputs to be
    # the same tiles that it holds, and many workers need the short ones to share.
    cpus_alone = not (gpu_bytes or call.capacity_of("opencl"))
    whole_rows = tile is None and cpus_alone and extent / size >= 4 * call.cpus
    if whole_rows:
        fuse_from = call.cpus if call.can_run("gemm_trsm") else math.inf
        return Tiling(size, size * 64, ("cpu",), fuse_from)
    return Tiling(size, size, ("cpu", "cuda", "opencl"))


def _rounded(ideal: float) -> int:
    return max(int(ideal) // 64 * 64, 128)
