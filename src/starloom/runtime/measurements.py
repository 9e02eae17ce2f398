"""The methods of `sl.Runtime` that predict and measure."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

from starloom.devices.base import KINDS
from starloom.runtime.tasks import Task

if TYPE_CHECKING:
    from starloom.models import Prediction
    from starloom.runtime.assembly import Assembly
    from starloom.runtime.metering.calibration import Calibration
    from starloom.runtime.metering.counts import RunCounts
    from starloom.runtime.metering.learning import RunEnergy
    from starloom.runtime.metering.observer import Metering
    from starloom.runtime.runtime import Runtime
    from starloom.simulation import Machine


class Measurements:
    """Only `Runtime` derives from it."""

    _parts: "Assembly | None"
    _machine: "Machine | None"

    def predict(
        self, task: Task[Any], /, *args: object, on: str = "cpu", **kwargs: object
    ) -> "Prediction | None":
        """What this call would take on that kind of device, or None if nothing is known.

        Nothing runs, and the arrays' elements are not read. It also works on a closed runtime.
        """
        from starloom.runtime.assembly import costs_before_opening
        from starloom.runtime.costs.calls import Call

        if on not in KINDS:
            raise ValueError(
                f"unknown device kind {on!r}; choose from {', '.join(map(repr, KINDS))}"
            )
        costs = self._parts.costs if self._parts else costs_before_opening(self._machine)
        return costs.predict(Call.of(task, args, kwargs), on)

    def energy(self) -> "RunEnergy":
        """What the meters have seen, split among the tasks. It also works on a closed runtime."""
        return self._metering().energy()

    def counts(self) -> "RunCounts":
        """What `counters=` has counted, by kind of task. It also works on a closed runtime."""
        return self._metering().counts()

    def calibrate_energy(
        self,
        task: Task[Any],
        /,
        *args: object,
        on: str = "cpu",
        device: int = 0,
        implementation: str | None = None,
        seconds: float | None = None,
        **kwargs: object,
    ) -> "Calibration":
        """Measure and store this call's joules, by repeating it on copies of its arguments."""
        from starloom.runtime.metering.calibration import calibrate

        return calibrate(
            cast("Runtime", self), task, args, kwargs, on, device, implementation, seconds
        )

    def credit_energy(
        self,
        task: Task[Any],
        /,
        *args: object,
        count: int | None = None,
        on: str = "cpu",
        device: int = 0,
        implementation: str | None = None,
        **kwargs: object,
    ) -> "AbstractContextManager[Calibration]":
        """Measure a `with` block on one device, and store it as `count` calls like this one."""
        from starloom.runtime.metering.calibration import credit

        return credit(cast("Runtime", self), task, args, kwargs, on, device, implementation, count)

    def _metering(self) -> "Metering":
        from starloom.runtime import metering

        return metering.of(cast("Runtime", self))
