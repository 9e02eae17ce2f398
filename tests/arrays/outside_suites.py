"""A pytest plug-in that runs other projects' tests on `starloom.numpy`.

Tiles are tiny unless USUAL_SIZES is set, which leaves most of them to the paths of small arrays.
"""

import os
from pathlib import Path

import numpy

from starloom._core import arrays as native
from starloom.api import products
from starloom.launch.redirection import redirect_numpy
from starloom.linalg import running


def pytest_configure():
    import starloom.numpy  # noqa: F401

    if not os.environ.get("USUAL_SIZES"):
        native.set_limits(1, 4, 8, 16, 64, 1e-3)
        running.forced_tile, products.LEAST_WORK = 2, 0
    redirect_numpy(Path(numpy.__file__).parent.glob("*/tests"))
