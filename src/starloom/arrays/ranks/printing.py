"""Prints a split array from the few elements that NumPy shows."""

import itertools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.functions import wrap

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python has the name from 3.13 on


def printing(values: Any, target: Any, at: tuple[slice, ...]) -> None:
    target[at] = values


_copy_into = wrap(printing, only_reads=1)  # reports give its name


def form(original: Callable[..., str]) -> Callable[..., Any]:
    def show(array: Any, *others: Any, **options: Any) -> Any:
        settings = np.get_printoptions()
        if others or options or not native.is_split(array) or array.size <= settings["threshold"]:
            return NotImplemented
        if not (edge := settings["edgeitems"]) or settings.get("override_repr"):
            return NotImplemented
        # It has pages only where it is written.
        room = mmap.mmap(-1, array.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        stand_in = np.frombuffer(room, array.dtype).reshape(array.shape)
        ends = [
            [slice(edge), slice(-edge, None)] if length > 2 * edge else [slice(None)]
            for length in array.shape
        ]
        for corner in itertools.product(*ends):
            _copy_into(array[corner].copy(), stand_in, corner)
        return original(stand_in)

    return show
