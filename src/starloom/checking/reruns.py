"""Runs a call again, for the checks that compare two outcomes.

Each extra run starts from the state that the real one started from, and the real one's outcome is
put back at the end. A difference counts only once it has repeated, since a body may vary by itself.
"""

import contextvars
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from starloom import _core
from starloom.checking.arrays import BodyArray
from starloom.checking.byte_sets import Array
from starloom.checking.comparison import Tolerance, difference
from starloom.checking.fills import Fill
from starloom.checking.findings import RESULT, Subject
from starloom.checking.invocation import Invocation
from starloom.checking.side_effects import OutwardEffect, random_states, suppressed
from starloom.checking.stray_writes import Watch
from starloom.data.arguments.nodes import Node
from starloom.data.arguments.states import RandomState
from starloom.devices.registry import number_of
from starloom.errors import CheckError

# A body that tosses a coin gets through all repeats once in 2^24 times. Slow ones get fewer.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEATS_S = 8, 24, 2.0


class Outcome(NamedTuple):
    values: dict[Node | None, Any]  # of the written arrays and holders, and under None the result
    error: Exception | None

    def difference(self, other: "Outcome", tolerance: Tolerance) -> tuple[Subject, str] | None:
        if self.error and other.error:
            return None
        if error := self.error or other.error:
            return RESULT, f"only the {'first' if self.error else 'second'} raises {error!r}"
        for node, one in self.values.items():
            if node in other.values and (how := difference(one, other.values[node], tolerance)):
                return Subject.of(node) if node else RESULT, how
        return None


class Abandoned(Exception):
    """Nothing more can be learned from this call."""


class Reruns:
    """Make it before the real run, and use it inside `following`."""

    real: Outcome
    drew_numbers: bool

    def __init__(self, body: Invocation, watch: Watch, is_alone: Callable[[], bool]) -> None:
        self.body, self._watch, self._is_alone = body, watch, is_alone
        self.before = {node: body.arrays[node].read() for node in body.written}
        state: list[_core.Holder | RandomState] = [n.holder for n in body.nodes if n.holder]
        self._state_before = {each: each.read() for each in [*state, *random_states(body.nodes)]}
        key, explored = (body.number, body.call.site.line), body.call.task.explored
        self.is_first_from_line = key not in explored
        explored.add(key)

    @contextmanager
    def following(self, result: object, error: Exception | None) -> Iterator[None]:
        """Takes the real run's outcome, and restores it after the extra runs."""
        self.real = _outcome(self.body, result, error)
        state_after = {each: each.read() for each in self._state_before}
        changed = {each for each, before in self._state_before.items() if not each.holds(before)}
        self.drew_numbers = any(isinstance(each, RandomState) for each in changed)
        try:
            yield
        finally:
            for node in self.body.written:
                self.body.arrays[node].write(self.real.values[node])
            is_alone = self._is_alone()  # or else a change may be another thread's
            for each, after in state_after.items():
                if is_alone or each in changed:
                    each.restore(after)

    def filled(self, fill: Fill, outs: Sequence[Node]) -> dict[Node, Array]:
        return {node: self.body.fill(node, fill, self.before[node]) for node in outs}

    def inputs(self) -> list[Array]:
        return [
            self.before[node] if node.is_written else self.body.arrays[node].read()
            for node in self.body.arguments
            if not (node.is_out or node.reduction)
        ]

    def run(self, contents: dict[Node, Array], body: Invocation | None = None) -> Outcome:
        """An array that is not in `contents` starts as it did in the real run."""
        body = body or self.body
        if not self._is_alone():
            raise Abandoned
        for each, before in self._state_before.items():
            each.restore(before)
        poisons = self.filled("poison", [node for node in body.outs if node not in contents])
        for node, values in (self.before | poisons | contents).items():
            body.arrays[node].write(values)
        elsewhere = body.device is not self.body.device
        watches = [body.watch(everything=False)] if elsewhere else []

        result, error = None, None
        try:
            result = _run_in_own_thread(body) if elsewhere else _run_suppressed(body)
        except (OutwardEffect, MemoryError):
            body.call.task.unrepeatable.add(body.number)
            raise Abandoned from None
        except CheckError as finding:
            finding.add_note(f"The implementation is {body}")
            raise
        except Exception as raised:
            error = raised
        for watch in (*watches, self._watch):
            if (stray := watch.finding(body.call.site)) and self._is_alone():
                stray.add_note(f"The implementation is {body}")
                raise stray
        return _outcome(body, result, error)

    def confirm(
        self,
        outcome: Outcome,
        tolerance: Tolerance,
        contents: dict[Node, Array],
        body: Invocation | None = None,
    ) -> None:
        """Repeats the real run and the one with this outcome, and gives up if either varies."""
        sides: list[tuple[Outcome, dict[Node, Array], Invocation]]
        sides = [(self.real, {}, self.body), (outcome, contents, body or self.body)]
        deadline = time.monotonic() + _REPEATS_S
        for turn in range(_MOST_REPEATS):
            expected, start, repeated = sides[turn.bit_count() % 2]  # an order with no period
            if expected.difference(self.run(start, repeated), tolerance):
                repeated.call.task.unrepeatable.add(repeated.number)
                raise Abandoned
            if turn + 1 >= _FEWEST_REPEATS and time.monotonic() > deadline:
                return


def _outcome(body: Invocation, result: object, error: Exception | None) -> Outcome:
    def copy(value: Any) -> Any:
        if body.device is not None and isinstance(value, body.device.array_type):
            return BodyArray(RESULT, value, body.device).read()
        return value.copy() if isinstance(value, np.ndarray) else value

    values: dict[Node | None, Any] = {node: body.arrays[node].read() for node in body.written}
    values |= {node: node.holder.read() for node in body.nodes if node.holder and node.is_written}
    return Outcome({**values, None: _core.replace_arrays(result, copy)}, error)


def _run_suppressed(body: Invocation) -> object:
    with suppressed():
        return contextvars.copy_context().run(body.run)


def _run_in_own_thread(body: Invocation) -> object:
    """A device keeps its current stream by thread, and a worker's must stay as it is."""

    def run() -> object:
        if body.device is not None:
            body.device.enter_thread()
        kind = number_of(body.implementation.kind)
        return _core.call_as(kind, partial(_run_suppressed, body))

    with ThreadPoolExecutor(1, "starloom-check") as thread:
        return thread.submit(contextvars.copy_context().run, run).result()
