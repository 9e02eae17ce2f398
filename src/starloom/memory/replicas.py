"""The state of one host view and of its copies on devices."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from starloom.data.host_view import HostView
from starloom.devices.base import Buffer, DeviceArray
from starloom.errors import DataLostError
from starloom.memory.steps import Launch, Step
from starloom.signals import shielded

if TYPE_CHECKING:
    from starloom.memory.memory import Memory


def unfinished(steps: list[Step]) -> list[Step]:
    return [step for step in steps if not step.done]


class Datum:
    """One view, in one order and type.

    Every replica is current. While the datum is dirty the host is not, and no datum that overlaps
    it has a replica.
    """

    def __init__(
        self, key: object, number: int, array: NDArray[Any], when_freed: Callable[["Datum"], None]
    ) -> None:
        self.key = key
        self.number = number  # in the directory
        self.written_number: int | None = None  # in that of written data, once it is among them
        self.host = HostView(array, shielded(lambda _: when_freed(self)))
        # The data that overlap it. Two that were only ever read don't concern each other.
        self.neighbours: set[Datum] = set()
        self.replicas: dict[Memory, Replica] = {}
        self.dirty = False
        self.users = 0  # tasks that are being launched with it
        self.producer: Step | None = None  # the launch or download that makes its latest value
        self.copies: list[Step] = []  # to or from its host memory, perhaps unfinished
        self.launches: dict[Memory, Launch] = {}  # the latest on each device

    def link(self, neighbours: list["Datum"]) -> None:
        self.neighbours.update(neighbours)
        for neighbour in neighbours:
            neighbour.neighbours.add(self)

    def loss(self) -> DataLostError | None:
        error = self.producer and self.producer.passed_on()
        if error is None:
            return None
        what = f"an array of shape {self.host.shape} has no valid copy: {error}"
        loss = DataLostError(what)
        # With no failed task behind it, the loss is a failure in its own right.
        loss.__cause__ = error.__cause__ if isinstance(error, DataLostError) else None
        return loss

    def is_spent(self) -> bool:
        """Whether forgetting it would change nothing."""
        steps = [*self.copies, *self.launches.values()]
        return not (self.replicas or self.users or unfinished(steps) or self.loss())


class Replica:
    """A datum's buffer on one device."""

    __slots__ = ("array", "blockers", "buffer", "datum", "last_launch", "readers", "source", "used")

    def __init__(
        self, datum: Datum, buffer: Buffer, array: DeviceArray, blockers: list[Step]
    ) -> None:
        self.datum = datum
        self.buffer = buffer
        self.array = array
        self.source: Step | None = None  # what gave it its contents
        self.blockers = blockers  # what the next launch with it must follow
        self.readers: list[Step] = []  # copies from it, which the next write must follow
        self.last_launch: Launch | None = None
        self.used = False  # by the task that is being launched

    def is_spoilt(self, reads: bool) -> bool:
        """Whether its contents are known to be bad."""
        source = self.source
        if source is None:
            return False
        # A copy also fails if its input is lost. An Out must survive that, so it has to know now.
        if not reads and source.needs and not isinstance(source, Launch):
            source.wait()
        return source.error is not None

    def needs(self, reads: bool) -> list[Step]:
        """The steps whose failure is also that of a user of its contents.

        A failed launch has lost the values, which an Out repairs. After a failed copy they still
        exist elsewhere, and an Out would replace those that it leaves unwritten with rubbish.
        """
        source = self.source
        return [source] if source and (reads or not isinstance(source, Launch)) else []

    def unfinished_uses(self) -> list[Step]:
        launches: list[Step] = [self.last_launch] if self.last_launch else []
        return unfinished(self.blockers + self.readers + launches)
