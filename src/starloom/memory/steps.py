"""Work that has been enqueued on a device, and the threads that see it end."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from starloom.devices.base import Device, Event
from starloom.errors import DataLostError, DeviceError


@dataclass(eq=False, repr=False, slots=True)
class Step:
    """A copy or a task's launch."""

    watcher: "Watcher"
    event: Event | None
    needs: Sequence["Step"]  # the steps that made its input: their failure is its own
    on_host: Callable[[], None] | None = None  # the part that follows the event
    held: object = None  # host memory that must outlive it
    # For a trace. It is told when the step could begin at the earliest, and when it had ended.
    report: Callable[[int, int], None] | None = None
    ended_ns: int = 0
    done: bool = False
    error: BaseException | None = None

    def wait(self) -> None:
        if not self.done:
            self.watcher.wait_until(lambda: self.done)

    def passed_on(self) -> BaseException | None:
        """The error for a step or a reader that needs what this one should have made."""
        return self.error


class Launch(Step):
    """The work of a task, or of a batch of short ones, on a compute queue.

    Short tasks get an event only if something needs it.
    """

    __slots__ = ("load", "name", "start", "tokens", "typical")

    name: str  # of its first task
    load: int  # how much it counts towards the limit on launches in flight
    start: Event | None  # if it is timed
    tokens: list[int]  # native code's handles on the tasks
    typical: bool  # its time is worth learning from

    def passed_on(self) -> BaseException | None:
        if self.error is None:
            return None
        if isinstance(self.error, DataLostError):
            again = DataLostError(*self.error.args)  # each task adds its own note
            again.__cause__ = self.error.__cause__
            return again
        device = self.watcher.device.name
        lost = DataLostError(
            f"data was lost when task {self.name}() failed on {device}: {self.error}"
        )
        lost.__cause__ = self.error
        return lost


def unfinished(steps: list[Step]) -> list[Step]:
    return [step for step in steps if not step.done]


def events_to_follow(steps: Iterable[Step], device: Device) -> list[Event]:
    """Events that order work on `device` after the steps. Waits for those that have none."""
    events = []
    for step in steps:
        event, source = step.event, step.watcher.device
        if step.done:
            continue
        if step.on_host is not None or not device.shares_events_with(source):
            step.wait()
        else:
            # The queue is in order, so an event made later covers a launch that has none.
            events.append(event if event is not None else source.mark())
    return events


class Watcher:
    """A thread that waits for one queue's steps in order.

    A step needs only steps made before it, and a watcher takes no other lock, so any thread may
    wait for any step while holding any lock. It calls `starting` with a step before it waits for
    it, and `finished` with steps that have completed.
    """

    def __init__(
        self,
        device: Device,
        name: str,
        starting: Callable[[Any], None] = lambda step: None,
        finished: Callable[[list[Any]], None] = lambda steps: None,
    ) -> None:
        self.device = device
        self._starting = starting
        self._finished = finished
        self._steps: deque[Step] = deque()
        # A lock for each sleeping thread. With a Condition, Ctrl-C could leave its lock held.
        self._sleepers: deque[threading.Lock] = deque()
        self._more = threading.Event()
        self._stopping = False
        self._last_end_ns = 0
        self._thread = threading.Thread(target=self._run, name=f"starloom-{name}", daemon=True)
        self._thread.start()

    def add(self, step: Step) -> None:
        self._steps.append(step)
        if not self._more.is_set():
            self._more.set()

    def failed(self, failure: Exception, needs: Sequence[Step]) -> Step:
        """Stands for a step that the driver refused to enqueue."""
        step = Step(self, None, ())
        for need in needs:
            need.wait()
            step.error = step.error or need.passed_on()
        step.error = step.error or self._driver_error(failure)
        step.done = True
        return step

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            sleeper = threading.Lock()
            sleeper.acquire()
            self._sleepers.append(sleeper)
            if not condition():  # any change from now on is followed by a wake-up
                sleeper.acquire()

    def stop(self) -> None:
        self._stopping = True
        self._more.set()
        self._thread.join()

    def _run(self) -> None:
        while self._steps or not self._stopping:
            self._more.clear()
            if self._steps:
                self._finish(self._next_group())
            elif not self._stopping:
                self._more.wait()

    def _next_group(self) -> list[Step]:
        """The steps up to the first that has an event."""
        group = [self._steps.popleft()]
        while group[-1].event is None and self._steps:
            group.append(self._steps.popleft())
        return group

    def _finish(self, group: list[Step]) -> None:
        failure: BaseException | None = None
        last = group[-1]
        self._starting(last)
        try:
            self.device.wait(last.event if last.event is not None else self.device.mark())
            if last.on_host is not None:
                last.on_host()
        except Exception as error:
            failure = error
        now = time.monotonic_ns()
        checked: list[Step] = []
        for step in group:
            if step.report is not None and failure is None:
                step.report(max([self._last_end_ns, *(n.ended_ns for n in step.needs)]), now)
            step.ended_ns = self._last_end_ns = now
            error_of_input = None
            for need in step.needs:
                if need.watcher is not self and not need.done:
                    self._announce(checked)  # it may in turn need one of these
                    checked = []
                    need.wait()
                if need.error is not None:
                    error_of_input = need.passed_on()
            if error_of_input or failure:
                step.error = error_of_input or self._driver_error(failure)
            step.needs = ()
            checked.append(step)
        self._announce(checked)

    def _announce(self, steps: list[Step]) -> None:
        self._finished(steps)
        for step in steps:
            step.done = True
            step.event = step.on_host = step.held = step.report = None
        for _ in range(len(self._sleepers)):
            self._sleepers.popleft().release()

    def _driver_error(self, failure: BaseException | None) -> DeviceError:
        """A new one for each step: one event may cover several, and any of them may be at fault."""
        error = DeviceError(f"{self.device.name} reported: {failure}")
        error.__cause__ = failure
        return error
