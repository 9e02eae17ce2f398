"""Functions that treat each row or each value by itself. The workers run NumPy's code on shares."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import axis_to_share, has_c_order, is_axis, is_lazy
from starloom.runtime.registry import active_run

# None of these can warn, which a worker would do at no line of the program.
ALONG_AN_AXIS = {"sort": -1, "argsort": -1, "argmax": None, "argmin": None}  # the default axes
LOOK_UPS = {"searchsorted": (1, 0), "digitize": (0, 1), "interp": (0, 1)}  # values, sorted table

_WORK = 200.0  # for one element, in flops' worth of time


def along_an_axis(name: str) -> Callable[..., Any]:
    def form(a: Any, axis: Any = ALONG_AN_AXIS[name], *others: Any, **options: Any) -> Any:
        if others or "out" in options or not (_suits(a) and a.ndim > 1 and is_axis(axis, a.ndim)):
            return NotImplemented
        axis = int(axis) % a.ndim
        across = axis_to_share(a.shape, axis)
        return _by_tasks(name, partial(getattr(np, name), axis=axis, **options), a, across)

    return form


def look_up(name: str) -> Callable[..., Any]:
    values_at, table_at = LOOK_UPS[name]

    def form(*arguments: Any, **options: Any) -> Any:
        if len(arguments) < 2 or not _suits(values := arguments[values_at]):
            return NotImplemented
        others = [each for at, each in enumerate(arguments) if at != values_at]
        is_simple = all(type(each) in (str, bool, int, float) for each in options.values())
        if not is_simple or "period" in options or len(arguments) > 2 + (name == "interp"):
            return NotImplemented
        if not all(type(each) in (native.Array, np.ndarray) for each in others):
            return NotImplemented
        table = arguments[table_at]
        if table.ndim != 1 or any(each.size * 4 > values.size for each in others):
            return NotImplemented
        # In a table that is out of order, each search would depend on the one before.
        if "c" in (table.dtype.kind, values.dtype.kind) or not (table[1:] >= table[:-1]).all():
            return NotImplemented
        copies = [np.array(each) for each in others]

        def function(part: Any) -> Any:
            return getattr(np, name)(*copies[:values_at], part, *copies[values_at:], **options)

        return _by_tasks(name, function, values, 0, copies)

    return form


def _suits(a: Any) -> bool:
    is_large = is_lazy(a) and a.ndim > 0 and a.size >= 4 * native.tile_size()
    return bool(is_large and has_c_order(a) and all(a.strides))


def _by_tasks(
    name: str, function: Callable[[Any], Any], a: Any, across: int, tables: Any = ()
) -> Any:
    from starloom.linalg.running import workspace
    from starloom.linalg.workspace import share

    try:  # a batch of none gives the shape, the type and the errors
        empty = function(np.empty([n * (d != across) for d, n in enumerate(a.shape)], a.dtype))
    except (TypeError, ValueError):
        return NotImplemented
    if native.is_split(a) and a.ndim <= 6 and type(empty) is np.ndarray:
        from starloom.arrays.ranks.algebra import in_batches

        return in_batches(function, a, across, empty, tables)
    if a.shape[across] < 2 or (active_run() and not native.can_open_group()):
        return NotImplemented

    def into(source: Any, target: Any) -> None:
        target[...] = function(source)

    with workspace([a], uses_blas=False) as work:
        source = work.take(a)
        result = work.output(tuple(n or a.shape[across] for n in empty.shape), empty.dtype)
        target = work.take(result).swapaxes(0, kept := empty.shape.index(0))
        for part in share(a.shape[across], _WORK * a.size, work.call.cpus):
            rows = source[(*[slice(None)] * across, part)]
            work.apply(name, into, [rows], [target[part].swapaxes(0, kept)])
    return work.result(result)
