"""What a body does besides writing its arrays. An extra run must undo or suppress all of it."""

import functools
import logging
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from traceback import walk_stack
from types import ModuleType
from typing import Any

from starloom import _core
from starloom.checking.arrays import PLAIN_ARRAYS
from starloom.data.arguments.code import Use
from starloom.data.arguments.generators import global_of, state_of
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.data.arguments.origins import is_own, package_of
from starloom.data.arguments.states import RandomState, random_source
from starloom.tasks.native_body import NativeBody
from starloom.tasks.task import Task

# Calling their functions again repeats no effect that matters. They compile and cache.
_COMPILERS = frozenset({"numba", "pyopencl", "cupy", "pytools", "triton", "jax", "jaxlib"})
_NATIVE = frozenset({"ctypes", "_ctypes", "cffi", "_cffi_backend", "numba"})
_HARMLESS_PACKAGES = _COMPILERS | _NATIVE | {"typing", "nanobind", "cupy_backends", "scipy"}
_HARMLESS = (type(threading.Lock()), type(threading.RLock()), logging.Logger, random.SystemRandom)
# Code that mentions one of these may have an effect that `suppressed` does not see.
_UNSEEN_EFFECTS = frozenset({"write", "pwrite", "spawn", "input", "kill", "eval", "exec"})
# The audit events that `suppressed` stops.
_OUTWARD = (
    *("os.chmod", "os.exec", "os.fork", "os.kill", "os.link", "os.mkdir", "os.posix_spawn"),
    *("os.putenv", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.system", "os.truncate"),
    *("shutil.", "socket.", "sqlite3.connect", "subprocess.", "tempfile.", "builtins.input"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MAY_WRITE_CACHES = _COMPILERS | {"importlib", "_frozen_importlib", "_frozen_importlib_external"}

_suppressing: set[int] = set()  # the threads that are in an extra run
_streams = threading.Lock()  # for sys.stdout and sys.stderr, which all runtimes share
os.register_at_fork(after_in_child=_streams._at_fork_reinit)  # type: ignore[attr-defined]


def random_states(nodes: list[Node]) -> list[RandomState]:
    """Those that a call reaches, and the global ones, which a library may draw from unseen."""
    sources = [global_of("random"), global_of("numpy.random")]
    sources += [source for node in nodes if (source := random_source(node))]
    return [RandomState(source) for source in {id(each): each for each in sources}.values()]


def can_be_repeated(task: Task[Any], nodes: list[Node]) -> bool:
    """Whether all that a call of the task can reach could be put back after an extra run."""
    # A resident that is lent to the body might be the same memory as one that it has itself.
    residents = {node.is_direct for node in nodes if node.kind == Kind.RESIDENT}
    return (
        task.definition.repeatable
        and len(residents) < 2
        and all(map(_can_be_undone, nodes))
        and not any(map(_calls_back_into_python, _native_bodies(task)))
    )


def _can_be_undone(node: Node) -> bool:
    kind, detail = type(node.object), node.detail
    if node.kind == Kind.HANDLE:
        is_inert = kind is object or issubclass(kind, (*_HARMLESS, BaseException))
        return is_inert or package_of(kind.__module__) in _HARMLESS_PACKAGES
    if node.kind == Kind.GENERATOR:
        return random_source(node) is not None
    if node.kind == Kind.FUNCTION:
        return _UNSEEN_EFFECTS.isdisjoint(_words_of(node)) and all(
            all(map(_can_be_undone, _core.describe_value(value, opens_data=False)))
            for use in detail.uses
            if use.cell < 0
            for module in [node.object.__globals__.get(use.name, sys.modules.get(use.name))]
            for value in _data_of_library(use, module)
        )
    if node.kind == Kind.CUSTOM and detail.is_mutable and node.holder is None:
        is_changeable = node.is_written or detail.by_reference
        return not is_changeable or kind in PLAIN_ARRAYS or detail.is_live
    if node.kind == Kind.RESIDENT:  # the body gets the array itself
        return node.is_direct or not node.is_written
    return node.kind != Kind.OPAQUE


def _words_of(function: Node) -> set[str]:
    return {*function.detail.mentions, *(use.name for use in function.detail.uses)}


def _data_of_library(use: Use, module: object) -> Iterator[object]:
    """What code takes from a library's module, such as `MPI.COMM_WORLD`. No description has it."""
    if isinstance(module, ModuleType) and not is_own(module.__name__):
        for name, inner in use.attributes.items():
            value = vars(module).get(name)
            if isinstance(value, ModuleType):
                yield from _data_of_library(inner, value)
            elif not callable(value) and state_of(value) is None and module.__name__ != "numpy":
                yield value


def _calls_back_into_python(body: NativeBody) -> bool:
    """Whether it is a ctypes callback. What that reaches is in no description."""
    kept = getattr(body.owner, "_objects", None) or {}
    return any(type(each).__name__ == "CThunkObject" for each in kept.values())


def calls_native_code(task: Task[Any], nodes: list[Node]) -> bool:
    return bool(_native_bodies(task)) or any(
        "ctypes" in _words_of(node)
        if node.kind == Kind.FUNCTION
        else package_of(type(node.object).__module__) in _NATIVE or _native_bodies(node.object)
        for node in nodes
    )


def _native_bodies(value: Any) -> list[NativeBody]:
    task = _core.task_of(value) if issubclass(type(value), _core.Callable) else None
    implementations = task.definition.implementations if isinstance(task, Task) else []
    return [each.native for each in implementations if each.native]


class OutwardEffect(BaseException):
    """Ends an extra run just before it would write a file, start a program or use a socket."""


class _Stream:
    """Drops what an extra run prints, and passes on what other threads do."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def write(self, text: str) -> int:
        if threading.get_ident() in _suppressing or self._real is None:
            return len(text)
        return int(self._real.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextmanager
def suppressed() -> Iterator[None]:
    """For this thread: no printing, no logging, and `OutwardEffect` for what can't be undone."""
    _listen()
    with _streams, redirect_stdout(_Stream(sys.stdout)), redirect_stderr(_Stream(sys.stderr)):
        disabled = logging.root.manager.disable
        logging.disable()
        _suppressing.add(threading.get_ident())
        try:
            yield
        finally:
            _suppressing.discard(threading.get_ident())
            logging.disable(disabled)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # Python has no way to remove it


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _suppressing or threading.get_ident() not in _suppressing:
        return
    if not (arguments[2] & _WRITING if event == "open" else event.startswith(_OUTWARD)):
        return
    callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    if _MAY_WRITE_CACHES.isdisjoint(map(package_of, callers)):
        raise OutwardEffect(event)
