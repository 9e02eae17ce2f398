"""Carries out the router's decisions, as ordinary tasks.

A send reads its data and a receive writes its own, so the runtime orders them, fetches from
devices, and passes failures on, as it does for any task.
"""

import pickle
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from starloom import _core
from starloom._core import Future, Session
from starloom.data import pool
from starloom.data.modes import In, InOut, Out, Reduction
from starloom.data.owned import Data
from starloom.mpi._ranks import Digest, Mailbox, call_of
from starloom.mpi.errors import Ending
from starloom.mpi.internal import ForeignCause, for_other_ranks, internal_task
from starloom.mpi.results import Results
from starloom.mpi.spares import MOST_SPARE_BYTES, Spares
from starloom.mpi.values import Values
from starloom.runtime.hooks import Cause


def _start_partial(partial: Out, identity: Any) -> None:
    partial[...] = identity


def _combine(total: InOut, partial: In, reduction: Reduction) -> None:
    reduction.combine(total, partial)


def _order(earlier: Out, later: Out) -> None:
    pass


def _hash(holder: In, digest: Digest) -> None:
    digest.fill(holder.value)


_HASH = internal_task("compare", _hash, lambda cause, holder, digest: digest.give_up())
_START_PARTIAL = internal_task("start reduction", _start_partial)
_COMBINE = internal_task("combine", _combine)
_ORDER = internal_task("free copies", _order)


def call_behind(cause: Cause, session: Session) -> int:
    """The number of the call that failed; 0 if there is none, or this rank has seen its failure."""
    if isinstance(cause, ForeignCause):
        return cause.call
    future = session.failed_with(cause)
    return 0 if future is None else call_of(_core.origin_of(future))


class Mover:
    def __init__(
        self,
        session: Session,
        mailbox: Mailbox,
        rank: int,
        ranks: int,
        budget: int,
        end: Callable[[Ending], None],
        on_broken: Callable[[BaseException], None],
    ) -> None:
        def report(cause: Cause, source: object, peer: int, key: int) -> None:
            foreign = for_other_ranks(cause, rank, call_behind(cause, session))
            mailbox.send_failure(pickle.dumps(foreign), peer, key)

        # The router uses all the public names.
        self.submit = submit = session.submit_here
        self.session, self.on_broken, self.reserve = session, on_broken, pool.reserve
        self.send = internal_task("send", mailbox.send, report, first=In)
        self.receive = internal_task("receive", mailbox.receive, first=Out)
        self.spares = Spares(min(budget, MOST_SPARE_BYTES), lambda *data: submit(_ORDER, data))
        self.values = Values(submit, mailbox, rank, ranks, report)
        self.results = Results(submit, mailbox, rank, ranks, end)
        self._hashing: deque[Future[None]] = deque()

    def hash_later(self, value: object, digest: Digest) -> None:
        while self._hashing and self._hashing[0].done():
            self._hashing.popleft()
        # In a holder, it is ordered as an argument is, but none of an argument's refusals apply.
        self._hashing.append(self.submit(_HASH, (SimpleNamespace(value=value), digest)))

    def wait_for_hashes(self) -> None:
        for future in list(self._hashing):
            _core.wait_for(future)
        self._hashing.clear()

    def start_partial(self, data: Data, reduction: Reduction) -> NDArray[Any]:
        partial = pool.reserve(data.shape, data.dtype)
        self.submit(_START_PARTIAL, (partial, reduction.identity))
        return partial

    def combine(self, data: Data, reduction: Reduction, keys: list[int]) -> None:
        buffers = [pool.reserve(data.shape, data.dtype) for _ in range(2)]  # for all senders
        for turn, key in enumerate(keys):
            self.submit(self.receive, (buffers[turn % 2], key))
            self.submit(_COMBINE, (data, buffers[turn % 2], reduction))
