"""Floating-point warnings of operations that run after their line has passed."""

import enum
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy._core import umath

from starloom.arrays.loops import UFUNCS
from starloom.runtime.hooks import line_of

# In the order of NumPy's flags.
_ERRORS = {
    "divide": "divide by zero",
    "over": "overflow",
    "under": "underflow",
    "invalid": "invalid value",
}
_state: Any = warnings  # from Python 3.14 on, a context may have filters of its own
_VARIABLES = [umath._extobj_contextvar]
_VARIABLES += [_state._warnings_context] if hasattr(_state, "_warnings_context") else []
_shown: set[tuple[str, str, int]] = set()


class Timing(enum.IntEnum):
    LATER = 0
    AT_ITS_LINE = 1  # the warning would be raised, or recorded
    IN_NUMPY = 2  # the error state asks for more than a warning


class Settings(NamedTuple):
    modes: tuple[str, ...]  # for each of the errors
    filters: tuple[Any, ...]
    timing: Timing
    watched: int = 0  # NumPy's flags for the errors that may show


def warning_settings() -> tuple[object, ...]:
    """Those in force, and then the objects through which a change to them shows."""
    modes: Any = np.geterr()
    settings = _settings(tuple(modes[error] for error in _ERRORS), (*_filters(),), _is_recording())
    return settings, int(settings.timing), settings.watched, vars(warnings), _filters(), _VARIABLES


def _filters() -> Any:
    return _state._get_filters() if hasattr(_state, "_get_filters") else warnings.filters


def _is_recording() -> bool:
    in_context = hasattr(_state, "_get_context") and _state._get_context().log is not None
    return in_context or isinstance(getattr(_state._showwarnmsg_impl, "__self__", None), list)


@lru_cache(maxsize=1024)  # lines are told apart by the identity of their settings
def _settings(modes: tuple[str, ...], filters: tuple[Any, ...], is_recording: bool) -> Settings:
    if not {*modes} <= {"ignore", "warn"}:
        return Settings(modes, filters, Timing.IN_NUMPY)
    actions = {*_possible_actions(filters)} if "warn" in modes else set()
    if actions <= {"ignore"}:
        return Settings(modes, filters, Timing.LATER)
    timing = Timing.AT_ITS_LINE if is_recording or "error" in actions else Timing.LATER
    return Settings(modes, filters, timing, sum((m == "warn") << i for i, m in enumerate(modes)))


def _possible_actions(filters: tuple[Any, ...]) -> Iterator[str]:
    names = ["cast", "reduce", *(ufunc.__name__ for ufunc in UFUNCS)]
    for action, message, category, module, line in filters:
        texts = (f"{error} encountered in {name}" for error in _ERRORS.values() for name in names)
        if issubclass(RuntimeWarning, category) and any(_matches(message, each) for each in texts):
            yield action
            if not (message or module or line):
                return
    yield "default"


def _matches(pattern: Any, text: str) -> bool:
    return pattern == text if isinstance(pattern, str) else not pattern or bool(pattern.match(text))


def called_from(function: Any, code: CodeType, instruction: int, names: dict[str, Any]) -> Any:
    """NumPy's warnings name the innermost frame, so this gives it one like the program's."""
    return partial(
        FunctionType(_forwarding_at(code, instruction, code.co_filename), names), function
    )


@lru_cache(maxsize=1024)  # codes compare equal whatever their files
def _forwarding_at(code: CodeType, instruction: int, file: str) -> CodeType:
    forward = (lambda function, /, *given, **options: function(*given, **options)).__code__
    line = line_of(code, instruction)
    return forward.replace(co_filename=file, co_firstlineno=line, co_name=code.co_name)


def warn(
    settings: Settings,
    name: str,
    flags: int,
    code: CodeType | None,
    instruction: int,
    module: str | None,
) -> None:
    file, line = (code.co_filename, line_of(code, instruction)) if code else ("<unknown>", 0)
    module = str(module)
    for bit, (error, mode) in enumerate(zip(_ERRORS.values(), settings.modes, strict=True)):
        if not flags >> bit & 1 or mode != "warn":
            continue
        text = f"{error} encountered in {name}"
        if settings.filters == (*_filters(),):
            names = getattr(sys.modules.get(module), "__dict__", vars(sys))
            registry = names.setdefault("__warningregistry__", {})
            warnings.warn_explicit(text, RuntimeWarning, file, line, module, registry)
        elif not _was_ignored(settings, text, module, line) and (text, file, line) not in _shown:
            _shown.add((text, file, line))  # today's filters were not meant for that line
            warnings.showwarning(RuntimeWarning(text), RuntimeWarning, file, line)


def _was_ignored(settings: Settings, text: str, module: str, line: int) -> bool:
    for action, message, category, modules, wanted_line in settings.filters:
        fits = _matches(message, text) and _matches(modules, module) and wanted_line in (0, line)
        if fits and issubclass(RuntimeWarning, category):
            return bool(action == "ignore")
    return False
