"""Runs a call again: with other contents in its `Out` arrays, and with its other implementations.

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

from starloom.devices.base import KINDS, Device
from starloom.runtime import _core
from starloom.runtime.checking import fills, findings, places
from starloom.runtime.checking.agreement import EXACT, Tolerance, difference
from starloom.runtime.checking.bindings import Binding
from starloom.runtime.checking.byte_sets import Array
from starloom.runtime.checking.fills import Fill
from starloom.runtime.checking.findings import RESULT, Name
from starloom.runtime.checking.muffling import OutwardEffect, muffled
from starloom.runtime.checking.ports import Port, mapped, read_from
from starloom.runtime.checking.reach import Via
from starloom.runtime.checking.watch import Watch
from starloom.runtime.errors import CheckError

_OTHER_FILLS: tuple[Fill, ...] = ("opposite", "zero", "high", "low")
# A body that tosses a coin gets through all repeats once in 2^24 times. Slow ones get fewer.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEATS_S = 8, 24, 2.0


class Outcome(NamedTuple):
    arrays: list[Array]  # one for each written port
    named: list[tuple[Name, object]]  # those arrays, the written objects and the result
    error: Exception | None


class _Abandoned(Exception):
    """Nothing more can be learned from this call."""


class Reruns:
    def __init__(self, own: Binding, devices: Sequence[Device], is_alone: Callable[[], bool]):
        self._own, self._call, self._devices, self._is_alone = own, own.call, devices, is_alone
        self._places = [place for _, place, _ in own.call.reach.places] + places.shared_generators()
        self._state_before = [place.read() for place in self._places]
        self._before = [port.read() for port in own.written]

    @classmethod
    def if_possible(
        cls, own: Binding, devices: Sequence[Device], is_alone: Callable[[], bool]
    ) -> Self | None:
        """Call it before the real run."""
        call = own.call
        is_useful = own.outs or len(call.task._implementations) > 1
        is_safe = call.task._repeatable and call.reach.is_repeatable and own.is_plain
        if call.reach.residents and call.has_resident():
            is_safe = False
        if is_useful and is_safe and own.number not in call.twin.unrepeatable and is_alone():
            return cls(own, devices, is_alone)
        return None

    def check(self, result: object, error: Exception | None, watch: Watch) -> None:
        self._watch = watch
        real = self._outcome(self._own, result, error)
        state_after = [place.read() for place in self._places]
        changes = zip(self._places, self._state_before, state_after, strict=True)
        changed = {place.key: place for place, a, b in changes if not places.same_contents(a, b)}
        try:
            self._check_outs(real)
            if error is None and not any(place.is_random for place in changed.values()):
                self._check_implementations(real)
        except _Abandoned:
            pass
        finally:
            for port, values in zip(self._own.written, real.arrays, strict=True):
                port.write(values)
            is_alone = self._is_alone()  # or else a change may be another thread's
            for place, contents in zip(self._places, state_after, strict=True):
                if is_alone or place.key in changed:
                    place.restore(contents)

    def _check_outs(self, real: Outcome) -> None:
        own, explored = self._own, self._call.twin.explored
        if not own.outs:
            return
        key = own.number, self._call.site.line
        tried = ("zero",) if real.error else _OTHER_FILLS[: 1 if key in explored else None]
        explored.add(key)
        for fill in tried:
            run = partial(self._attempt, own, dict.fromkeys(own.outs, fill))
            other = run()
            if _differs(real, other, EXACT):
                self._confirm(EXACT, (own, partial(self._attempt, own), real), (own, run, other))
                raise self._misuse_of_out(real, fill) from real.error

    def _misuse_of_out(self, real: Outcome, telling: Fill) -> CheckError:
        own, site = self._own, self._call.site
        outcomes: dict[Fill, Outcome] = {"poison": real}
        for fill in _OTHER_FILLS:
            outcomes[fill] = self._attempt(own, dict.fromkeys(own.outs, fill))
        for port in own.outs if not any(o.error for o in outcomes.values()) else ():
            at = own.written.index(port)
            each = [
                fills.still_filled(o.arrays[at], own.fill(port, f)) for f, o in outcomes.items()
            ]
            masks = [np.all(same_part, axis=0) for same_part in zip(*each, strict=True)]
            if where := fills.describe(masks, tuple(port.array.shape)):
                own.require_no_rebinding(port.name, all(mask.all() for mask in masks))
                return findings.unwritten(site, port.name, where, or_read=False)
        for port in own.outs:
            if found := _differs(real, self._attempt(own, {port: telling}), EXACT):
                break
        else:
            port, found = own.outs[0], _differs(real, outcomes[telling], EXACT)
        if found is None:
            raise _Abandoned
        if real.error or outcomes[telling].error:
            effect = "whether the body raises depends on what was there"
        else:
            effect = f"{found[0]} ends up depending on what was there"
        return findings.read_output(site, port.name, effect)

    def _check_implementations(self, real: Outcome) -> None:
        own, call = self._own, self._call
        if call.task._tolerance == float("inf"):
            return
        tolerance = Tolerance(call.task._tolerance, self._inputs)
        for other in self._alternatives():
            try:
                run = partial(self._attempt, other)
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

    def _attempt(self, binding: Binding, chosen: dict[Port, Fill] | None = None) -> Outcome:
        if not self._is_alone():
            raise _Abandoned
        for place, contents in zip(self._places, self._state_before, strict=True):
            place.restore(contents)
        for port, values in zip(binding.written, self._before, strict=True):
            port.write(values)
        for port in binding.outs:
            port.write(binding.fill(port, (chosen or {}).get(port, "poison")))
        elsewhere = binding.device is not self._own.device
        watches = [Watch(binding.ports, beside=False)] if elsewhere else []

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

        arrays = [port.read() for port in binding.written]
        named: list[tuple[Name, object]] = []
        named += zip((port.name for port in binding.written), arrays, strict=True)
        for name, place, via in self._call.reach.places:
            if via is Via.WRITTEN and not place.is_random:
                named.append((name, place.read()))
        return Outcome(arrays, [*named, (RESULT, mapped(result, copy))], error)

    def _inputs(self) -> list[Array]:
        before = dict(zip(self._own.written, self._before, strict=True))
        return [before[p] if p in before else p.read() for p in self._own.ports if not p.is_out]

    def _is_allowed(self, number: int) -> bool:
        kind = self._call.task._implementations[number].kind
        return bool(self._call.allowed_kinds >> KINDS.index(kind) & 1)

    def _alternatives(self) -> Iterator[Binding]:
        """The CPU's serve as the reference even for a call that `on=` keeps off it."""
        own, call = self._own, self._call
        for number, implementation in enumerate(call.task._implementations):
            if number == own.number or number in call.twin.unrepeatable:
                continue
            if implementation.kind == own.implementation.kind:
                yield Binding(call, number, own.values, own.device)
            elif implementation.kind == "cpu":
                yield Binding(call, number, _copied_to(None, own), None)
            elif self._is_allowed(number):
                device = next((d for d in self._devices if d.kind == implementation.kind), None)
                if device is not None and _fits(own, device):
                    try:
                        yield Binding(call, number, _copied_to(device, own), device)
                    except MemoryError:
                        continue


