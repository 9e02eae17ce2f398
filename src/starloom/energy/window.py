"""`measure`: the energy of a stretch of code."""

import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar, cast, overload

from starloom.energy.accumulator import Accumulator, doubts_of, warn_once
from starloom.energy.barriers import synchronize
from starloom.energy.discovery import Found, find
from starloom.energy.meter import Meter, Missing
from starloom.energy.poller import PERIOD_S, period_for, poller
from starloom.signals import interruptible, shielded

TRUSTED_PERIODS = 20  # a window may gain or lose one update, which is then at most 5%

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Energy:
    """What the meters saw in a window. They measure whole devices, other processes included.

    Attributes:
        seconds: The window's length.
        joules: The sum of `by_domain`.
        watts: Its mean power.
        by_domain: Joules by meter, such as `package-0`, `dram-0` or `gpu-0000:3b:00.0`. A meter
            that failed or did not advance has `None`.
        watts_by_domain: The same as mean power.
        platform: Joules of meters that contain the others, such as `psys`. They are not in the
            total.
        integrated: Domains whose counter is missing or stuck, so that their power was integrated.
        doubts: Domains whose counter and power reading differ by over a fifth, each with both
            figures. The counter is used. It takes a window of a second and ten periods to tell, and
            the first such window or run also gives a `RuntimeWarning`.
        too_short: The window was under 20 of a meter's periods, or no meter advanced.
        partial: The total leaves out a meter that exists but is closed or has failed.
        missing: What could not be measured, and why.
    """

    seconds: float
    joules: float | None
    watts: float | None
    by_domain: dict[str, float | None]
    watts_by_domain: dict[str, float | None]
    platform: dict[str, float | None]
    integrated: list[str]
    doubts: dict[str, str]
    too_short: bool
    partial: bool
    missing: list[Missing]

    @property
    def why(self) -> str | None:
        """The causes and remedies, if there is no total."""
        return None if self.joules is not None else "\n".join(map(str, self.missing))

    def as_dict(self) -> dict[str, Any]:
        """All but `why`, for JSON."""
        return asdict(self)


class Window:
    """Starts when it is made."""

    def __init__(self, found: Found) -> None:
        self._missing = found.missing
        self._lock = threading.Lock()  # readings must reach an accumulator in the order taken
        self._accumulators = [Accumulator(meter) for meter in found.meters]
        self._start_s, self._process = time.monotonic(), os.getpid()
        if found.meters:
            poller.add(self._poll, period_for(found.meters))

    def _poll(self) -> float:
        with self._lock:
            for accumulator in self._accumulators:
                accumulator.read()
        return PERIOD_S

    @shielded
    def read(self) -> Energy:
        if self._process != os.getpid():  # the fork may have caught the poller holding the lock
            self._lock, self._process = threading.Lock(), os.getpid()
        with self._lock:
            seconds = time.monotonic() - self._start_s
            for accumulator in self._accumulators:
                accumulator.read(insist=True)
            return _summary(self._accumulators, seconds, list(self._missing))

    def close(self) -> Energy:
        try:
            return self.read()
        finally:
            poller.remove(self._poll)


def _summary(accumulators: list[Accumulator], seconds: float, missing: list[Missing]) -> Energy:
    by_domain: dict[str, float | None] = {}
    platform: dict[str, float | None] = {}
    for accumulator in accumulators:
        meter = accumulator.meter
        joules = None if accumulator.failure else accumulator.joules or None
        (by_domain if meter.in_total else platform)[meter.name] = joules
        if joules is None:
            why = accumulator.failure or f"its reading did not advance in {seconds:.3g} s"
            remedy = "Measure again" if accumulator.failure else "Measure for longer"
            missing.append(Missing(meter.name, why, remedy, "failed"))
    if not by_domain and not missing:
        missing.append(Missing("total", "no meter of a CPU or GPU was given", "Pass one"))
    total = sum(filter(None, by_domain.values())) or None
    return Energy(
        seconds=seconds,
        joules=total,
        watts=total and total / seconds,
        by_domain=by_domain,
        watts_by_domain={name: joules and joules / seconds for name, joules in by_domain.items()},
        platform=platform,
        integrated=[a.meter.name for a in accumulators if a.integrated and not a.failure],
        doubts=doubts_of(accumulators),
        too_short=any(seconds < TRUSTED_PERIODS * a.meter.period_s for a in accumulators)
        or (total is None and any(a.meter.in_total and not a.failure for a in accumulators)),
        partial=total is not None
        and any(item.cause != "absent" and item.what not in platform for item in missing),
        missing=missing,
    )


