"""`python under_cupy.py SCRIPT ARGS...` runs a NumPy script with CuPy's arrays.

As in a port by hand, scalars and tables of constants stay on the host. Random numbers come from
NumPy's generator, so that the results can be compared.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import numpy


def _is_on_host(value: Any) -> bool:
    return all(map(_is_on_host, value)) if isinstance(value, list) else numpy.isscalar(value)


class _Generator:
    def __init__(self, seed: int) -> None:
        self._own = numpy.random.default_rng(seed)

    def __getattr__(self, name: str) -> Any:
        def draw(*args: Any, **options: Any) -> Any:
            values = getattr(self._own, name)(*args, **options)
            return cupy.asarray(values) if numpy.ndim(values) > 1 else values

        return draw


class _Namespace:
    random = SimpleNamespace(default_rng=_Generator, Generator=_Generator)

    def __getattr__(self, name: str) -> Any:
        theirs = getattr(cupy, name)

        def either(*args: Any, **options: Any) -> Any:
            function = getattr(numpy, name) if all(map(_is_on_host, args)) else theirs
            return function(*args, **options)

        chooses = name == "array" or isinstance(getattr(numpy, name), numpy.ufunc)
        setattr(self, name, either if chooses else theirs)
        return getattr(self, name)


del sys.argv[0]
source = Path(sys.argv[0]).read_text().replace("import numpy as np", "")
exec(compile(source, sys.argv[0], "exec"), {"__name__": "__main__", "np": _Namespace()})
cupy.cuda.runtime.deviceSynchronize()
