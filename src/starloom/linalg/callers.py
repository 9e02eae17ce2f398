"""Looks at the program's frames from inside a function of `sl.linalg`."""

import bisect
import dis
import sys
import threading
from functools import lru_cache
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

_LAUNCHERS = ("starloom.", "runpy", "contextlib")  # their handlers let every error through


def depth_of_caller() -> int:
    """As the `stacklevel` of a warning."""
    return sum(1 for _ in takewhile(_is_launcher, (f for f, _ in walk_stack(sys._getframe()))))


def _is_launcher(frame: FrameType) -> bool:
    return getattr(frame.f_globals.get("__spec__"), "name", "").startswith(_LAUNCHERS)


def caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and _is_launcher(frame):
        frame = frame.f_back
    return frame


def could_handle_an_error(frame: FrameType | None) -> bool:
    """If not, an error would end the program, and so it may come late."""
    is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
    if frame is None or is_interactive or threading.current_thread() is not threading.main_thread():
        return True
    _, offsets, dropping = _outline(frame.f_code)
    if bisect.bisect(offsets, frame.f_lasti) in dropping:  # the call is only a test
        return True
    while frame:
        if not _is_launcher(frame) and any(frame.f_lasti in r for r in _outline(frame.f_code)[0]):
            return True
        frame = frame.f_back
    return False


@lru_cache(256)
def _outline(code: CodeType) -> tuple[list[range], list[int], set[int]]:
    """What `try` and `with` cover, each instruction's offset, and those that drop a value."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    return (
        [range(entry.start, entry.end) for entry in bytecode.exception_entries],
        [each.offset for each in instructions],
        {index for index, each in enumerate(instructions) if each.opname == "POP_TOP"},
    )