def _differs(first: Outcome, second: Outcome, tolerance: Tolerance) -> tuple[Name, str] | None:
    if first.error and second.error:
        return None
    if error := first.error or second.error:
        return RESULT, f"only the {'first' if first.error else 'second'} raises {error!r}"
    for (name, one), (_, other) in zip(first.named, second.named, strict=True):
        if how := difference(one, other, tolerance):
            return name, how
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
    for port in own.ports:
        dtype = port.array.dtype
        if dtype.hasobject or not dtype.isnative or port.array.nbytes > device.largest_buffer:
            return False
        if port.is_written and any(_key(o) != _key(port) for o in own.shared.get(port, ())):
            return False
    return True


def _key(port: Port) -> object:
    return id(port.array) if port.device else _core.view_key(port.array)


def _copied_to(device: Device | None, own: Binding) -> list[Any]:
    by_view: dict[object, Any] = {}
    for port in own.ports:
        if _key(port) not in by_view:
            copy: Any = np.array(port.read(), order="C")
            if device is not None:
                values, buffer = copy, device.allocate(copy.nbytes) if copy.size else None
                copy = device.array(buffer, values.shape, values.dtype)
                Port(port.name, port.mode, copy, device).write(values)
            by_view[_key(port)] = copy
    copies = {id(port.array): by_view[_key(port)] for port in own.ports}
    return [mapped(value, lambda leaf: copies.get(id(leaf), leaf)) for value in own.values]
