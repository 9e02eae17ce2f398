"""`sl.Array`: NumPy's arrays, with operations that are recorded, fused and run on all cores."""

from starloom._core import arrays as native
from starloom.arrays import hooks, methods, table
from starloom.arrays.workers import wait
from starloom.data import budget

__all__ = ["Array", "wait"]

Array = native.Array

budget.ensure_default()
native.install(hooks)
table.register_functions()
methods.attach()
