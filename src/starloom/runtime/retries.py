"""Runs a failed body again, on its inputs as they were."""

import array
import copy
import traceback
from collections.abc import Callable
from functools import partial

import numpy as np

from starloom import _core
from starloom.data import pool
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.data.arguments.states import GivenArray, RandomState, given_array, random_source
from starloom.devices.base import Device
from starloom.errors import CheckError
from starloom.runtime.registry import open_runs
from starloom.tasks.definition import Retries

_MOST_SHOWN = 10
_RESIZABLE = (bytearray, array.array)


class Attempts:
    """Of one call. It is made just before the first."""

    def __init__(
        self, name: str, retries: Retries, nodes: list[Node], device: Device | None
    ) -> None:
        self._name, self._retries = name, retries
        self._obstacle = next((node for node in nodes if not _can_be_put_back(node)), None)
        self._undo = [] if self._obstacle else [*filter(None, (_undo(n, device) for n in nodes))]
        self._captured = next((n for n in nodes if n.is_written and not n.is_argument), None)
        self._count = 0
        self._earlier: list[str] = []
        self._place = _core.running_worker()
        self._start = self._place[0].now_ns() if self._place else 0

    def start_again(self, error: BaseException) -> bool:
        """Put the inputs back if there is to be another attempt, or else add to the error."""
        self._count += 1
        is_due = isinstance(error, self._retries.on) and self._count <= self._retries.most
        if is_due and not self._obstacle and not isinstance(error, CheckError):
            self._record(error)
            for undo in self._undo:
                undo()
            return True
        for note in self._earlier:
            error.add_note(note)
        if self._count > _MOST_SHOWN + 1:
            error.add_note(f"{self._count - 1 - _MOST_SHOWN} more attempts failed before this one.")
        if is_due and self._obstacle:
            error.add_note(
                f"It was not tried again, since {self._obstacle.name} can't be put back as it was. "
                "If it need not be, pass it in sl.opaque, and with no mode."
            )
        elif self._earlier and self._captured:
            error.add_note(
                f"Each attempt found {self._captured.name} as it was before the first. "
                "To keep an attempt's changes to an object, wrap that in sl.opaque."
            )
        return False

    def _record(self, error: BaseException) -> None:
        if len(self._earlier) < _MOST_SHOWN:
            what = traceback.format_exception_only(error)[0].strip()
            frames = traceback.extract_tb(error.__traceback__)
            where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            self._earlier.append(f"Attempt {self._count} failed{where} with {what}")
        if self._place and (run := open_runs.get(self._place[0])) and run.trace:
            start, self._start = self._start, run.session.now_ns()
            name = f"{self._name}: attempt {self._count} raised {type(error).__name__}"
            run.trace.region(name, start, self._start, self._place[1])


def _can_be_put_back(node: Node) -> bool:
    if node.kind == Kind.GENERATOR:
        return random_source(node) is not None
    if node.kind in (Kind.HANDLE, Kind.OPAQUE):
        return not (node.is_declared and node.parent is None)
    if node.kind == Kind.CUSTOM and node.is_written and node.detail.is_mutable and not node.holder:
        return node.detail.is_live or isinstance(node.object, (np.ndarray, *_RESIZABLE))
    return True


def _undo(node: Node, device: Device | None) -> Callable[[], object] | None:
    """Takes the node's state now, if the body can change it."""
    if source := random_source(node):
        return partial((state := RandomState(source)).restore, state.read())
    # A holder that the body only reads is a copy, unless other threads may be changing it.
    if node.holder and (node.is_written or node.given is not node.object):
        return partial(node.holder.restore, node.holder.read())
    if not node.is_written or (node.parent and isinstance(node.parent.object, _RESIZABLE)):
        return None
    if isinstance(node.given, _RESIZABLE):
        return partial(node.given.__setitem__, slice(None), copy.copy(node.given))
    if node.kind not in (Kind.ARRAY, Kind.RESIDENT):
        return None
    given = GivenArray(*given_array(node, device))
    return partial(given.write, given.read() if given.device else pool.call(given.read))
