"""Finds pruned calls that wait for each other in a circle of ranks.

Each two ranks may agree on the order of their calls, although no one order suits them all. A rank
whose pruned message is long overdue asks rank 0, which asks all ranks for their state. If twice in
a row none had anything to run, nothing had changed, and all that was sent had arrived, then nothing
will ever run again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from starloom import _core
from starloom._core import Session
from starloom.mpi._ranks import Mailbox, Router
from starloom.mpi.errors import EarlyEnd

_PATIENCE_S = 0.5


class _Idle(NamedTuple):
    """A rank that has nothing to run, and is not in the middle of a stretch of pruned calls."""

    stretch: int
    progress: int | None
    posted: int
    opened: int
    awaits_pruned: bool
    first_call: str


class CircleWatch:
    """Only the progress thread uses it."""

    def __init__(
        self,
        session: Session,
        router: Router,
        mailbox: Mailbox,
        tell: Callable[[int, str, object], None],
    ) -> None:
        self._session, self._router, self._mailbox, self._send = session, router, mailbox, tell
        self._activity: object = None
        self._quiet_since = self._due = 0.0
        # On rank 0: the answers that it is collecting, if any, and those before.
        self._states: dict[int, _Idle | None] | None = None
        self._before: dict[int, _Idle | None] = {}

    def look(self, now: float) -> None:
        if not self._router.stretch or now < self._due:
            return
        activity = self._mailbox.activity()
        if activity != self._activity:
            self._activity, self._quiet_since = activity, now
        elif activity and activity[2] and self._state():
            self._tell(0, "overdue")
        self._due = now + max(_PATIENCE_S, (now - self._quiet_since) / 4)

    def read(self, topic: str, *content: Any) -> EarlyEnd | None:
        if topic == "overdue" and self._states is None:
            self._states = {0: self._state()}
            for rank in range(1, self._router.ranks):
                self._tell(rank, "question")
        elif topic == "question":
            self._tell(0, "answer", self._router.rank, self._state())
        elif topic == "answer" and self._states is not None:
            self._states[content[0]] = content[1]
            if len(self._states) == self._router.ranks:
                before, self._before, self._states = self._before, self._states, None
                return _judge(before) if before == self._before else None
        return None

    def _tell(self, rank: int, *content: Any) -> None:
        if rank == self._router.rank:
            self.read(*content)
        else:
            self._send(rank, "circle", content)

    def _state(self) -> _Idle | None:
        from starloom.runtime import stall_report
        from starloom.runtime.hooks import source_line

        router, states = self._router, stall_report.State
        progress, activity = _core.progress(self._session), self._mailbox.activity()
        if router.pruned_calls or not activity:
            return None
        entries = stall_report.read(_core.census(self._session))
        if any(entry.state not in (states.WAITING, states.DEFERRED) for entry in entries):
            return None
        calls = (
            f"{each.name}() from {source_line(each.code, each.instruction)}"
            for each, *_ in entries
            if each.code and not (each.is_internal or each.is_program)
        )
        return _Idle(router.stretch, progress, *activity, next(calls, ""))


def _judge(states: dict[int, _Idle | None]) -> EarlyEnd | None:
    idle = {rank: state for rank, state in sorted(states.items()) if state}
    if (
        len(idle) < len(states)
        or len({state.stretch for state in idle.values()}) > 1
        or sum(state.posted - state.opened for state in idle.values()) != 0
        or not any(state.awaits_pruned for state in idle.values())
    ):
        return None
    calls = [f"rank {rank} at {each.first_call}" for rank, each in idle.items() if each.first_call]
    return EarlyEnd(
        None,
        f"the ranks' programs diverged: their tasks wait for each other in a circle "
        f"({'; '.join(calls[:4])}). Inside sl.mpi.pruning(), the calls that each rank makes must "
        "keep the order of one sequential program. Sort indices that wrap around.",
    )
