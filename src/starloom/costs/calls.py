"""Reduces a call to its footprint, and asks the user's functions about it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from starloom import _core
from starloom.data.annotations import signature_of
from starloom.data.foreign import Resident
from starloom.data.owned import Data
from starloom.models import Footprint

if TYPE_CHECKING:
    from starloom.tasks.definition import Amount
    from starloom.tasks.signature import Outline
    from starloom.tasks.task import Task

_MOST_SHAPES = 64  # a call with more arrays is known by their total size


# The arguments as the body gets them, by position and then by keyword; their arrays, of which only
# the shapes and types may be used; and whether some future has no value yet.
Sizes = tuple[list[object], list[Any], bool]


class Call:
    def __init__(self, task: Task[Any], outline: Outline, sizes: Sizes) -> None:
        self.task = task
        self._outline = outline
        values, self._arrays, self.awaits_a_result = sizes
        self._values = [_stand_in(value) for value in values]

    @classmethod
    def of(cls, task: Task[Any], args: Sequence[object], kwargs: dict[str, object]) -> Call:
        from starloom.tasks.task import Task

        if not isinstance(task, Task):
            raise TypeError(f"expected a task made with sl.task, not {task!r}")
        outline = task.definition.planner(len(args), tuple(kwargs)).outline
        return cls(task, outline, _core.sizes_of_call(task, tuple(args), kwargs))

    def footprint(self, by_size_only: bool = False) -> Footprint:
        arrays = tuple((array.shape, _type_name(array.dtype)) for array in self._arrays)
        if by_size_only or len(arrays) > _MOST_SHAPES:
            arrays = Footprint.of_size(Footprint(arrays).size_bytes).arrays
        if by_size_only:
            return Footprint(arrays)
        named = zip(self._outline.scalars, self._values, strict=True)
        scalars = [
            (name, self._number(f"argument {name!r}, which footprint= names,", value))
            for name, value in named
            if name is not None
        ]
        terms = [
            (name, self._number(f"term {name!r}", self._apply(term)))
            for name, term in self.task.definition.terms.items()
        ]
        return Footprint(arrays, tuple(sorted(scalars)), tuple(terms))

    def seconds(self, cost: Amount) -> float:
        seconds = self._number("cost", self._apply(cost))
        if seconds < 0:
            raise ValueError(f"{self.task.name}(): cost must be at least 0 seconds, not {seconds}")
        return seconds

    def flops(self) -> float | None:
        """A mistake here costs only a figure in a report, so it does not stop the program."""
        if self.task.flops is None:
            return None
        try:
            return self._number("flops", self._apply(self.task.flops))
        except Exception as error:
            warnings.warn(f"flops of {self.task.name}() raised {error!r}", stacklevel=1)
            return None

    def _apply(self, amount: Amount) -> object:
        if not callable(amount):
            return amount
        keywords = self._outline.keywords
        count = len(self._values) - len(keywords)
        named = dict(zip(keywords, self._values[count:], strict=True))
        # It need not repeat the body's optional parameters.
        taken = signature_of(amount).parameters if named else {}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            named = {key: value for key, value in named.items() if key in taken}
        return amount(*self._values[:count], **named)

    def _number(self, what: str, value: object) -> float:
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise TypeError(f"{self.task.name}(): {what} must be a finite number, not {value!r}")
        return float(value)


def _stand_in(value: object) -> object:
    """Has the shape and type of what the body gets. Its elements may not be there yet."""
    if isinstance(value, _core.Future):
        return _stand_in(_core.outcome_of(value))
    if isinstance(value, Data):
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    if isinstance(value, Resident):
        return value.original
    return value


def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.str if dtype.kind in "biufcmMSU" else f"|V{dtype.itemsize}"
