"""The thread that keeps messages moving while workers compute, and speaks for this rank.

It compares journals, carries agreements, and ends the run. All of that happens on this one thread,
so it works whatever the program's thread is doing, and Ctrl-C can't leave it half done.
"""

import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from mpi4py import MPI

from starloom._core import Session
from starloom.mpi._ranks import Mailbox, Router
from starloom.mpi.divergence import Comparison
from starloom.mpi.errors import Ending
from starloom.runtime.hooks import Cause

CHUNK_BYTES = 1 << 30  # MPI before 4.0 counts in 32 bits
_FAN_OUT = 32
_JOURNAL_INTERVAL_S = 0.05
# It sleeps for a share of the time since something last happened. Each waking takes some 80 us
# from a worker that has the same core, so short naps are for when somebody is sure to be waiting.
_HURRIED_NAP_S, _MOVING_NAP_S, _USUAL_NAP_S, _LONGEST_NAP_S = 50e-6, 300e-6, 2e-3, 8e-3
_IDLE_NAP_S, _IDLE_AFTER_S = 25e-3, 1.0
# A worker with nothing to run polls without a pause for this long.
_SPIN_S = 5e-3
_ATTEMPTS = 16  # in one poll, while the caches are warm

Round = tuple[int, int]


class Courier:
    def __init__(self, comm: MPI.Intracomm, session: Session, trace: Any) -> None:
        self.ending: Ending | None = None
        self._ending_lock = threading.RLock()
        self.closing = False
        self._comm, self._session, self._rank, self._size = comm, session, comm.rank, comm.size
        self._orders: deque[Callable[[], None]] = deque()
        # Released to cut a nap short. SimpleQueue.get would not do: in Python 3.11 it can wait for
        # ever when a short timeout runs out before it has begun to wait.
        self._bell = threading.Lock()
        self._verdicts: SimpleQueue[dict[int, Any] | None] = SimpleQueue()
        self._notes: deque[bytes] = deque()
        self.mailbox = Mailbox(comm, CHUNK_BYTES, trace, self._on_note)
        self._children = range(comm.size)[comm.rank * _FAN_OUT + 1 :][:_FAN_OUT]
        self._parent = (comm.rank - 1) // _FAN_OUT
        self._comparison = Comparison(comm.rank, self._children)
        self.verified = 0  # the calls up to this one are known to be the same on all ranks
        self._wanted = 0  # some rank is waiting for that to be true of this one
        self._asked = 0  # and the whole tree has been told of that
        self._verifiers: list[tuple[int, threading.Lock]] = []
        self._rounds: dict[Round, list[dict[int, Any]]] = {}
        self._agreements = 0
        self._hurry = self._worker_polled = False
        self._last_event = self._journal_due = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="starloom-mpi", daemon=True)

    def start(self, router: Router) -> None:
        self._router = router
        self._thread.start()
        self._session.set_poll(self._poll_on_worker)

    def agree(self, value: object = None, timeout_s: float | None = None) -> dict[int, Any]:
        """Wait for all ranks to get to this call, and return their values other than None.

        Ranks whose programs differ never meet here. They wait until the journals show why.
        """
        self._agreements += 1
        meeting = (self._router.stamp, self._agreements)
        values = {} if value is None else {self._rank: value}
        self._order(lambda: self._join(meeting, values))
        try:
            verdict = None if self.ending else self._verdicts.get(timeout=timeout_s)
        except Empty:
            raise TimeoutError from None
        if verdict is None:
            assert self.ending
            raise self.ending.exception()
        return verdict

    def verify(self, call: int, alone: bool, timeout_s: float | None = None) -> None:
        """Wait until all ranks have made the calls up to this one, and with equal data.

        The others need not take part. If this rank may be `alone`, it asks them to hurry.
        """
        if call > self.verified and not self.ending:
            (done := threading.Lock()).acquire()
            self._order(lambda: self._await_verdict(call, alone, done))
            if not self.ending and not done.acquire(timeout=-1 if timeout_s is None else timeout_s):
                raise TimeoutError(f"the other ranks did not make this call within {timeout_s} s")
        if call > self.verified and self.ending:
            raise self.ending.exception()

    def end(self, ending: Ending) -> None:
        """Stop the run on every rank. Any thread may call it, and the first reason holds."""
        with self._ending_lock:
            is_first = self.ending is None
            self.ending = self.ending or ending
        if is_first:
            self._router.stop(ending.exception)
            self._verdicts.put(None)
            self._order(self._leave)

    def close(self) -> None:
        """Returns once every rank has said goodbye. Then all know if there is an ending."""
        self.closing = True
        self._order(self._leave)
        self._thread.join()
        self._session.set_poll(None)
        self.mailbox.free()

    def _order(self, order: Callable[[], None]) -> None:
        self._orders.append(order)
        self._ring()

    def _ring(self) -> None:
        with suppress(RuntimeError):  # it has been rung already
            self._bell.release()

    def _run(self) -> None:
        try:
            while not self.mailbox.finished or self._notes:
                self._turn()
        except BaseException:
            self._abort()

    def _turn(self) -> None:
        # While a worker polls, this thread would only take the GIL and the core from it.
        relieved, self._worker_polled = self._worker_polled, False
        active = not relieved and (
            self._session.run_internal() + self.mailbox.poll(self._attempts()) > 0
        )
        while self._notes:
            self._read(*pickle.loads(self._notes.popleft()))
        now = time.monotonic()
        if now >= self._journal_due or self._wanted > self._comparison.agreed_calls:
            self._pass_journal()
        if active:
            self._last_event = now
        nap_s = 2 * _USUAL_NAP_S if relieved else 0 if active else self._nap_s(now)
        self._bell.acquire(timeout=nap_s)
        while self._orders:
            self._orders.popleft()()
            self._last_event = time.monotonic()

    def _attempts(self) -> int:
        return _ATTEMPTS if self.mailbox.moving else 1

    def _nap_s(self, now: float) -> float:
        quiet_s = now - self._last_event
        if self._hurry or self._wanted > self.verified:
            return min(max(quiet_s / 16, _HURRIED_NAP_S), _USUAL_NAP_S)
        if self.mailbox.moving:
            return min(max(quiet_s / 8, _MOVING_NAP_S), _USUAL_NAP_S)
        if quiet_s > _IDLE_AFTER_S and not self.mailbox.due:
            return _IDLE_NAP_S
        return min(max(quiet_s / 2, _USUAL_NAP_S), _LONGEST_NAP_S)

    def _poll_on_worker(self) -> None:
        self._worker_polled = True
        try:
            if self.mailbox.poll(_ATTEMPTS):
                self._last_event = time.monotonic()
                return
            quiet_s = time.monotonic() - self._last_event
            if quiet_s > _SPIN_S and not self.mailbox.moving:
                time.sleep(min(quiet_s / 128, _USUAL_NAP_S / 2))
        except BaseException:
            self._abort()

    def _abort(self) -> NoReturn:
        """With messages broken, the other ranks can't be told, and would wait for ever."""
        print(f"Starloom: rank {self._rank} can no longer communicate.", file=sys.stderr)
        traceback.print_exc()
        sys.stderr.flush()
        self._comm.Abort(1)

    def _note(self, peer: int, topic: str, content: object) -> None:
        self.mailbox.note(peer, pickle.dumps((topic, content)))

    def _on_note(self, note: bytes) -> None:
        self._notes.append(note)
        self._ring()

    def _read(self, topic: str, content: Any) -> None:
        if topic == "journal":
            self._comparison.children[content[0]].extend(*content[1:])
            self._pass_journal()
        elif topic == "wanted":
            self._want(content)
        elif topic == "verified":
            self._note_verified(content)
        elif topic == "arrival":
            self._arrive(*content)
        elif topic == "verdict":
            self._announce(content)
        elif topic == "goodbye" and content is not None:
            self.end(content)

    def _pass_journal(self) -> None:
        self._journal_due = time.monotonic() + _JOURNAL_INTERVAL_S
        entries, sites = self._router.take_journal()
        if self.ending:
            return
        comparison = self._comparison
        comparison.own.extend(entries, sites)
        if entries:
            self._last_event = time.monotonic()
        if ending := comparison.advance():
            return self.end(ending)
        entries, sites = comparison.take_agreed()
        if entries and self._rank:
            self._note(self._parent, "journal", (self._rank, entries, sites))
        elif entries:
            self._note_verified(comparison.agreed_calls)

    def _await_verdict(self, call: int, alone: bool, done: threading.Lock) -> None:
        self._verifiers.append((call, done))
        if alone:
            self._want(call)
        self._wanted = max(self._wanted, call)
        self._pass_journal()
        self._release_verifiers()

    def _want(self, call: int) -> None:
        if call > self._asked:
            self._asked, self._wanted = call, max(self._wanted, call)
            for peer in [*self._children, *[self._parent][: self._rank]]:
                self._note(peer, "wanted", call)

    def _note_verified(self, call: int) -> None:
        self.verified = call
        for child in self._children:
            self._note(child, "verified", call)
        self._release_verifiers()

    def _release_verifiers(self) -> None:
        for verifier in [v for v in self._verifiers if self.ending or v[0] <= self.verified]:
            self._verifiers.remove(verifier)
            verifier[1].release()

    def _join(self, meeting: Round, values: dict[int, Any]) -> None:
        self._hurry = True
        self._arrive(meeting, values)

    def _arrive(self, meeting: Round, values: dict[int, Any]) -> None:
        arrived = self._rounds.setdefault(meeting, [])
        arrived.append(values)
        if len(arrived) <= len(self._children):
            return
        # Notes arrive in order, so the root has compared the journals before it announces.
        self._pass_journal()
        if self.ending:
            return
        merged = {rank: value for part in self._rounds.pop(meeting) for rank, value in part.items()}
        if self._rank:
            self._note(self._parent, "arrival", (meeting, merged))
        else:
            self._announce(merged)

    def _announce(self, verdict: dict[int, Any]) -> None:
        for child in self._children:
            self._note(child, "verdict", verdict)
        self._hurry = False
        self._verdicts.put(verdict)

    def _leave(self) -> None:
        self._hurry = True
        self._release_verifiers()
        if self.ending:
            self._session.cancel_unstarted()
        error = self.ending.exception() if self.ending else None
        self.mailbox.say_goodbye(
            pickle.dumps(("goodbye", self.ending)), Cause("a task on another rank", error)
        )
