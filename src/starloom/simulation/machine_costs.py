"""What tasks cost on a described machine, wherever that knowledge comes from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from starloom.models import Estimate, Footprint, Model


@dataclass(eq=False)
class Cost:
    """One task's cost `on` some workers: "cpu", or a device's name, hardware or kind."""

    on: str
    implementation: str | None = None  # None stands for any
    code: str | None = None
    models: dict[str, Model] = field(default_factory=dict)  # by quantity
    constants: dict[str, Estimate] = field(default_factory=dict)  # for calls of any size
    watts: float | None = None
    serial_s: dict[Footprint, float] = field(default_factory=dict)  # of calls that are serial

    @property
    def has_time(self) -> bool:
        return "time" in self.constants or bool(self.models.get("time", Model()).entries)

    def estimate(self, footprint: Footprint, quantity: str) -> Estimate | None:
        """A constant gives way to an entry for this very footprint or size, and to nothing else."""
        model, constant = self.models.get(quantity), self.constants.get(quantity)
        estimate = model.predict(footprint) if model else None
        if estimate is not None and (constant is None or estimate.source == "history"):
            return estimate
        return constant


class CostTable:
    """Reads each task's costs when they are first needed, and keeps them.

    Of several costs that differ only in `code`, `read` gives the newest first.
    """

    def __init__(
        self,
        names: Callable[[], Iterable[str]] = tuple,
        read: Callable[[str], list[Cost]] | None = None,
        from_store: bool = False,
    ) -> None:
        self.from_store = from_store  # so this machine's measured rates hold for it too
        self._names = names
        self._read = read
        self._known: dict[str, list[Cost]] = {}

    def tasks(self) -> list[str]:
        return sorted({*self._names(), *(task for task, known in self._known.items() if known)})

    def of(self, task: str) -> list[Cost]:
        if task not in self._known:
            self._known[task] = self._read(task) if self._read else []
        return self._known[task]

    def newest(self, task: str) -> list[Cost]:
        first: dict[tuple[str, str | None], Cost] = {}
        for cost in self.of(task):
            first.setdefault((cost.on, cost.implementation), cost)
        return list(first.values())
