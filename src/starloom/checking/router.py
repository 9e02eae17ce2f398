"""Takes each call of a checked run, and runs its body under the checks."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from starloom import _core
from starloom.checking import implementations, reductions
from starloom.checking.arrays import lasting_arrays
from starloom.checking.byte_sets import Array
from starloom.checking.caller_changes import CallerChanges
from starloom.checking.calls import Call, CheckedTask, is_library, relay_for, running_with
from starloom.checking.findings import CHANGED_MEANWHILE
from starloom.checking.invocation import Invocation
from starloom.checking.outputs import Outputs
from starloom.checking.pacing import Pacer
from starloom.checking.reruns import Abandoned, Reruns
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.errors import CheckError, DataLostError
from starloom.runtime.extension import Run
from starloom.signals import RLock
from starloom.tasks.task import Task

Fetch = Callable[[Sequence[Array]], None]  # brings the host's bytes up to date from the devices


class Router:
    def __init__(self, run: Run, changes: CallerChanges, fetch: Fetch | None) -> None:
        self.session = session = run.session
        self.ranks = getattr(session.router, "ranks", None)  # `sl.empty` asks the router
        self.rank = getattr(session.router, "rank", None)
        self._submit = session.router or session.submit_here
        self._cpus, self._devices, self._has_ranks = run.cpus, run.devices, run.is_distributed
        self._changes, self._fetch, self._pacer = changes, fetch, Pacer(run)

        self._lock = RLock()  # for all that follows
        self._tasks: WeakKeyDictionary[Task[Any], CheckedTask] = WeakKeyDictionary()
        self._callers = 0
        # Arrays that were written on a device or in a private copy. Their bytes have yet to change.
        self._unsettled: dict[object, Array] = {}
        self._ignoring_unsettled = ExitStack()

    def __call__(
        self, callable: _core.Callable, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> _core.Future[Any]:
        frame = sys._getframe().f_back
        relay, task = relay_for(frame), _core.task_of(callable)
        if self.session.inherited or not isinstance(task, Task):
            return relay(self._submit, callable, args, kwargs)
        with self._lock:
            self.catch_up()
            self._callers += 1
        try:
            if is_library(frame) and self._callers == 1 and not self._pacer.has_late_tasks():
                # No earlier task is left to take up these arrays, so this one can run unchecked.
                self._changes.hand_back((args, kwargs))
                return relay(self._submit, callable, args, kwargs)
            call = Call(callable, self._checked(task), args, kwargs or {}, frame)
            finished_before = self._pacer.finished_count()
            try:
                with running_with(partial(self._run, call)) as runner:
                    future = relay(self._submit, call.callable, args, kwargs)
            except RuntimeError:
                if not self.session.closed:
                    raise
                return callable(*args, **(kwargs or {}))  # another thread has just closed it
            if self._pacer.wait_for(call.turn, future, finished_before):
                runner.clear()
        finally:
            with self._lock:
                self._callers -= 1
        self._remember(call)
        return future

    def catch_up(self) -> None:
        """Once no task is left, makes the host's bytes final, so that they can be watched again."""
        if self.session.inherited:
            return
        with self._lock:
            if self._pacer.has_late_tasks() or self._callers or self.session.closed:
                return
            if self._fetch and self._unsettled:
                with suppress(DataLostError):  # whoever needs that data will hear of it
                    self._fetch(list(self._unsettled.values()))
            self.clear()

    def clear(self) -> None:
        self._pacer.clear()
        self._unsettled.clear()
        self._ignoring_unsettled.close()

    def _checked(self, task: Task[Any]) -> CheckedTask:
        with self._lock:
            known, count = self._tasks.get(task), len(task.definition.implementations)
            if known is None or len(known.definition.implementations) != count:
                known = self._tasks[task] = CheckedTask(task)
            return known

    def _remember(self, call: Call) -> None:
        """As a call returns: from now on, the program must leave alone what it passed."""
        nodes = call.describe()
        # A result may come back changed from another rank.
        may_come_back = self._has_ranks and any(node.kind == Kind.FUTURE for node in nodes)
        with self._lock:
            self.catch_up()
            if not (call.is_from_library or may_come_back) and self._pacer.is_idle():
                self._changes.remember_objects(call.site, nodes)
        if not self.session.closed:
            if not call.turn.has_started:  # it is held up, or it runs on another rank
                self._changes.verify_before_task(nodes)
            self._remember_arrays(call, lasting_arrays(nodes))

    def _remember_arrays(self, call: Call, nodes: list[Node]) -> None:
        if not call.is_from_library:
            self._changes.remember_arrays(call.site, filter(self._is_exposed, nodes))

    def _is_exposed(self, node: Node) -> bool:
        """Whether the program can change this array without `acquire`."""
        kinds = {each.kind for each in node.trail()}
        if Kind.DATA in kinds or (self._has_ranks and Kind.FUTURE in kinds):
            return False
        return node.is_argument or node.object.flags.writeable

    def _run(self, call: Call, number: int, roots: list[Any], nodes: list[Node]) -> object:
        """Runs on a worker, in place of the implementation with this number."""
        place = _core.running_worker()
        is_on_device = call.task.definition.implementations[number].kind != "cpu"
        call.turn.start(is_on_device)
        device = self._devices[place[1] - self._cpus] if is_on_device and place else None
        body = Invocation(call, number, roots, nodes, device)
        on_host = [a.array for a in body.arrays.values() if a.is_written and a.device is None]
        written = [node for node in lasting_arrays(nodes) if node.is_written]
        with self._pacer.running(call.turn) as is_alone:
            with self._lock:
                self._changes.pass_to_body(nodes, on_host)
                for node in written:
                    if node.given is not node.object:
                        self._ignore_until_settled(node)
            try:
                with self._changes.ignoring(on_host):
                    return body.run() if call.is_from_library else self._check(body, is_alone)
            except CheckError:
                self._changes.accept_all()  # what the body changed is not the caller's fault
                raise
            finally:
                self._remember_arrays(call, [node for node in written if node.given is node.object])

    def _ignore_until_settled(self, node: Node) -> None:
        if not self._is_exposed(node):
            self._changes.forget([node.object])
        elif (key := _core.view_key(node.object)) not in self._unsettled:
            self._unsettled[key] = node.object
            self._ignoring_unsettled.enter_context(self._changes.ignoring([node.object]))

    def _check(self, body: Invocation, is_alone: Callable[[], bool]) -> object:
        """Runs the body once in a way that counts, and then as often as the checks need."""
        call, watch = body.call, body.watch(everything=is_alone())
        reruns = Reruns(body, watch, is_alone) if body.can_be_repeated() and is_alone() else None
        outputs = Outputs(body)

        def check(result: object, error: Exception | None) -> None:
            finding = watch.finding(call.site)  # first, since `is_alone` covers the time until now
            if finding and is_alone():
                raise finding from error
            if finding and (changed := watch.changed_input()):
                raise call.site.finding(CHANGED_MEANWHILE, changed) from error
            if reruns and is_alone() and call.turn.keep_caller_waiting():
                with reruns.following(result, error), suppress(Abandoned):
                    outputs.check_by_reruns(reruns)
                    if error is None:
                        reductions.check(reruns)
                        implementations.check(reruns, self._devices)
            if error is None:
                outputs.check_written()

        with outputs.poisoned():
            try:
                result = body.run()
            except CheckError:
                raise
            except Exception as error:
                check(None, error)
                raise
            check(result, None)
        return result
