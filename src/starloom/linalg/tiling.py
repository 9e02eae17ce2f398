"""Chooses the tile size, and the devices that the tiles go to."""

import math
import operator

from starloom.linalg.kernels import Kernels, kernels_on
from starloom.runtime import Routine

# From this size on, a tile on one CPU core takes so long that a GPU would sit waiting for it.
_GPU_ONLY_TILE = 1024
_TILES_ON_DEVICE = 16


def choose(call: Routine, tile: int | None, extent: float, itemsize: int) -> tuple[int, Kernels]:
    """`extent` is the side of a square with the area that workers can share."""
    gpu_bytes = call.capacity_of("cuda")
    if tile is not None:
        if (tile := operator.index(tile)) < 1:
            raise ValueError(f"tile must be at least 1, not {tile}")
    elif gpu_bytes:
        fitting = math.sqrt(gpu_bytes / _TILES_ON_DEVICE / itemsize)
        tile = _rounded(min(max(extent / 8, _GPU_ONLY_TILE), fitting, 4096))
    else:
        # Large tiles make BLAS efficient, and many tiles keep all workers busy.
        tile = _rounded(min(extent / (4 * math.sqrt(max(call.cpus, 1))), 1024))
    if min(tile, extent) >= _GPU_ONLY_TILE and 3 * tile * tile * itemsize <= gpu_bytes:
        return tile, kernels_on("cuda")
    return tile, kernels_on("cpu", "cuda", "opencl")


def _rounded(ideal: float) -> int:
    return max(int(ideal) // 64 * 64, 128)
