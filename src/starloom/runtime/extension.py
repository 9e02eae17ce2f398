"""The protocol through which anything optional takes part in a run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from starloom import _core
from starloom._core.setup import Setup
from starloom.data.modes import Mode
from starloom.devices.base import Device
from starloom.errors import DataLostError, DeadlockError
from starloom.runtime.options import Options
from starloom.runtime.records import Records

if TYPE_CHECKING:  # `import starloom` need not wait for these
    from starloom.costs.base import Costs
    from starloom.runtime.stats import Stats
    from starloom.trace.recording.writer import Writer

E = TypeVar("E", bound="Extension")


class Resources(NamedTuple):
    """What this process may use, and who else does."""

    cpus: int
    devices: Sequence[Device] = ()
    rank: int = 0
    ranks: int = 1
    run_id: str | None = None  # set if other processes take part
    ranks_on_node: int = 1
    ranks_on_device: int = 1


class Operations(Protocol):
    """What a program asks of a runtime, besides calling tasks. `sl.Runtime` documents them."""

    def wait(self, data: tuple[object, ...]) -> None: ...
    def drain(self) -> None: ...
    def acquire(self, data: object, mode: Mode) -> AbstractContextManager[Any]: ...
    def gather(self, data: object, root: int) -> Any: ...
    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        """Close the session. `error` is the exception that is leaving the `with` block."""


class Run:
    """What the runtime and its extensions share, from opening to closing."""

    costs: "Costs"  # an extension sets it in `configure`
    session: _core.Session  # from `start` on
    operations: Operations  # as the extensions have wrapped them

    def __init__(
        self, options: Options, resources: Resources, extensions: Sequence["Extension"]
    ) -> None:
        self.options, self.resources, self.extensions = options, resources, extensions
        self.setup = Setup(cpus=resources.cpus)
        self.devices: Sequence[Device] = ()  # those that have opened
        self.trace: Writer | None = None
        self.loss: DataLostError | None = None  # found while closing
        self.on_stop = ExitStack()  # runs once no task can
        self.on_close = ExitStack()  # runs last

    @property
    def cpus(self) -> int:
        return self.resources.cpus

    @property
    def is_distributed(self) -> bool:
        return self.resources.run_id is not None

    @property
    def runs_bodies(self) -> bool:
        """False in virtual time, where no array has values."""
        return self.setup.simulated is None

    def find(self, kind: type[E]) -> E | None:
        return next((each for each in self.extensions if isinstance(each, kind)), None)

    def refuse_inside_task(self, method: str) -> None:
        if self.session.runs_this_thread and _core.in_task():
            raise DeadlockError(
                f"{method}() can't be used inside a task: it would wait for that task. "
                "Calls made inside a task have finished when they return."
            )


class Extension:
    """Each method does nothing by default. Extensions are called in the order of their list.

    One that must see each call sets `run.session.router` in `start`. One that has something to
    clean up pushes it on `run.on_stop` or `run.on_close`, which also run if opening fails.
    """

    def configure(self, run: Run) -> None:
        """Fill in `run.setup`, from which the session is then made."""

    def start(self, run: Run) -> None:
        """The session exists, and has had no task."""

    def abort(self, error: BaseException) -> None:
        """Opening has failed before this extension's `start`."""

    def wrap(self, inner: Operations) -> Operations:
        """Add to the program's operations, or replace them. A later extension is further out."""
        return inner

    def record(self, records: Records) -> None:
        """With `setup.records` or `setup.traces`: ten times a second, and at the end."""

    def hold(self, held: _core.Hold, mode: Mode) -> AbstractContextManager[object]:
        """Surrounds the program's own access to some data."""
        return nullcontext()

    def hand_back(self, arrays: Sequence[Any] | None, written: bool) -> None:
        """The program may touch these arrays again, or with None all. This goes in reverse order.

        Unless `written`, it only has to be able to change them: their values are not asked for.
        """

    def amend(self, stats: "Stats") -> "Stats":
        return stats
