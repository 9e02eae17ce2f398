"""Carries out the router's decisions, as ordinary tasks.

A send reads its data and a receive writes its own, so the runtime orders them, fetches from
devices, and passes failures on, as it does for any task.
"""

import pickle
from collections import deque
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from starloom import _core
from starloom._core import Future, Session
from starloom.data import pool
from starloom.data.modes import In, InOut, Out, Reduction
from starloom.data.owned import Data, packed_like
from starloom.mpi._ranks import Digest
from starloom.mpi.futures import FutureTransfers
from starloom.mpi.internal import for_other_ranks, internal_task
from starloom.mpi.progress import ProgressThread
from starloom.mpi.results import Results
from starloom.mpi.spares import MOST_SPARE_BYTES, Spares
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


class Transfers:
    """native/mpi/router.cpp uses its public names."""

    def __init__(self, session: Session, progress: ProgressThread, budget: int) -> None:
        mailbox, rank = progress.mailbox, progress.rank

        def report(cause: Cause, source: object, peer: int, key: int, *_: object) -> None:
            mailbox.send_failure(pickle.dumps(for_other_ranks(cause, rank, session)), peer, key)

        self.submit = submit = session.submit_here
        self.session, self.leave_with = session, progress.leave_with
        self.reserve, self.zeros = pool.reserve, pool.zeros
        # As bodies, the mailbox's own methods would be searched for arrays at every call.
        self.send = internal_task("send", lambda *a: mailbox.send(*a), report, first=In)
        self.receive = internal_task("receive", lambda *a: mailbox.receive(*a), first=Out)
        self.spares = Spares(min(budget, MOST_SPARE_BYTES), lambda *data: submit(_ORDER, data))
        self.futures = FutureTransfers(submit, progress, report)
        self.results = Results(submit, progress)
        self._hashing: deque[Future[None]] = deque()

    def allocate_slice(
        self, data: Data, number: int, reuses: bool, is_written: bool
    ) -> NDArray[Any]:
        """An array for this rank's copy of a slice. One that receives nothing starts as zeros."""
        if reuses and is_written:
            return packed_like(data, lambda packed: self.spares.take(packed, number))
        return packed_like(data, lambda packed: pool.zeros(packed.shape, packed.dtype))

    def hash_later(self, value: object, digest: Digest) -> None:
        """Hash a value in a task, once the earlier tasks that write it have finished."""
        while self._hashing and self._hashing[0].done():
            self._hashing.popleft()
        # In a holder, it is ordered as an argument is, but none of an argument's refusals apply.
        self._hashing.append(self.submit(_HASH, (SimpleNamespace(value=value), digest)))

    def wait_for_hashes(self) -> None:
        for future in list(self._hashing):
            _core.wait_for(future)
        self._hashing.clear()

    def start_partial(self, data: Data, reduction: Reduction) -> NDArray[Any]:
        """An array in which this rank adds up its own share of a reduction."""
        partial = pool.reserve(data.shape, data.dtype)
        self.submit(_START_PARTIAL, (partial, reduction.identity))
        return partial

    def combine(self, data: Data, reduction: Reduction, keys: list[int]) -> None:
        """On the owner: receive the other ranks' shares of a reduction, and add them in."""
        buffers = [pool.reserve(data.shape, data.dtype) for _ in range(2)]  # for all senders
        for turn, key in enumerate(keys):
            self.submit(self.receive, (buffers[turn % 2], key))
            self.submit(_COMBINE, (data, buffers[turn % 2], reduction))
