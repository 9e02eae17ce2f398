"""What a body may do besides writing its arrays, and whether that can be undone."""

import logging
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.muffling import COMPILERS
from starloom.checking.nodes import PLAIN_ARRAYS, Node, Reach, nodes_from
from starloom.data.arguments.code import Use
from starloom.data.arguments.generators import global_of, state_of
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.origins import is_own, package_of
from starloom.tasks.native_body import NativeBody
from starloom.tasks.task import Task

_NATIVE = frozenset({"ctypes", "_ctypes", "cffi", "_cffi_backend", "numba"})
_HARMLESS_PACKAGES = COMPILERS | _NATIVE | {"typing", "nanobind", "cupy_backends", "scipy"}
_HARMLESS = (type(threading.Lock()), type(threading.RLock()), logging.Logger, random.SystemRandom)
_UNSEEN_EFFECTS = frozenset({"write", "pwrite", "spawn", "input", "kill", "eval", "exec"})


class RandomState:
    """Has the methods of a `_core.Holder`."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def read(self) -> tuple[Any, ...]:
        source = self._source
        if isinstance(source, random.Random):
            return (pickle.dumps(source.getstate()),)
        is_legacy = isinstance(source, np.random.RandomState)
        return (pickle.dumps(source.get_state(legacy=False) if is_legacy else source.state),)

    def holds(self, parts: tuple[Any, ...]) -> bool:
        return self.read() == parts

    def restore(self, parts: tuple[Any, ...]) -> None:
        source, state = self._source, pickle.loads(parts[0])
        if isinstance(source, random.Random):
            source.setstate(state)
        elif isinstance(source, np.random.RandomState):
            source.set_state(state)
        else:
            source.state = state


def random_states(nodes: list[Node]) -> list[RandomState]:
    """With the global ones, which a library may draw from unseen."""
    sources = [global_of("random"), global_of("numpy.random")]
    sources += [source for node in nodes if (source := _random_source(node))]
    return [RandomState(source) for source in {id(each): each for each in sources}.values()]


def _random_source(node: Node) -> object:
    if node.kind != Kind.GENERATOR:
        return None
    if isinstance(node.object, np.random.RandomState):  # it keeps a number besides
        return node.object
    state = node.entry.detail
    return state if isinstance(state, random.Random | np.random.BitGenerator) else None


def can_be_undone(nodes: list[Node]) -> bool:
    return all(map(_can_be_undone, nodes))


def _can_be_undone(node: Node) -> bool:
    kind, detail = type(node.object), node.entry.detail
    if node.kind == Kind.HANDLE:
        is_inert = kind is object or issubclass(kind, (*_HARMLESS, BaseException))
        return is_inert or package_of(kind.__module__) in _HARMLESS_PACKAGES
    if node.kind == Kind.GENERATOR:
        return _random_source(node) is not None
    if node.kind == Kind.FUNCTION:
        return _UNSEEN_EFFECTS.isdisjoint(_words_of(node)) and all(
            can_be_undone(
                nodes_from(_core.survey(_core.describe_values([("", each, None)], False)))
            )
            for use in detail.uses
            for each in _data_of_library(use, _module_named(use, node))
        )
    if node.kind == Kind.CUSTOM and detail.is_mutable and node.holder is None:
        is_changeable = node.is_written or detail.by_reference
        return not is_changeable or kind in PLAIN_ARRAYS or detail.is_live
    if node.kind == Kind.RESIDENT:  # the body gets the array itself
        return node.has(Reach.DIRECT) or not node.is_written
    return node.kind != Kind.OPAQUE


def _words_of(function: Node) -> set[str]:
    study = function.entry.detail
    return {*study.mentions, *(use.name for use in study.uses)}


def _module_named(use: Use, function: Node) -> object:
    value = function.object.__globals__.get(use.name, sys.modules.get(use.name))
    return value if use.cell < 0 else None


def _data_of_library(use: Use, module: object) -> Iterator[object]:
    """Such as `MPI.COMM_WORLD`. A description ends at a library's module."""
    if isinstance(module, ModuleType) and not is_own(module.__name__):
        for name, inner in use.attributes.items():
            value = vars(module).get(name)
            if isinstance(value, ModuleType):
                yield from _data_of_library(inner, value)
            elif not callable(value) and state_of(value) is None and module.__name__ != "numpy":
                yield value


def calls_back_into_python(body: NativeBody) -> bool:
    """What such a callback reaches is in no description."""
    kept = getattr(body.owner, "_objects", None) or {}
    return any(type(each).__name__ == "CThunkObject" for each in kept.values())


def calls_native_code(nodes: list[Node]) -> bool:
    return any(
        "ctypes" in _words_of(node)
        if node.kind == Kind.FUNCTION
        else package_of(type(node.object).__module__) in _NATIVE
        or any(each.native for each in _implementations_of(node.object))
        for node in nodes
    )


def _implementations_of(value: Any) -> list[Any]:
    task = _core.task_of(value) if issubclass(type(value), _core.Callable) else None
    return task.definition.implementations if isinstance(task, Task) else []
