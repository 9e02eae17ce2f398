"""NumPy, with arrays whose operations are fused and run on all cores.

`import starloom.numpy as np` is the only change that a program needs.
"""

import sys as _sys

import numpy as _numpy

from starloom.arrays.mirror import reflect as _reflect
from starloom.runtime.launcher import may_split_arrays as _may_split_arrays

_reflect(_sys.modules[__name__], _numpy)

if _may_split_arrays():
    from starloom.arrays.ranks.joining import join as _join

    _join()
