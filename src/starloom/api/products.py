"""Tells quickly which products go straight to BLAS, since describing one can take as long."""

from typing import Any

from starloom._core import active_session

# In flops. Below this, starting the workers takes longer than the work does.
LEAST_WORK = 3e7
_MOST_REMEMBERED = 1024

_slower_on_tiles: set[object] = set()


def is_for_library(a: Any, b: Any) -> bool:
    """False if that is not known. Both must be arrays."""
    if not (0 < a.ndim < 3 and 0 < b.ndim < 3 and a.dtype.char in "fdFD") or active_session():
        return False
    flops = 2 * a.size * (b.shape[1] if b.ndim == 2 else 1)
    return flops < LEAST_WORK or _key(a, b) in _slower_on_tiles


def note_slower_on_tiles(a: Any, b: Any) -> None:
    if len(_slower_on_tiles) >= _MOST_REMEMBERED:
        _slower_on_tiles.clear()
    _slower_on_tiles.add(_key(a, b))


def _key(a: Any, b: Any) -> object:
    return a.shape, b.shape, a.dtype, b.dtype, type(a), type(b)
