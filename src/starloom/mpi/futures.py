"""Sends the value of a future from the rank whose task made it to the ranks that use it."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from starloom._core import Future, Ticket, defer
from starloom.data.modes import In, InOut
from starloom.mpi._ranks import EVERYWHERE
from starloom.mpi.encoding import decode, encode
from starloom.mpi.internal import internal_task, message_key
from starloom.mpi.progress import ProgressThread
from starloom.mpi.write_back import Original, RemoteCopy
from starloom.runtime.hooks import Cause

Use = tuple[Future[Any], int, bool, bool]  # the future, its owner, written, only named by `after`
End = Original | RemoteCopy  # of a value that goes out to be changed, and comes back


def _write_back(value: InOut, message: In, original: Original) -> None:
    original.apply_changes(value, message)


_WRITE_BACK = internal_task("write back", _write_back)


class FutureTransfers:
    def __init__(
        self,
        submit: Callable[..., Future[Any]],
        progress: ProgressThread,
        report: Callable[..., None],
    ) -> None:
        mailbox = progress.mailbox

        def send(value: object, peer: int, key: int, end: End | None = None) -> None:
            try:
                payload = end.encode(value) if end else encode(value)
            except Exception as error:
                error.add_note("A task on another rank needs this result, so it must be pickled.")
                report(Cause("sending a task's result", error), None, peer, key)
                raise
            mailbox.send(payload, peer, key)

        def receive(key: int, end: End | None) -> None:
            mailbox.receive_bytes(_Receipt(defer(), end), key)

        self._submit, self._rank, self._ranks = submit, progress.rank, range(progress.size)
        self._send = internal_task("send", send, report, first=In)
        # InOut gives it the very objects, where In would give it a copy of them.
        self._send_own = internal_task("send", send, report, first=InOut)
        self._receive = internal_task("receive", receive)
        # Each end remembers its own half, for as long as the program has the future.
        self._sent_to: WeakKeyDictionary[Future[Any], set[int]] = WeakKeyDictionary()
        self._copies: WeakKeyDictionary[Future[Any], Future[Any]] = WeakKeyDictionary()
        self._changed: dict[Future[Any], End] = {}  # by the current call

    def fetch(self, uses: list[Use], runner: int, stamp: int) -> dict[int, Future[Any]]:
        """Bring the values to where the call runs. Returns this rank's substitutes."""
        substitutes: dict[int, Future[Any]] = {}
        runners = self._ranks if runner == EVERYWHERE else [runner]
        for position, (future, home, written, signal_only) in _distinct(uses):
            is_sent_back = written and runner not in (home, EVERYWHERE)
            if home == self._rank and is_sent_back:
                self._changed[future] = original = Original()
                key = message_key(stamp, position, runner)
                self._submit(self._send_own, (future, runner, key, original))
            elif home == self._rank:
                has_it = self._sent_to.setdefault(future, set())
                for peer in set(runners) - has_it - {home}:
                    sending = self._send.options(after=future) if signal_only else self._send
                    key = message_key(stamp, position, peer)
                    self._submit(sending, (None if signal_only else future, peer, key))
                    if not signal_only:
                        has_it.add(peer)
            elif self._rank in runners:
                if is_sent_back:
                    self._changed[future] = RemoteCopy()
                copy = None if is_sent_back else self._copies.get(future)
                if copy is None:
                    key = message_key(stamp, position, self._rank)
                    copy = self._submit(self._receive, (key, self._changed.get(future)))
                    if not signal_only:
                        self._copies[future] = copy
                substitutes[id(future)] = copy
        return substitutes

    def write_back(self, uses: list[Use], runner: int, stamp: int) -> None:
        for position, (future, home, written, _) in _distinct(uses):
            if not written:
                continue
            self._sent_to.pop(future, None)
            copy, end = self._copies.pop(future, None), self._changed.pop(future, None)
            key = message_key(stamp, position, home)
            if isinstance(end, RemoteCopy):
                self._submit(self._send_own, (copy, home, key, end))
            elif end:
                self._submit(_WRITE_BACK, (future, self._submit(self._receive, (key, end)), end))

    def drop_copies(self) -> None:
        self._sent_to.clear()
        self._copies.clear()


def _distinct(uses: list[Use]) -> Iterator[tuple[int, Use]]:
    merged: dict[Future[Any], Use] = {}
    for use in uses:
        future, home, written, signal_only = merged.get(use[0], use)
        merged[future] = (future, home, written or use[2], signal_only and use[3])
    return enumerate(merged.values())


class _Receipt:
    """Takes the place of a ticket in the mailbox, and decodes the message for the real one."""

    def __init__(self, ticket: Ticket, end: End | None) -> None:
        self._ticket, self._end = ticket, end

    def finish(self, *, result: Any = None, cause: object = None) -> None:
        try:
            if not cause and not isinstance(self._end, Original):
                result = self._end.receive(result) if self._end else decode(result)
        except Exception as error:
            self._ticket.finish(error)
        else:
            self._ticket.finish(result=result, cause=cause)
