"""A runtime's checker: it gets every call, and hears of every wait.

A call returns only once its task has ended. So a body has the process to itself, any change while
it runs is its own, and any change between calls is the program's. A task that waits for the program
could then never end, so the caller goes on after a while, and the checks make do with less.
"""

import itertools
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from starloom import _core
from starloom.checking import twins
from starloom.checking.bindings import Binding
from starloom.checking.body_run import run_checked
from starloom.checking.byte_sets import Array
from starloom.checking.calls import Call, is_library
from starloom.checking.company import Activity, OtherThreads
from starloom.checking.findings import Name
from starloom.checking.ledger import Ledger
from starloom.checking.nodes import Node, Reach, lasting_arrays, nodes_from
from starloom.checking.objects import Objects
from starloom.data.arguments.kinds import Kind
from starloom.data.modes import MODES, Mode
from starloom.errors import CheckError, DataLostError, DeadlockError
from starloom.runtime.extension import Extension, Operations, Run
from starloom.signals import RLock, shielded
from starloom.tasks.task import Task

IDLE_PATIENCE_S = 1.0
BUSY_PATIENCE_S = 60.0  # it may be spinning until the program sets a flag
_TURN_S = 0.1

_serials = itertools.count()


class Checker(Extension):
    def __init__(self, fetch: Callable[[Sequence[Array]], None] | None) -> None:
        """`fetch` brings the host's bytes up to date, if there are devices."""
        self._fetch = fetch

    def start(self, run: Run) -> None:
        self._session = session = run.session
        self._cpus, self._devices = run.cpus, run.devices
        self._has_ranks = session.router is not None
        self._submit = session.router or session.submit_here
        self.ranks = getattr(session.router, "ranks", None)  # `sl.empty` asks the router
        self._run_id = object()
        self._ledger, self._objects = Ledger(), Objects()

        self._lock = RLock()  # for all that follows
        self._found: deque[CheckError] = deque()  # those that no task failed with
        self._warnings: dict[str, bool] = {}  # and whether each has been given
        self._callers = self._bodies_running = self._bodies_started = 0
        self._late: deque[_core.Future[Any]] = deque()
        # Written on a device or into a private copy, so the host's bytes have yet to change.
        self._unsettled: dict[object, Array] = {}
        session.router, session.on_inquiry = self, self._release_objects

    def wrap(self, inner: Operations) -> Operations:
        return _CheckedOperations(self, inner)

    def __call__(
        self, callable: _core.Callable, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> _core.Future[Any]:
        frame = sys._getframe().f_back
        relay, task = twins.relay_for(frame), _core.task_of(callable)
        if self._session.inherited or not isinstance(task, Task):
            return relay(self._submit, callable, args, kwargs)
        self._give_warnings()
        with self._lock:
            self._catch_up()
            self._callers += 1
        try:
            if self._callers == 1 and not self._late and is_library(frame):
                # No earlier task is left to take up these arrays, so this one can run as usual.
                self._release((args, kwargs))
                return relay(self._submit, callable, args, kwargs)
            twin = twins.Twin.of(task, self._run_id)
            call = Call(callable, twin, args, kwargs or {}, frame, next(_serials))
            self._note(self._objects.release(call.nodes))
            box: list[twins.Runner] = [partial(self._run, call)]
            finished = 0 if self._session.closed else self._session.counts()[1]
            token = twins.runner.set(box)
            try:
                future = relay(self._submit, twin.with_options_of(callable), args, kwargs)
            except RuntimeError:
                if not self._session.closed:
                    raise
                return callable(*args, **(kwargs or {}))  # another thread has just closed it
            finally:
                twins.runner.reset(token)
            if self._wait_for(call, future):
                box.clear()
                self._let_worker_finish(finished)
        finally:
            with self._lock:
                self._callers -= 1
        nodes = call.describe()
        with self._lock:
            self._catch_up()
            # A result may come back changed from another rank.
            may_come_back = self._has_ranks and any(node.kind == Kind.FUTURE for node in nodes)
            if not (call.is_from_library or may_come_back or self._bodies_running or self._late):
                self._note(self._objects.hold(call.site, nodes))
        if not self._session.closed:
            given = lasting_arrays(nodes)
            if call.activity is None:  # it has yet to run, or runs on another rank
                self._note(self._take_over(call, given))
            self._hold(call, given)
        return future

    @shielded
    def after_wait(self, drained: bool = False) -> None:
        """Raise the first finding that no task has failed with."""
        if self._session.inherited:
            return
        self._release_objects()
        if drained:
            self._note(self._ledger.verify())
        self._give_warnings()
        with self._lock:
            self._catch_up()
            if self._found:
                raise self._found.popleft()

    def take_last_look(self) -> None:
        """Before the runtime closes. From then on, other threads' calls run inline and unseen."""
        if not (self._session.inherited or self._session.closed):
            self._release_objects()
            self._note(self._ledger.verify())

    def report(self, leaving_with: BaseException | None) -> None:
        """After the runtime has closed: raise the first finding, unless that would hide more."""
        if self._session.inherited or not self._session.closed:
            return
        self._ledger.release(None)
        self._objects.release()
        with self._lock:
            found, self._found = self._found, deque()
            self._late.clear()
            self._unsettled.clear()
        if found and leaving_with is not None:
            leaving_with.add_note(f"Also, {found[0]}")
        elif found:
            if len(found) > 1:
                found[0].add_note(f"{len(found) - 1} more argument(s) were changed too")
            raise found[0]
        if leaving_with is None:
            self._give_warnings()

    @shielded
    def hand_back(self, arrays: Sequence[Any] | None, written: bool) -> None:
        self._release(arrays)

    def _release(self, data: object) -> None:
        """The program may change these data again; with None, all."""
        self._release_objects()
        if data is not None and self._ledger.is_empty:
            return
        arrays = None if data is None else _arrays_in(data)
        self._note(self._ledger.verify(arrays))
        self._ledger.release(arrays)

    @contextmanager
    def hold(self, held: _core.Hold, mode: Mode) -> Iterator[None]:
        arrays = _arrays_in(held.arrays)
        self._release_objects()
        self._note(self._ledger.verify(arrays))
        loan = object()
        self._ledger.lend(loan, [] if mode is MODES["In"] else arrays)
        try:
            yield
        finally:
            if not self._session.inherited:
                self._ledger.end_loan(loan)

    def _wait_for(self, call: Call, future: _core.Future[Any]) -> bool:
        """Whether it ended. Behind two tasks that wait for the program, more would be futile."""
        workers = self._cpus + len(self._devices)
        may_wait = len(self._late) < min(workers, 2) and not self._session.runs_this_thread
        idle_turns, deadline = 0, time.monotonic() + BUSY_PATIENCE_S
        is_done = False
        try:
            while may_wait and not (is_done := _ends_within(future, _TURN_S)):
                idle_turns = 0 if self._is_progressing(call) else idle_turns + 1
                is_idle = idle_turns * _TURN_S >= IDLE_PATIENCE_S
                may_wait = not ((is_idle or time.monotonic() > deadline) and call.stop_waiting())
        except DeadlockError:  # this thread's own acquire holds it up
            pass
        finally:
            if not is_done:
                call.stop_waiting(even_if_pinned=True)
                with self._lock:
                    self._late.append(future)
        return is_done

    def _let_worker_finish(self, finished_before: int) -> None:
        """A future fails before its task has finished, and the next body would not seem alone."""
        deadline = time.monotonic() + IDLE_PATIENCE_S
        while not (self._has_ranks or self._session.closed) and time.monotonic() < deadline:
            if self._session.counts()[1] > finished_before:
                return
            time.sleep(1e-4)

    def _is_progressing(self, call: Call) -> bool:
        if call.activity is None:  # its inputs may be waiting for a slower rank
            return self._has_ranks and not self._late
        return call.activity.has_computed()

    def _catch_up(self) -> None:
        """With the lock. When no task is left, the host's bytes can be made to stay still."""
        with suppress(DeadlockError):
            while self._late and _ends_within(self._late[0], 0):
                self._late.popleft()
        self._late.rotate(-1)  # or else one that never ends would keep all later ones
        if self._late or self._callers or not self._unsettled or self._session.closed:
            return
        if self._fetch:
            with suppress(DataLostError):  # whoever needs that data will hear of it
                self._fetch(list(self._unsettled.values()))
        while self._unsettled:
            self._ledger.end_loan(self._unsettled.popitem()[0])

    def _run(self, call: Call, number: int, roots: list[Any], survey: list[Any]) -> object:
        """On a worker, in place of the body."""
        place = _core.running_worker()
        is_on_device = call.task.definition.implementations[number].kind != "cpu"
        call.activity = Activity(is_on_device)
        device = self._devices[place[1] - self._cpus] if is_on_device and place else None
        binding = Binding(call, number, roots, nodes_from(survey), device)
        given = lasting_arrays(binding.nodes)
        on_host = [p.array for p in binding.ports.values() if p.is_written and p.device is None]
        found = self._take_over(call, given, on_host)
        found += self._objects.release(binding.nodes)
        if found:
            self._note(found[1:])
            raise found[0]
        written = [node for node in given if node.is_written]
        at_once = [node for node in written if node.given is node.object]

        with self._lock:
            for node in written:
                if node.given is not node.object:
                    self._lend_until_settled(node)
            self._bodies_running += 1
            self._bodies_started += 1
            was_alone, started = self._bodies_running == 1, self._bodies_started
        submitted, finished, _, _ = self._session.counts()
        threads = OtherThreads(call.caller)

        def has_no_task_beside() -> bool:
            # The messages between ranks are tasks too, but they write no array of the program's.
            no_plain_call = finished + 1 == submitted == self._session.counts()[0]
            return (
                was_alone and self._bodies_started == started and (no_plain_call or self._has_ranks)
            )

        def is_alone() -> bool:
            return has_no_task_beside() and not call.is_late and not threads.have_run()

        def unsure(name: Name) -> None:
            if has_no_task_beside():
                self._warn(call, name)

        self._ledger.lend(call, on_host)
        try:
            if call.is_from_library:
                return binding.run()
            return run_checked(binding, self._devices, is_alone, unsure)
        except CheckError:
            self._ledger.verify()  # what the body changed is not to be blamed on the caller
            raise
        finally:
            self._ledger.end_loan(call)
            self._hold(call, at_once)
            with self._lock:
                self._bodies_running -= 1

    def _take_over(
        self, call: Call, given: list[Node], more: Sequence[Array] = ()
    ) -> list[CheckError]:
        found = self._ledger.verify([*(node.object for node in given if node.is_written), *more])
        found += self._ledger.verify_inputs(node.object for node in given if not node.is_written)
        for node in filter(self._is_watched, given):
            self._ledger.pass_on(node.object, call.site, node.name)
        return found

    def _is_watched(self, node: Node) -> bool:
        """Whether the program can touch this array without `acquire`."""
        if node.is_inside(Kind.DATA) or (self._has_ranks and node.is_inside(Kind.FUTURE)):
            return False
        return node.has(Reach.ARGUMENT) or node.object.flags.writeable

    def _lend_until_settled(self, node: Node) -> None:
        if self._is_watched(node):
            key = _core.view_key(node.object)
            self._unsettled[key] = node.object
            self._ledger.lend(key, [node.object])
        else:
            self._ledger.release([node.object])

    def _hold(self, call: Call, given: list[Node]) -> None:
        for node in filter(self._is_watched, given) if not call.is_from_library else ():
            is_brief = not node.has(Reach.DIRECT)
            self._note(self._ledger.hold(node.object, call.site, node.name, is_brief))

    def _release_objects(self) -> None:
        if not self._session.inherited:
            self._note(self._objects.release() + self._ledger.release_brief())

    def _note(self, found: list[CheckError]) -> None:
        if found:
            with self._lock:
                self._found += found

    def _warn(self, call: Call, name: Name) -> None:
        text = (
            f"{name} changed while {call.site.task}(), called at {call.site.line}, was running. "
            "The program was running too, so check=True can't tell whether the task wrote it."
        )
        with self._lock:
            self._warnings.setdefault(text, False)

    def _give_warnings(self) -> None:
        """On the program's thread, where one that is an error can't fail a task."""
        with self._lock:
            due = [text for text, given in self._warnings.items() if not given]
            self._warnings |= dict.fromkeys(due, True)
        for text in due:
            warnings.warn(text, RuntimeWarning, stacklevel=3)


class _CheckedOperations:
    def __init__(self, checker: Checker, inner: Operations) -> None:
        self._checker, self._inner = checker, inner

    def wait(self, data: tuple[object, ...]) -> None:
        self._inner.wait(data)
        self._checker.after_wait()

    def drain(self) -> None:
        self._inner.drain()
        self._checker.after_wait(drained=True)

    def acquire(self, data: object, mode: Mode) -> AbstractContextManager[Any]:
        return self._inner.acquire(data, mode)

    def gather(self, data: object, root: int) -> Any:
        return self._inner.gather(data, root)

    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt):
                self._checker.take_last_look()
            self._inner.finish(error, at_exit)
        except BaseException as raised:
            self._checker.report(raised)
            raise
        self._checker.report(error)


def _ends_within(future: _core.Future[Any], seconds: float) -> bool:
    try:
        _core.wait_for(future, seconds)
    except DeadlockError:  # which may be a TimeoutError too
        raise
    except TimeoutError:
        return False
    return True


def _arrays_in(data: object) -> list[Array]:
    description = _core.describe_values([("data", data, None)])
    return [node.object for node in lasting_arrays(nodes_from(_core.survey(description)))]
