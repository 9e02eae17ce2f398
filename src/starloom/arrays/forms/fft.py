"""Fourier transforms. Each axis is a batch of NumPy's own transforms, which the workers share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import axis_to_share, is_axis, is_integer, is_lazy
from starloom.runtime.registry import active_run

_ONE_AXIS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
NAMES = (*_ONE_AXIS, *(f"{name}{axes}" for name in _ONE_AXIS[:4] for axes in "2n"))

Step = tuple[str, int | None, int]  # the name of a transform, its length and its axis


def form(name: str) -> Callable[..., Any]:
    def of_one_axis(
        a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None
    ) -> Any:
        return _transform(a, [(name, n, axis)], norm) if out is None else NotImplemented

    def of_axes(
        a: Any,
        s: Any = None,
        axes: Any = (-2, -1) if name[-1] == "2" else None,
        norm: Any = None,
        out: Any = None,
    ) -> Any:
        if not is_lazy(a) or out is not None or (axes is None and s is not None):
            return NotImplemented
        axes = list(range(a.ndim)) if axes is None else axes
        if not (_is_list_of_integers(axes) and all(is_axis(axis, a.ndim) for axis in axes)):
            return NotImplemented
        if s is not None and not (_is_list_of_integers(s) and len(s) == len(axes)):
            return NotImplemented
        lengths = [a.shape[axis] for axis in axes] if s is None else s
        complex_name, last = name[:-1].replace("r", ""), name[:-1]
        steps: list[Step] = [(complex_name, n, axis) for n, axis in zip(lengths, axes, strict=True)]
        steps[-1] = last, None if last == "irfft" and s is None else lengths[-1], axes[-1]
        return _transform(a, steps if last == "irfft" else steps[::-1], norm)

    return of_one_axis if name in _ONE_AXIS else of_axes


def _is_list_of_integers(values: object) -> bool:
    return isinstance(values, tuple | list) and bool(values) and all(map(is_integer, values))


def _transform(a: Any, steps: list[Step], norm: Any) -> Any:
    if not is_lazy(a) or a.ndim < 2 or a.size < native.tile_size() or a.dtype.char not in "fdFD":
        return NotImplemented
    plan, shape, dtype = [], list(a.shape), a.dtype
    for name, n, axis in steps:
        if not is_axis(axis, a.ndim) or not (n is None or (is_integer(n) and n > 0)):
            return NotImplemented
        function, axis = partial(getattr(np.fft, name), n=n, axis=axis, norm=norm), axis % a.ndim
        across = axis_to_share(shape, axis)
        try:  # a batch of no transforms gives the shape, the type and the errors
            empty = function(
                np.empty([0 if d == across else m for d, m in enumerate(shape)], dtype)
            )
        except (TypeError, ValueError):
            return NotImplemented
        shape[axis], dtype = empty.shape[axis], empty.dtype
        plan.append((name, function, across, tuple(shape), dtype))
    if native.is_split(a) and a.ndim <= 6:
        from starloom.arrays.ranks.algebra import transform

        return transform(a, [(function, shape, dtype) for _, function, _, shape, dtype in plan])
    if (active_run() and not native.can_open_group()) or shape[across] < 2:
        return NotImplemented
    return _by_tasks(a, plan)


def _by_tasks(a: Any, plan: list[tuple[str, Any, int, tuple[int, ...], Any]]) -> Any:
    from starloom.linalg.running import workspace
    from starloom.linalg.workspace import share

    # As in NumPy, the results are laid out like the input.
    order = sorted(range(a.ndim), key=lambda d: -abs(a.strides[d]))
    back = [order.index(d) for d in range(a.ndim)]
    with workspace([a], uses_blas=False) as work:
        source, result = work.take(a), None
        for name, function, across, shape, dtype in plan:
            target = source
            if result is None or (source.shape, source.dtype) != (shape, dtype):
                result = work.output(tuple(shape[d] for d in order), dtype)
                target = work.take(result).transpose(back)
            for part in share(shape[across], 100.0 * math.prod(shape), work.call.cpus):
                index = (*[slice(None)] * across, part)
                inputs = [] if target is source else [source[index]]
                work.apply(name, partial(_into_last, function), inputs, [target[index]])
            source = target
    return native.as_owner(work.result(result).transpose(back))


def _into_last(function: Callable[..., Any], *arrays: Any) -> None:
    if (result := function(arrays[0], out=arrays[-1])) is not arrays[-1]:  # hfft ignores `out`
        arrays[-1][...] = result
