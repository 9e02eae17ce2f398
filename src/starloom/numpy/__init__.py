"""NumPy, with arrays whose operations are fused and run on all cores.

`import starloom.numpy as np` is the only change that a program needs.
"""

import sys as _sys

import numpy as _numpy

from starloom.arrays.mirror import reflect as _reflect

_reflect(_sys.modules[__name__], _numpy)
