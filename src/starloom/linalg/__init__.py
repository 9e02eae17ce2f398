"""Tiled dense linear algebra on ordinary arrays, in float32 and float64.

Each function uses the active runtime or starts one, and returns a finished array.
"""

from starloom.linalg.api import cholesky, matmul, solve

__all__ = ["cholesky", "matmul", "solve"]
