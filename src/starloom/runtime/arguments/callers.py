"""Whether the program itself draws from a generator that its tasks draw from."""

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from starloom.runtime.arguments import generators
from starloom.runtime.arguments.code import Study, Use, is_own_function, study
from starloom.runtime.arguments.origins import is_own_file

_HARMLESS = frozenset({"spawn", "bit_generator", "jumped"})  # they don't advance the stream


def program_draws_from(states: list[object]) -> bool:
    """Looks at the functions that are making this call, and at the helpers that they name."""
    wanted = set(map(id, states))
    seen: set[object] = set()
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code, names = frame.f_code, frame.f_globals
        if is_own_file(code.co_filename, names.get("__name__")):
            found = _study_caller(code, names.get("__name__"))
            variables = [(use, names.get(use.name)) for use in found.uses if use.cell < 0]
            # Looking at a frame's locals keeps them alive for longer, so it is done only if needed.
            if own := [use for use in found.parameters.values() if _may_draw(use)]:
                variables += [(use, frame.f_locals.get(use.name)) for use in own]
            for use, value in variables:
                if not wanted.isdisjoint(map(id, _drawn_from(use, value, seen))):
                    return True
        frame = frame.f_back
    return False


@functools.lru_cache(256)
def _study_caller(code: CodeType, module: object) -> Study:
    return Study(code, module, as_caller=True)


def _may_draw(use: Use) -> bool:
    return any(name in _draws() or _may_draw(inner) for name, inner in use.attributes.items())


@functools.cache
def _draws() -> frozenset[str]:
    import random

    import numpy.random

    kinds = (random.Random, numpy.random.Generator, numpy.random.RandomState)
    return frozenset(name for kind in kinds for name in dir(kind) if name[0] != "_") - _HARMLESS


def _drawn_from(use: Use, value: Any, seen: set[object]) -> Iterator[object]:
    if is_own_function(value):
        if value not in seen:
            seen.add(value)
            for inner in study(value).uses:
                if inner.cell == -1:
                    yield from _drawn_from(inner, value.__globals__.get(inner.name), seen)
    elif isinstance(value, ModuleType) or (callable(value) and not use.attributes):
        yield from map(generators.state_of, use.generators(value))
    elif not _may_draw(use):
        return
    elif (state := generators.state_of(value)) is not None:
        yield state
    else:
        for name, inner in use.attributes.items():
            yield from _drawn_from(inner, getattr(value, "__dict__", {}).get(name), seen)
