"""`sl.opaque` and `sl.mpi.local`: marks that a caller can put on a value."""

from typing import Any, Generic, TypeVar

from starloom.data.arguments.kinds import Kind, Rule
from starloom.data.arguments.registry import register

T = TypeVar("T")


class _Mark(Generic[T]):
    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value


class Opaque(_Mark[T]):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"sl.opaque({self.value!r})"


class Local(_Mark[T]):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"sl.mpi.local({self.value!r})"


register(Opaque, Rule(Kind.OPAQUE))
register(Local, Rule(Kind.LOCAL))


def opaque(value: object) -> Any:
    """Give a task `value` itself: it is not opened, copied or ordered.

    The mark may stand wherever the value could, in a closure or a global too. Outside a task, the
    value is the mark's `.value`.
    """
    return value if isinstance(value, Opaque) else Opaque(value)


def local(value: object) -> Any:
    """Say that `value` is meant to differ between MPI ranks: a task gets that of its own rank.

    It is not compared, and writing it does not make a call run on every rank. The mark may stand
    wherever the value could. Outside a task, the value is the mark's `.value`.
    """
    return value if isinstance(value, Local) else Local(value)
