"""Runs a call again: with other contents in its `Out` and `Reduce` arrays, and with its other
implementations.

Each extra run starts from the state that the real one started from, and the real one's outcome is
put back at the end. A difference counts only once it has repeated, since a body may vary by itself.
"""

import contextvars
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from starloom import _core
from starloom.checking import effects, fills, findings, reductions
from starloom.checking.agreement import EXACT, Tolerance, difference
from starloom.checking.bindings import Binding, key_of
from starloom.checking.byte_sets import Array
from starloom.checking.fills import Fill
from starloom.checking.findings import RESULT, Name
from starloom.checking.muffling import OutwardEffect, muffled
from starloom.checking.nodes import Node, Reach
from starloom.checking.ports import read_from
from starloom.checking.watch import Watch
from starloom.data.arguments.kinds import Kind
from starloom.devices.base import KINDS, Device
from starloom.errors import CheckError

_OTHER_FILLS: tuple[Fill, ...] = ("opposite", "zero", "high", "low")
# A body that tosses a coin gets through all repeats once in 2^24 times. Slow ones get fewer.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEATS_S = 8, 24, 2.0


class Outcome(NamedTuple):
    values: dict[Node | None, Any]  # of the written arrays and holders, and under None the result
    error: Exception | None


class _Abandoned(Exception):
    """Nothing more can be learned from this call."""


