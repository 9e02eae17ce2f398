"""What the rest of Starloom knows of a task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from starloom.tasks.native_body import NativeBody
from starloom.tasks.signature import Planner

Amount = float | Callable[..., float]  # a number, or a function of the arguments
Errors = type[BaseException] | tuple[type[BaseException], ...]


class Retries(NamedTuple):
    most: int
    on: Errors


@dataclass(eq=False, repr=False)
class Implementation:
    """One of a task's bodies."""

    label: str
    kind: str
    source: object  # what its models are keyed by
    cost: Amount | None
    stored: bool  # whether its models outlive the run
    native: NativeBody | None = None

    _code: str | None = None

    @property
    def code(self) -> str:
        """What the store knows it by. The store keeps nothing under an empty hash."""
        if self._code is None:  # not cached_property, whose lock a fork may leave held
            from starloom.models import code_hash  # `import starloom` need not wait for it

            self._code = code_hash(self.source) if self.stored else ""
        return self._code


@dataclass(eq=False, repr=False)
class Definition:
    planner: Planner
    implementations: list[Implementation]
    terms: dict[str, Callable[..., float]]
    tolerance: float | None
    repeatable: bool
    retries: Retries
