"""Large random arrays, with NumPy's numbers. Each rank keeps only its own part of the stream."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.functions import wrap
from starloom.arrays.ranks.parts import Runs, large_shape

_AT_ONCE = 1 << 16  # numbers
_BY_PARAMETERS = {
    0: "random random_sample standard_normal standard_exponential standard_cauchy",
    1: "exponential poisson rayleigh standard_gamma standard_t chisquare weibull geometric",
    2: "uniform normal lognormal integers randint gamma beta binomial laplace logistic gumbel",
}
# The position of `size` among each one's arguments. None if they are the shape.
SIZE_AT: dict[str, int | None] = {
    name: count for count, names in _BY_PARAMETERS.items() for name in names.split()
} | dict.fromkeys(["rand", "randn"])


def form(kind: type, name: str) -> Callable[..., Any]:
    """For a method of NumPy's own class."""
    # The methods that it calls in turn must give plain arrays too.
    method, at = wrap(getattr(kind, name), overrides=True, gives_plain=True), SIZE_AT[name]

    def draw_array(source: Any, *args: Any, **options: Any) -> Any:
        if at is None:
            size, before, after = args, (), ()
        elif len(args) > at:
            size, before, after = args[at], args[:at], args[at + 1 :]
        else:
            size, before, after = options.pop("size", None), args, ()
        given = (*before, *after, *options.values())
        if not (shape := large_shape(size)) or not all(map(_is_scalar, given)):
            return NotImplemented

        def draw(count: int) -> Any:
            if at is None or len(args) > at:
                return method(source, *before, count, *after, **options)
            return method(source, *before, size=count, **options)

        dtype = draw(0).dtype
        # Narrower integers share a word of the stream only within one call.
        if dtype.itemsize < 4 or (result := native.split_empty(shape, dtype, False)) is None:
            return NotImplemented
        is_legacy = kind is np.random.RandomState
        bits = source._bit_generator if is_legacy else source.bit_generator
        state = source.get_state(legacy=False) if is_legacy else bits.state
        native.compare_later(repr((name, given)).encode() + _plain(state).encode())
        takes_one_word = name in ("random", "uniform") and dtype == np.float64
        can_jump = takes_one_word and bits.state["bit_generator"] in ("PCG64", "PCG64DXSM")
        skip = partial(_jump, bits) if can_jump else partial(_discard, draw)
        done = 0
        for first, run in Runs(result, writes=True).in_pieces(_AT_ONCE):
            skip(first - done)
            run[:], done = draw(len(run)), first + len(run)
        skip(math.prod(shape) - done)
        return result

    return draw_array


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | type | np.number | np.dtype)


def _plain(state: Any) -> str:
    """With no element left out."""
    if isinstance(state, dict):
        return repr({name: _plain(value) for name, value in state.items()})
    return repr(state.tolist() if isinstance(state, np.ndarray) else state)


def _discard(draw: Callable[[int], object], count: int) -> None:
    for done in range(0, count, _AT_ONCE):
        draw(min(count - done, _AT_ONCE))


def _jump(bits: Any, count: int) -> None:
    if count:
        kept = bits.state  # `advance` drops half a word that an earlier call has left
        bits.state = kept | {"state": bits.advance(count).state["state"]}
