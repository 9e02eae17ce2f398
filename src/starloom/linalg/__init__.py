"""Dense linear algebra on all cores, with NumPy's and SciPy's names and results.

On ordinary arrays a function returns finished ones, and on sl.Arrays it does not wait.
"""

from starloom.linalg.api import (
    cho_solve,
    cholesky,
    det,
    inv,
    lstsq,
    lu_factor,
    lu_solve,
    matmul,
    qr,
    slogdet,
    solve,
    solve_triangular,
)

__all__ = [
    "cho_solve",
    "cholesky",
    "det",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "matmul",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
]
