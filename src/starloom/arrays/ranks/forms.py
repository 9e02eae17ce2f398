"""Says which of NumPy's functions have a form of their own while arrays are split."""

from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays import classes
from starloom.arrays.forms import linalg
from starloom.arrays.functions import function_for
from starloom.arrays.ranks import creation, drawing, npy, printing, selecting


def _factorise(name: str, /, *args: Any, **options: Any) -> Any:
    count = 2 if name in ("solve", "lstsq") else 1
    if len(args) < count or not native.is_split(args[0]):
        return NotImplemented
    from starloom.arrays.ranks import factorising  # which most programs never need

    return factorising.solve(name, args[:count], args[count:], options)


def install() -> None:
    by_numpys_code = creation.by_numpys_code
    functions: dict[Any, Any] = {
        np.arange: creation.arange,
        np.linspace: creation.linspace,
        np.eye: creation.eye,
        np.identity: creation.identity,
        np.indices: by_numpys_code(np.indices, lambda dimensions, *_, **__: dimensions),
        np.fromfunction: by_numpys_code(np.fromfunction, lambda function, shape, **_: shape),
        np.tri: by_numpys_code(np.tri, lambda n, m=None, *_, **__: (n, m or n)),
        np.argmin: selecting.search(np.argmin),
        np.argmax: selecting.search(np.argmax),
        np.save: npy.save,
        np.load: npy.load,
    }
    functions |= {f: creation.in_fortran_order(f) for f in (np.empty, np.zeros, np.ones, np.full)}
    functions |= {f: npy.written_once(f) for f in (np.savetxt, np.savez, np.savez_compressed)}
    functions |= {getattr(np.linalg, name): partial(_factorise, name) for name in linalg.TILED}
    for name in drawing.SIZE_AT:
        for kind in (np.random.Generator, np.random.RandomState):
            if name in vars(kind):
                ours = vars(classes.generator_class(kind))[name]
                native.set_form_on_ranks(ours, drawing.form(kind, name))
        if shared := getattr(np.random, name, None):
            functions[shared] = partial(drawing.form(np.random.RandomState, name), shared.__self__)
    for original, form in functions.items():
        native.set_form_on_ranks(function_for(original), form)

    methods = {"__repr__": printing.form(repr), "__str__": printing.form(str)}
    methods |= {name: functions[getattr(np, name)] for name in ("argmin", "argmax")}
    for name, form in (methods | {"tofile": npy.written_once(np.ndarray.tofile, 1)}).items():
        native.set_form_on_ranks(vars(native.Array)[name], form)
    grid = by_numpys_code(type(np.mgrid).__getitem__, creation.shape_of_grid)
    native.set_form_on_ranks(classes.indexed(np.mgrid).get, partial(grid, np.mgrid))
