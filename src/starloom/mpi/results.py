"""One value for the future of a call that runs on every rank.

Rank 0 sends the others its result's hash, with the result itself if that is small. Their tasks end
when that has come, and take it if their own differs.
"""

import dis
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any

from starloom import _core
from starloom._core import Callable as TaskCall
from starloom._core import Future, Ticket, defer
from starloom.mpi._ranks import digest
from starloom.mpi.encoding import Payload, decode, encode
from starloom.mpi.errors import EarlyEnd
from starloom.mpi.internal import internal_task, message_key, program_line
from starloom.mpi.progress import ProgressThread
from starloom.runtime.hooks import Cause
from starloom.runtime.local import Substitutes

LARGEST_SENT = 1 << 20
_POSITION = -1  # among a call's messages


def may_return(task: TaskCall) -> bool:
    """Whether one of its bodies may return something other than None."""
    return any(map(_may_return, _core.functions_of(task)))


def _may_return(function: object) -> bool:
    while isinstance(function, MethodType | functools.partial):
        function = function.__func__ if isinstance(function, MethodType) else function.func
    if not isinstance(function, FunctionType):
        return True
    for last, this in pairwise(dis.get_instructions(function)):
        if this.opname == "RETURN_CONST" and this.argval is not None:
            return True
        gives_none = last.opname == "LOAD_CONST" and last.argval is None
        if this.opname == "RETURN_VALUE" and (this.is_jump_target or not gives_none):
            return True
    return False


class _RootResult:
    """Rank 0's side. It stays empty if the task fails, and the others then keep what they have."""

    def __init__(self) -> None:
        self.message = Payload(0, "u1")

    def __call__(self, result: object) -> object:
        hashed, size = digest(result)
        payload = None
        if size <= LARGEST_SENT:
            with suppress(Exception):
                payload = encode(result)
        is_small = payload is not None and payload.nbytes <= 2 * LARGEST_SENT
        self.message = encode((hashed, payload if is_small else None))
        return result


class _OwnResult:
    """Another rank's side. Its own result and rank 0's message may come in either order."""

    def __init__(self, on_difference: Callable[[], BaseException]) -> None:
        self._on_difference = on_difference
        self._lock = threading.Lock()
        self._waiting: tuple[Ticket, object, int] | None = None
        self._message: Payload | None = None
        self._has_message = False
        self.receipt: Ticket

    def __call__(self, result: object) -> object:
        hashed = digest(result)[0]
        with self._lock:
            if not self._has_message:
                self._waiting = defer(), result, hashed
                return None
        return self._choose(result, hashed)

    def finish(self, *, result: Payload | None = None, cause: object = None) -> None:
        """The mailbox calls this, as it would a ticket's, when rank 0's message has come."""
        with self._lock:
            self._has_message, self._message = True, result
            waiting, self._waiting = self._waiting, None
        if waiting:
            ticket, own, hashed = waiting
            try:
                chosen = self._choose(own, hashed)
            except Exception as error:
                ticket.finish(error)
            else:
                ticket.finish(result=chosen)
        self.receipt.finish()

    def _choose(self, own: object, hashed: int) -> object:
        if self._message is None or not self._message.size:
            return own
        theirs, payload = decode(self._message)
        if theirs == hashed:
            return own
        if payload is not None:
            with suppress(Exception):
                return decode(payload)
        raise self._on_difference()


class Results:
    def __init__(self, submit: Callable[..., Future[Any]], progress: ProgressThread) -> None:
        mailbox = progress.mailbox

        def send(root_result: _RootResult, peer: int, key: int) -> None:
            mailbox.send(root_result.message, peer, key)

        def send_nothing(cause: Cause, root_result: object, peer: int, key: int) -> None:
            mailbox.send(Payload(0, "u1"), peer, key)

        def receive(own_result: _OwnResult, key: int) -> None:
            own_result.receipt = defer()
            mailbox.receive_bytes(own_result, key)

        self._submit, self._rank, self._progress = submit, progress.rank, progress
        self._send = internal_task("send", send, send_nothing)
        self._receive = internal_task("receive", receive)

    def submit(
        self, task: TaskCall, args: object, kwargs: object, substitutes: Substitutes, stamp: int
    ) -> Future[Any]:
        """The messages go even if the call is refused, since one rank can't know that all do."""
        if self._rank:
            own_result = _OwnResult(functools.partial(self._differ, task, program_line()))
            self._submit(self._receive, (own_result, message_key(stamp, _POSITION, self._rank)))
            return self._submit(task, args, kwargs, substitutes, own_result)
        root_result, sending = _RootResult(), self._send.options()
        try:
            future = self._submit(task, args, kwargs, substitutes, root_result)
            sending = self._send.options(after=future)
        finally:
            for peer in range(1, self._progress.size):
                self._submit(sending, (root_result, peer, message_key(stamp, _POSITION, peer)))
        return future

    def _differ(self, task: Any, line: str) -> BaseException:
        name = _core.task_of(task).name
        early_end = EarlyEnd(
            None,
            f"task {name}(), submitted at {line}, ran on every rank, and its result on "
            f"rank {self._rank} differs from that on rank 0. It is too large to be replaced, or "
            "can't be pickled. Make the body give the same on every rank, or give it data with an "
            "owner, so that it runs once.",
        )
        self._progress.end(early_end)
        return early_end.exception()
