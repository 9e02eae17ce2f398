"""Dense linear algebra on ordinary arrays, with NumPy's names and results.

Each function uses the active runtime or starts one, and returns a finished array.
"""

from starloom.linalg.api import cholesky, matmul, solve

__all__ = ["cholesky", "matmul", "solve"]
