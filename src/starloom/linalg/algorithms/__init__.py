"""The algorithms, as sequential loops over tiles. They submit tasks and do not wait.

Each serves one process, devices and ranks. Those differ only in the `Workspace` and the `Tiling`.
"""

from starloom.linalg.algorithms.householder import lstsq, qr
from starloom.linalg.algorithms.lu import (
    PIVOT,
    determinant,
    inv,
    lu_factor,
    lu_solve,
    solve,
    solve_small_stack,
)
from starloom.linalg.algorithms.positive_definite import (
    cho_solve,
    cholesky,
    solve_positive_definite,
)
from starloom.linalg.algorithms.products import matmul
from starloom.linalg.algorithms.triangles import solve_triangular

__all__ = [
    "PIVOT",
    "cho_solve",
    "cholesky",
    "determinant",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "matmul",
    "qr",
    "solve",
    "solve_positive_definite",
    "solve_small_stack",
    "solve_triangular",
]