class Reruns:
    def __init__(self, own: Binding, devices: Sequence[Device], is_alone: Callable[[], bool]):
        self._own, self._call, self._devices, self._is_alone = own, own.call, devices, is_alone
        self._generators = effects.random_states(own.nodes)
        state: list[_core.Holder | effects.RandomState] = [n.holder for n in own.nodes if n.holder]
        self._state_before = {each: each.read() for each in [*state, *self._generators]}
        self._before = {node: own.ports[node].read() for node in own.written}
        key = own.number, own.call.site.line
        self._is_first = key not in own.call.twin.explored
        own.call.twin.explored.add(key)

    @classmethod
    def if_possible(
        cls, own: Binding, devices: Sequence[Device], is_alone: Callable[[], bool]
    ) -> Self | None:
        """Call it before the real run."""
        task = own.call.task
        if not (own.outs or own.reduced or len(task.definition.implementations) > 1):
            return None
        residents = {n.has(Reach.DIRECT) for n in own.nodes if n.kind == Kind.RESIDENT}
        is_safe = (
            task.definition.repeatable
            and own.number not in own.call.twin.unrepeatable
            and len(residents) < 2  # or else one that is lent might be the same memory as another
            and effects.can_be_undone(own.nodes)
            and not any(
                effects.calls_back_into_python(each.native)
                for each in task.definition.implementations
                if each.native
            )
        )
        return cls(own, devices, is_alone) if is_safe and is_alone() else None

    def check(self, result: object, error: Exception | None, watch: Watch) -> None:
        self._watch = watch
        real = self._outcome(self._own, result, error)
        state_after = {each: each.read() for each in self._state_before}
        changed = {each for each, before in self._state_before.items() if not each.holds(before)}
        try:
            self._check_outs(real)
            if error is None:
                self._check_reductions(real)
            if error is None and changed.isdisjoint(self._generators):
                self._check_implementations(real)
        except _Abandoned:
            pass
        finally:
            for node in self._own.written:
                self._own.ports[node].write(real.values[node])
            is_alone = self._is_alone()  # or else a change may be another thread's
            for each, after in state_after.items():
                if is_alone or each in changed:
                    each.restore(after)

    def _filled(self, fill: Fill, nodes: Sequence[Node]) -> dict[Node, Array]:
        return {node: self._own.fill(node, fill, self._before[node]) for node in nodes}

    def _check_outs(self, real: Outcome) -> None:
        own = self._own
        tried = ("zero",) if real.error else _OTHER_FILLS[: None if self._is_first else 1]
        for fill in tried if own.outs else ():
            run = partial(self._attempt, own, self._filled(fill, own.outs))
            other = run()
            if _differs(real, other, EXACT):
                self._confirm(EXACT, (own, partial(self._attempt, own), real), (own, run, other))
                raise self._misuse_of_out(real, fill) from real.error

    def _misuse_of_out(self, real: Outcome, telling: Fill) -> CheckError:
        own, site = self._own, self._call.site
        outcomes: dict[Fill, Outcome] = {"poison": real}
        for fill in _OTHER_FILLS:
            outcomes[fill] = self._attempt(own, self._filled(fill, own.outs))
        for node in own.outs if not any(o.error for o in outcomes.values()) else ():
            each = [
                fills.still_filled(outcome.values[node], self._filled(fill, [node])[node])
                for fill, outcome in outcomes.items()
            ]
            masks = [np.all(same_part, axis=0) for same_part in zip(*each, strict=True)]
            if where := fills.describe(masks, self._before[node].shape):
                own.require_no_rebinding(node.name, all(mask.all() for mask in masks))
                return findings.unwritten(site, node.name, where, or_read=False)
        for node in own.outs:
            if found := _differs(real, self._attempt(own, self._filled(telling, [node])), EXACT):
                break
        else:
            node, found = own.outs[0], _differs(real, outcomes[telling], EXACT)
        if found is None:
            raise _Abandoned
        if real.error or outcomes[telling].error:
            effect = "whether the body raises depends on what was there"
        else:
            effect = f"{found[0]} ends up depending on what was there"
        return findings.read_output(site, node.name, effect)

    def _check_reductions(self, real: Outcome) -> None:
        """Each call starts from what its target holds, and a line's first from made-up values."""
        own = self._own
        if not own.reduced:
            return
        trials = [{node: np.array(node.object) for node in own.reduced}]
        for factor in reductions.FACTORS if self._is_first else ():
            trials.append(
                {
                    node: reductions.made_up_start(node.reduction, real.values[node], factor)
                    for node in own.reduced
                    if node.reduction
                }
            )
        for starts in trials:
            if not self._misuse_of_reduced(real, starts):
                continue
            for alone in [*({node: start} for node, start in starts.items()), starts]:
                if found := self._misuse_of_reduced(real, alone):
                    effect, outcome = found
                    again, run = partial(self._attempt, own), partial(self._attempt, own, alone)
                    rounding = Tolerance(None, self._inputs)
                    self._confirm(rounding, (own, again, real), (own, run, outcome))
                    finding = findings.misused_reduction(
                        self._call.site, next(iter(alone)).name, effect
                    )
                    raise finding from outcome.error

    def _misuse_of_reduced(
        self, real: Outcome, starts: dict[Node, Array]
    ) -> tuple[str, Outcome] | None:
        expected = {}
        for node, start in starts.items():
            assert node.reduction
            try:
                expected[node] = reductions.combined(node.reduction, start, real.values[node])
            except Exception:  # the operator is not defined for these
                return None
        outcome = self._attempt(self._own, starts)
        if outcome.error:
            return "whether the body raises depends on what it holds", outcome
        rest = {node: value for node, value in real.values.items() if node not in starts}
        if found := _differs(Outcome(rest, None), outcome, Tolerance(None, self._inputs)):
            return f"{found[0]} ends up depending on what it holds", outcome
        for node, wanted in expected.items():
            assert node.reduction
            if difference(outcome.values[node], wanted, EXACT):
                tolerance = reductions.Regrouping(node.reduction, real.values[node], self._inputs())
                if how := difference(outcome.values[node], wanted, tolerance):
                    return f"between updating it in place and through a copy, {how}", outcome
        return None

    def _check_implementations(self, real: Outcome) -> None:
        own, call = self._own, self._call
        if call.task.definition.tolerance == float("inf"):
            return
        tolerance = Tolerance(call.task.definition.tolerance, self._inputs)
        for other in self._alternatives():
            try:
                run = partial(self._declared_outcome_of, other)
                outcome = run()
                found = _differs(real, outcome, tolerance)
                if found is None or (outcome.error and not self._is_allowed(other.number)):
                    continue
                again = partial(self._attempt, own)
                self._confirm(tolerance, (own, again, real), (other, run, outcome))
            except _Abandoned:
                continue
            name, how = found
            advice = "" if outcome.error else " If that is rounding, raise sl.task(tolerance=...)."
            finding = findings.disagreement(
                call.site, name, str(own), str(other), f"{how}.{advice}"
            )
            raise finding from outcome.error

    def _confirm(
        self, tolerance: Tolerance, *sides: tuple[Binding, Callable[[], Outcome], Outcome]
    ) -> None:
        deadline = time.monotonic() + _REPEATS_S
        for turn in range(_MOST_REPEATS):
            binding, run, expected = sides[turn.bit_count() % 2]  # an order that has no period
            if _differs(expected, run(), tolerance):
                self._call.twin.unrepeatable.add(binding.number)
                raise _Abandoned
            if turn + 1 >= _FEWEST_REPEATS and time.monotonic() > deadline:
                return

    def _declared_outcome_of(self, other: Binding) -> Outcome:
        """Implementations need not change the same variables. Another device gets copies."""
        values, error = self._attempt(other)
        is_here = other.device is self._own.device
        compared = {
            node: value
            for node, value in values.items()
            if node is None or (node.has(Reach.DECLARED) and (is_here or not node.holder))
        }
        return Outcome(compared, error)

    def _attempt(self, binding: Binding, contents: dict[Node, Array] | None = None) -> Outcome:
        """An array that is not in `contents` starts as it did in the real run."""
        if not self._is_alone():
            raise _Abandoned
        for each, before in self._state_before.items():
            each.restore(before)
        contents = contents or {}
        poisons = self._filled("poison", [node for node in binding.outs if node not in contents])
        for node, values in (self._before | poisons | contents).items():
            binding.ports[node].write(values)
        elsewhere = binding.device is not self._own.device
        watches = [binding.watch(everything=False)] if elsewhere else []

        result, error = None, None
        try:
            result = _in_own_thread(binding) if elsewhere else _run_muffled(binding)
        except (OutwardEffect, MemoryError):
            self._call.twin.unrepeatable.add(binding.number)
            raise _Abandoned from None
        except CheckError as finding:
            finding.add_note(f"The implementation is {binding}")
            raise
        except Exception as raised:
            error = raised
        for watch in (*watches, self._watch):
            if (stray := watch.finding(self._call.site)) and self._is_alone():
                stray.add_note(f"The implementation is {binding}")
                raise stray
        return self._outcome(binding, result, error)

    def _outcome(self, binding: Binding, result: object, error: Exception | None) -> Outcome:
        def copy(value: Any) -> Any:
            if binding.device is not None and binding.device.is_array(value):
                return read_from(binding.device, value)
            return value.copy() if isinstance(value, np.ndarray) else value

        values: dict[Node | None, Any] = {n: binding.ports[n].read() for n in binding.written}
        values |= {n: n.holder.read() for n in binding.nodes if n.holder and n.is_written}
        return Outcome({**values, None: _core.replace_arrays(result, copy)}, error)

    def _inputs(self) -> list[Array]:
        return [
            self._before[node] if node.is_written else self._own.ports[node].read()
            for node in self._own.arguments
            if not (node.is_out or node.reduction)
        ]

    def _is_allowed(self, number: int) -> bool:
        kind = self._call.task.definition.implementations[number].kind
        return bool(self._call.allowed_kinds >> KINDS.index(kind) & 1)

    def _alternatives(self) -> Iterator[Binding]:
        """The CPU's serve as the reference even for a call that `on=` keeps off it."""
        own, call = self._own, self._call
        for number, implementation in enumerate(call.task.definition.implementations):
            if number == own.number or number in call.twin.unrepeatable:
                continue
            if implementation.kind == own.implementation.kind:
                yield own.for_implementation(number, own.device)
            elif implementation.kind == "cpu":
                yield own.for_implementation(number, None)
            elif self._is_allowed(number):
                device = next((d for d in self._devices if d.kind == implementation.kind), None)
                if device is not None and _fits(own, device):
                    try:
                        yield own.for_implementation(number, device)
                    except MemoryError:
                        continue


