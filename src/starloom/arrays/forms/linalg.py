"""`numpy.linalg` and large products, by the algorithms of `sl.linalg`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_lazy
from starloom.runtime.registry import active_run

TILED = ("cholesky", "solve", "inv", "det", "slogdet", "qr", "lstsq")
# LAPACK does these with its own threads.
THREADED = ("eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals", "pinv", "matrix_rank", "cond")


def form(name: str) -> Callable[..., Any]:
    return partial(by_tiles if name in TILED else _with_all_cores, name)


def by_tiles(name: str, /, *arguments: Any, **options: Any) -> Any:
    from starloom.linalg import like_numpy, running  # which most programs never need
    from starloom.linalg.algorithms.householder import OutOfRangeError

    if active_run() and not native.can_open_group():
        return NotImplemented
    try:
        problem = getattr(like_numpy, name)(*arguments, **options)
    except (AttributeError, TypeError, ValueError):  # such as a list, or an error in NumPy's words
        return NotImplemented
    with suppress(OutOfRangeError):
        if problem and running.uses_workers(problem, None):
            return running.run_tiles(problem, None)
    if problem is None and name != "matmul":
        return _with_all_cores(name, *arguments, **options)
    native.wait_for_groups()
    return NotImplemented


def _with_all_cores(name: str, /, *arguments: Any, **options: Any) -> Any:
    if not (active_run() and arguments and is_lazy(arguments[0]) and native.can_open_group()):
        native.wait_for_groups()  # BLAS has one thread while those run
        return NotImplemented
    from starloom.linalg import running

    operands = [each for each in arguments if is_lazy(each) or type(each) is np.ndarray]
    if operands[0].size < 128**2 or len(operands) < len(arguments) - 1:
        return NotImplemented
    rest = arguments[len(operands) :]

    def call(*arrays: Any) -> Any:
        return getattr(np.linalg, name)(*arrays, *rest, **options)

    result = running.run_library(name, call, operands)
    if not isinstance(result, tuple):
        return native.adopt(result)
    return getattr(result, "_make", tuple)(map(native.adopt, result))  # outside starloom
