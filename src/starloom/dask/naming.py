"""Gives each kind of step a task of its own, with the name that Dask's dashboard would show."""

from collections.abc import Hashable
from typing import Any

from dask.utils import key_split

from starloom.dask.steps import Step
from starloom.runtime.plain_calls import describe, task_named
from starloom.tasks.task import Task

_MOST_KINDS = 256  # each costs as much as dozens of tiny tasks
_MOST_FUNCTIONS = 512
_LONGEST_NAME = 80


class Namer:
    """A kind is a layer's name with a function. With too many kinds, it is the function alone."""

    def __init__(self) -> None:
        self._by_layer: dict[Hashable, tuple[object, Task[Any]]] = {}
        self._by_function: dict[int, tuple[object, str, str]] = {}
        self._tasks: dict[tuple[str, str], Task[Any]] = {}

    def task_for(self, step: Step) -> tuple[Task[Any], bool]:
        """The task that runs a step, and whether the step is the first of its kind."""
        key, node = step.key, step.node
        layer = key[0] if type(key) is tuple and key else _without_token(key)
        function = node[0] if type(node) is tuple else getattr(node, "func", None)
        known = self._by_layer.get(layer)
        if known is not None and known[0] is function:
            return known[1], False
        if (described := self._by_function.get(id(function))) is None:
            described = self._by_function[id(function)] = (function, *describe(function))
        _, function_name, label = described
        kind = (_prefix(key[0] if type(key) is tuple and key else key) or function_name, label)
        if kind not in self._tasks and len(self._tasks) >= _MOST_KINDS:
            kind = (function_name, label)
            if kind not in self._tasks and len(self._tasks) >= _MOST_FUNCTIONS:
                kind = ("other", "other")
        is_first = kind not in self._tasks
        if is_first:
            self._tasks[kind] = task_named(*kind)
        if layer is not None:
            is_first |= known is None and len(self._by_layer) < _MOST_KINDS
            self._by_layer[layer] = (function, self._tasks[kind])
        return self._tasks[kind], is_first


def _without_token(key: object) -> str | None:
    """A key without the UUID or hash that `dask.delayed` ends it with. None if it has none."""
    if type(key) is str:
        for dash in (-37, -33):
            if key[dash : dash + 1] == "-":
                return key[:dash]
    return None


def _prefix(key: object) -> str:
    """Such as "sum-aggregate" for "sum-aggregate-5f3a...", and "load" for "load_17"."""
    if not isinstance(key, str):
        return ""
    # This bypasses Dask's cache, which keys that come only once would flush.
    prefix: str = key_split.__wrapped__(key)[:_LONGEST_NAME]
    if prefix == "Other" and not key.startswith(prefix):  # Dask found no name
        return ""
    return prefix if prefix[-1:].isalpha() or "-" in key else prefix.rstrip("0123456789_")
