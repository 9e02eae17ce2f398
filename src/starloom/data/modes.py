"""Access modes: what a task does with an argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, Union

import numpy as np

from starloom.data import pool


class Mode:
    """An access mode. It serves as an annotation, bare or around a type."""

    def __init__(self, name: str, code: int) -> None:
        self._name = name
        self.code = code  # the engine's number for it

    def __repr__(self) -> str:
        return f"sl.{self._name}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._name

    def __getitem__(self, annotation: object) -> Any:
        return Annotated[annotation, self]

    def __or__(self, other: object) -> Any:
        return Union[self[Any], other]  # noqa: UP007

    __ror__ = __or__


class Reduction(Mode):
    """`Reduce` with an operator and its identity."""

    def __init__(self, operator: Callable[[Any, Any], Any], identity: object) -> None:
        super().__init__("Reduce", 4)
        self.operator = operator
        self.identity = identity
        self.is_sum = operator is np.add and type(identity) is int and identity == 0

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "Reduce" if self is MODES["Reduce"] else (type(self), (self.operator, self.identity))

    def start(self, target: NDArray[Any]) -> NDArray[Any]:
        private = pool.empty_like(target)
        private[...] = self.identity
        return private

    def combine(self, target: NDArray[Any], private: NDArray[Any]) -> None:
        if isinstance(self.operator, np.ufunc):
            self.operator(target, private, out=target)
            return
        combined = self.operator(target, private)
        if combined is not None:
            target[...] = combined


def reduction(op: Callable[[Any, Any], Any], identity: object) -> Mode:
    """Make a `Reduce` mode with another operator, such as `reduction(np.maximum, -np.inf)`.

    `op(a, b)` must be associative and commutative. It returns the combination, or updates `a`
    and returns None. `identity` is a scalar, or an array that broadcasts to the argument.
    """
    if not callable(op):
        raise TypeError(f"reduction() needs a function of two arrays as op, not {op!r}")
    return Reduction(op, identity)


MODES: dict[str, Mode] = {
    "In": Mode("In", 0),
    "Out": Mode("Out", 1),
    "InOut": Mode("InOut", 2),
    "Commute": Mode("Commute", 3),
    "Reduce": Reduction(np.add, 0),
}

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import TypeVar

    # To a type checker, a mode is just the type inside it.
    _T = TypeVar("_T", default=Any)
    In: TypeAlias = Annotated[_T, "In"]
    Out: TypeAlias = Annotated[_T, "Out"]
    InOut: TypeAlias = Annotated[_T, "InOut"]
    Commute: TypeAlias = Annotated[_T, "Commute"]
    Reduce: TypeAlias = Annotated[_T, "Reduce"]
else:
    In, Out, InOut, Commute, Reduce = MODES.values()


def require_mode(value: object, where: str) -> Mode:
    if isinstance(value, Mode):
        return value
    choices = ", ".join(map(repr, MODES.values()))
    raise TypeError(f"{where} must be one of {choices}, not {value!r}")
