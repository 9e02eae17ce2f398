"""`sl.Array`: NumPy's arrays, with operations that are recorded, fused and run on all cores."""

from starloom._core import arrays as native
from starloom.arrays import hooks, methods, table
from starloom.arrays.workers import wait

__all__ = ["Array", "wait"]

Array = native.Array

native.install(hooks)
table.register_functions()
methods.attach()
