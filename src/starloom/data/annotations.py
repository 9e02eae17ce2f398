"""Finds the access mode in a parameter's annotation, whether or not that was left as text."""

import builtins
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from starloom.data.modes import MODES, Mode

_MENTIONS_MODE = re.compile(rf"\b({'|'.join(MODES)}|reduction)\b")
_MAX_QUOTING = 8  # levels of text within text, or of aliases, which might be circular


class _Unknown:
    """Stands for a name that exists only for type checkers, or only in a scope now gone."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return MODES.get(name, self)

    def __getitem__(self, item: object) -> Any:
        return item

    def __or__(self, other: object) -> Any:
        return other

    __ror__ = __or__


class _Names(dict[str, Any]):
    """A scope for `eval` in which every name exists."""

    def __missing__(self, name: str) -> Any:
        if name == "Annotated":
            return typing.Annotated
        return vars(builtins).get(name, MODES.get(name, _Unknown()))


def globals_of(function: object) -> dict[str, Any]:
    """The names by which its annotations are evaluated."""
    while isinstance(function, functools.partial):
        function = function.func
    if not callable(function):
        return {}
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})


def mode_in(annotation: object, names: Mapping[str, Any], where: str) -> Mode | None:
    """The mode that the annotation declares, if any. `names` resolves annotations left as text."""
    found = set(_modes_in(annotation, names, where, 0))
    if len(found) > 1:
        listed = " and ".join(sorted(map(repr, found)))
        raise TypeError(f"{where} has two access modes, {listed}; a parameter takes one")
    return found.pop() if found else None


def _modes_in(
    annotation: object, names: Mapping[str, Any], where: str, quoting: int
) -> Iterator[Mode]:
    if isinstance(annotation, typing.ForwardRef):
        names = {**names, **_captured_by(annotation)}
        annotation = annotation.__forward_arg__
    if isinstance(annotation, Mode):
        yield annotation
    elif isinstance(annotation, str):
        if quoting < _MAX_QUOTING:
            yield from _modes_in(_evaluate(annotation, names, where), names, where, quoting + 1)
    elif typing.get_origin(annotation) is typing.Annotated:
        inner, *metadata = typing.get_args(annotation)
        modes = [item for item in metadata if isinstance(item, Mode)]
        # In `Annotated[sl.Reduce[T], sl.reduction(...)]` the last one refines the first.
        yield from modes[-1:] or _modes_in(inner, names, where, quoting)
    elif type(annotation).__name__ == "TypeAliasType":
        if quoting < _MAX_QUOTING:
            yield from _modes_in(annotation.__value__, names, where, quoting + 1)  # type: ignore[attr-defined]
    elif typing.get_origin(annotation) is not typing.Literal:
        parts = annotation if isinstance(annotation, tuple) else typing.get_args(annotation)
        for part in parts:
            yield from _modes_in(part, names, where, quoting)


def _captured_by(reference: typing.ForwardRef) -> dict[str, Any]:
    """From Python 3.14 on, an annotation that names something unknown keeps its other parts."""
    captured = dict(getattr(reference, "__extra_names__", None) or {})
    annotate = getattr(getattr(reference, "__owner__", None), "__annotate__", None)
    if annotate is not None and getattr(annotate, "__closure__", None):
        for name, cell in zip(annotate.__code__.co_freevars, annotate.__closure__, strict=True):
            with suppress(ValueError):  # it has no value yet
                captured[name] = cell.cell_contents
    return captured


def _evaluate(text: str, names: Mapping[str, Any], where: str) -> object:
    try:
        return eval(text, {}, _Names(names))
    except Exception as error:
        if not _MENTIONS_MODE.search(text):
            return None
        raise TypeError(
            f"{where} has the annotation {text!r}, which can't be evaluated ({error}). "
            "Give its mode with @sl.task(modes=...)."
        ) from None


ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):  # annotations are lazy, so they may name what is not there
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.FORWARDREF)
        return inspect.signature(function)
    except ValueError:  # many functions written in C
        return ANY_ARGUMENTS