def _differs(first: Outcome, second: Outcome, tolerance: Tolerance) -> tuple[Name, str] | None:
    if first.error and second.error:
        return None
    if error := first.error or second.error:
        return RESULT, f"only the {'first' if first.error else 'second'} raises {error!r}"
    for node, one in first.values.items():
        if node in second.values and (how := difference(one, second.values[node], tolerance)):
            return node.name if node else RESULT, how
    return None


def _run_muffled(binding: Binding) -> object:
    with muffled():
        return contextvars.copy_context().run(binding.run)


def _in_own_thread(binding: Binding) -> object:
    """A device keeps its current stream by thread, and a worker's must stay as it is."""

    def run() -> object:
        if binding.device is not None:
            binding.device.enter_thread()
        kind = KINDS.index(binding.implementation.kind)
        return _core.call_as(kind, partial(_run_muffled, binding))

    with ThreadPoolExecutor(1, "starloom-check") as thread:
        return thread.submit(contextvars.copy_context().run, run).result()


def _fits(own: Binding, device: Device) -> bool:
    """As the runtime would decide, if it could choose that device."""
    for node in own.arguments:
        port = own.ports[node]
        array, others = port.array, own.shared.get(port, ())
        if node.has(Reach.HOST_ONLY | Reach.PINNED) or array.nbytes > device.largest_buffer:
            return False
        if array.dtype.hasobject or not array.dtype.isnative:
            return False
        if port.is_written and any(key_of(other.array) != key_of(array) for other in others):
            return False
    return True
