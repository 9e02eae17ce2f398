"""Finds the BLAS and LAPACK that the kernels call."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

from numpy.linalg import _umath_linalg

from starloom.tasks.native_body import capsule_address


def finder() -> Callable[[str], int]:
    """Gives a routine's address by its name, such as "dgemm".

    NumPy's library is loaded already, and importing SciPy's takes longer than most calls do.
    """
    library = ctypes.CDLL(_umath_linalg.__file__)
    for prefix, suffix in itertools.product(("scipy_", ""), ("_64_", "_")):
        if all(hasattr(library, prefix + name + suffix) for name in ("cgemv", "clarfg")):
            return lambda name: _address(library[prefix + name + suffix])
    from scipy.linalg import cython_blas, cython_lapack

    capsules = vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"]
    return lambda name: capsule_address(capsules[name])


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
