"""Matches a call's arguments to a body's parameters, once for each form of call."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from starloom import _core
from starloom.data.annotations import ANY_ARGUMENTS, mode_in
from starloom.data.arguments.code import changes_parameter, is_own_function, is_scalar
from starloom.data.modes import MODES, Mode, require_mode
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.tasks.c_types import CType

_TRACKED = (np.ndarray, Data, TiledArray, _core.Future, list, tuple, dict)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Slot(NamedTuple):
    """One argument as the body gets it."""

    label: str
    mode: Mode | None
    source: int  # its place among the call's arguments, or -1 for `default`
    default: object
    c_type: CType | None
    scalar: str | None  # its name, if its value is part of the footprint
    inferred: bool = False  # the mode follows from the body's code


class Outline(NamedTuple):
    """The part of a plan that refers to no user's object."""

    keywords: tuple[str, ...]
    scalars: tuple[str | None, ...]


class Plan(NamedTuple):
    slots: list[Slot]
    keywords: tuple[str, ...]  # the names of the last slots

    @property
    def outline(self) -> Outline:
        return Outline(self.keywords, tuple(slot.scalar for slot in self.slots))


class Planner:
    """Knows a body's parameters and their modes."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        modes: Mapping[str | int, object],
        names: Mapping[str, Any],
        c_types: Mapping[str, CType] | None = None,
        function: object = None,
    ) -> None:
        """`function` is the body, if the defaults are its own to change."""
        self._function = function
        self._name = name
        self._signature = signature
        self._c_types = c_types or {}
        self.passes_defaults = False  # for functions that may not repeat the body's defaults
        self.scalars: set[str | int] = set()
        self._modes: dict[str | int, Mode | None] = {
            key: mode_in(parameter.annotation, names, self._label(key))
            for key, parameter in signature.parameters.items()
            if key not in modes
        }
        for given, mode in modes.items():
            self._modes[self._parameter_for(given)] = require_mode(mode, f"modes[{given!r}]")

    def __call__(self, positional_count: int, keywords: tuple[str, ...]) -> Plan:
        by_keyword = {key: positional_count + i for i, key in enumerate(keywords)}
        try:
            bound = self._signature.bind(*range(positional_count), **by_keyword).arguments
        except TypeError as error:
            parameters = ", ".join(self._signature.parameters)
            raise TypeError(f"{self._name}({parameters}): {error}") from None

        # The body is called as the task was, since a wrapper may care how arguments arrive.
        slots = list(self._slots(bound, positional_count))
        named = {key: slot for key, slot in slots if key is not None and not self._c_types}
        positional = [slot for key, slot in slots if key not in named]
        return Plan([*positional, *named.values()], tuple(named))

    def name_scalars(self, keys: Iterable[str | int]) -> None:
        self.scalars = {self._parameter_for(key, "footprint") for key in keys}

    def declared_modes(self) -> dict[str | int, Mode]:
        return {key: mode for key, mode in self._modes.items() if mode is not None}

    def modes_by_position(self) -> dict[int, Mode]:
        modes = [self._modes[key] for key in self._signature.parameters]
        return {position: mode for position, mode in enumerate(modes) if mode is not None}

    def check_fits(self, other: inspect.Signature) -> None:
        """Refuse an implementation that can't take the task's positional arguments."""
        self.passes_defaults = True  # it may not repeat them
        count = sum(p.kind in _POSITIONAL for p in self._signature.parameters.values())
        try:
            other.bind_partial(*range(count))
        except TypeError:
            raise TypeError(
                f"an implementation of {self._name}{self._signature} needs the same parameters, "
                f"not {other}"
            ) from None

    def _slots(
        self, bound: Mapping[str, Any], positional_count: int
    ) -> Iterator[tuple[str | None, Slot]]:
        """Each argument in the body's order, with its keyword if it has one."""
        for key, parameter in self._signature.parameters.items():
            mode = self._modes[key]
            if parameter.kind is Parameter.VAR_POSITIONAL:
                for index in bound.get(key, ()):
                    yield None, self._slot(index, self._modes.get(index, mode), index)
            elif parameter.kind is Parameter.VAR_KEYWORD:
                for extra, index in bound.get(key, {}).items():
                    yield extra, self._slot(extra, self._modes.get(extra, mode), index)
            elif key in bound:
                keyword = key if bound[key] >= positional_count else None
                yield keyword, self._slot(key, mode, bound[key])
            elif parameter.kind is Parameter.POSITIONAL_ONLY:
                yield None, self._slot(key, mode, -1, parameter.default)
            elif mode is None and changes_parameter(self._function, key, parameter.default):
                slot = self._slot(key, MODES["InOut"], -1, parameter.default)
                yield key, slot._replace(inferred=True)
            elif (
                self.passes_defaults
                or (is_own_function(self._function) and not is_scalar(parameter.default))
                or key in self.scalars
                or mode is not None
                or isinstance(parameter.default, _TRACKED)
            ):
                yield key, self._slot(key, mode, -1, parameter.default)

    def _slot(self, key: str | int, mode: Mode | None, source: int, default: object = None) -> Slot:
        scalar = str(key) if key in self.scalars else None
        return Slot(self._label(key), mode, source, default, self._c_types.get(str(key)), scalar)

    def _label(self, key: str | int) -> str:
        return f"{self._name}() argument {key!r}"

    def _parameter_for(self, key: str | int, option: str = "modes") -> str | int:
        parameters = self._signature.parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        if isinstance(key, int):
            positional = [name for name, p in parameters.items() if p.kind in _POSITIONAL]
            if 0 <= key < len(positional):
                return positional[key]
            if key >= 0 and Parameter.VAR_POSITIONAL in kinds:
                return key
        elif key in parameters:
            return key
        elif self._signature is ANY_ARGUMENTS:
            raise TypeError(
                f"{option} names {key!r}, but the parameters of {self._name}() are unknown. "
                "Give positions, as in modes={0: sl.InOut}, or wrap it in a function."
            )
        choices = ", ".join(map(repr, parameters)) or "none"
        raise TypeError(
            f"{option} names {key!r}, which is not a parameter of {self._name}(); it has {choices}"
        )