class Measurement:
    """An open or finished window, whose `result` is an `Energy`.

    It has the attributes of `Energy` too: so far while it is open, and of its latest use
    afterwards.
    """

    def __init__(
        self, meters: Iterable[Meter] | None, on_result: Callable[[Energy], object] | None
    ) -> None:
        self._meters = None if meters is None else list(meters)
        self._on_result = on_result
        self._in_use = threading.Lock()
        self._window: Window | None = None
        self._result: Energy | None = None

    def __enter__(self) -> Self:
        opened: list[Window] = []
        try:
            self._open(opened)
        except BaseException:  # perhaps a signal that was held back until the end
            if opened:
                self._close()
            raise
        return self

    @shielded
    def _open(self, opened: list[Window]) -> None:
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("this measurement is already open: call measure() again to nest")
        try:
            found = find() if self._meters is None else Found(self._meters, [])
            interruptible(synchronize)()
            self._window = Window(found)
        except BaseException:
            self._in_use.release()
            raise
        opened.append(self._window)

    @shielded
    def _close(self) -> Energy:
        assert self._window is not None
        try:
            self._result = result = self._window.close()
            return result
        finally:
            self._window = None
            self._in_use.release()

    @shielded
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None or issubclass(error_type, Exception):  # Ctrl-C does not wait
                interruptible(synchronize)()
        finally:
            result = self._close()
        warn_once(result.doubts, stacklevel=2)
        if self._on_result:
            interruptible(self._on_result)(result)

    @property
    def result(self) -> Energy:
        if window := self._window:
            return window.read()
        if self._result is None:
            raise RuntimeError("nothing has been measured yet: use `with`, or call the function")
        return self._result

    def __getattr__(self, name: str) -> Any:
        if name in Energy.__dataclass_fields__ or name in ("why", "as_dict"):
            return getattr(self.result, name)
        raise AttributeError(f"a measurement has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<measurement: {'open' if self._window else self._result or 'not started'}>"

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("calling a generator does no work: measure the loop over it instead")

        def keep(result: Energy) -> None:
            self._result = result
            if self._on_result:
                self._on_result(result)

        def measured(*args: Any, **kwargs: Any) -> Any:
            with Measurement(self._meters, keep):
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with Measurement(self._meters, keep):
                return await function(*args, **kwargs)

        chosen: Any = awaited if inspect.iscoroutinefunction(function) else measured
        functools.update_wrapper(chosen, function)
        chosen.energy = self
        return cast(Function, chosen)


@overload
def measure(function: Function, /) -> Function: ...
@overload
def measure(
    *, meters: Iterable[Meter] | None = None, on_result: Callable[[Energy], object] | None = None
) -> Measurement: ...
def measure(
    function: Callable[..., Any] | None = None,
    /,
    *,
    meters: Iterable[Meter] | None = None,
    on_result: Callable[[Energy], object] | None = None,
) -> Any:
    """Measure a `with` block, or each call of a decorated function, on all meters or those given.

    Windows may nest, overlap and run in any thread, for any length of time. Both ends wait for the
    active runtime's tasks, and for the GPUs that the process uses through CUDA, or through PyTorch
    or CuPy on ROCm. Finish your own OpenCL queues yourself.

    A decorated function may be `async`. Its attribute `energy` has the latest call's figures, and
    `on_result` gets every call's.
    """
    if function is not None and not callable(function):
        raise TypeError("measure() takes a function to decorate; give meters as meters=[...]")
    measurement = Measurement(meters, on_result)
    return measurement if function is None else measurement(function)
