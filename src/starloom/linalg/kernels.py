"""The tasks that the algorithms are made of. Importing this loads SciPy's BLAS."""

from numpy.linalg import LinAlgError
from scipy.linalg import cython_blas, cython_lapack

from starloom.runtime import In, InOut, Out, capsule_address, native, task, tile_kernels

_routines = {**vars(cython_blas)["__pyx_capi__"], **vars(cython_lapack)["__pyx_capi__"]}
_kernels = tile_kernels(lambda name: capsule_address(_routines[name]))


def _not_positive_definite(order: int) -> LinAlgError:
    return LinAlgError(
        f"Matrix is not positive definite: its leading minor of order {order} "
        "is not positive and finite"
    )


# a = cholesky(a), with zeros above the diagonal; `first_row` is for the error message
potrf = task(
    native(_kernels["potrf"], error=_not_positive_definite), name="potrf", modes={"a": InOut}
)
# b = inverse(t) @ b, for a `lower` or upper triangle t
trsm = task(_kernels["trsm"], name="trsm", modes={"b": InOut})
# c -= a @ a.T, on and below the diagonal
syrk = task(_kernels["syrk"], name="syrk", modes={"c": InOut})
# c = alpha * a @ b + beta * c
gemm = task(_kernels["gemm"], name="gemm", modes={"c": InOut})


@task
def copy(source: In, target: Out) -> None:
    target[...] = source


@task
def clear(target: Out) -> None:
    target[...] = 0
