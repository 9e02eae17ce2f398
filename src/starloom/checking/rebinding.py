"""Finds `x = x + 1` where `x += 1` was meant."""

import dis
import functools
from types import CodeType


def rebinds(function: object, parameter: str) -> bool:
    """Whether the last thing that it does with the parameter is to assign a new value to it."""
    code = getattr(function, "__code__", None)
    return isinstance(code, CodeType) and parameter in _rebound_in(code)


@functools.lru_cache(1024)
def _rebound_in(code: CodeType) -> frozenset[str]:
    rebound: set[str] = set()
    made_new = False
    for instruction in dis.get_instructions(code):
        if "_FAST" in instruction.opname:  # newer Pythons fuse two of these into one
            names = instruction.argval
            first, *others = names if isinstance(names, tuple) else [names]
            if instruction.opname.startswith("STORE_FAST") and made_new:
                rebound.add(first)
            else:
                rebound.discard(first)
            rebound.difference_update(others)
        made_new = instruction.opname == "BINARY_OP" and instruction.argrepr[-1] not in "=]"
    return frozenset(rebound)
