"""The progress thread, which keeps messages moving while workers compute.

It also exchanges control messages with its neighbours in a tree of the ranks: to compare journals,
to gather a value from every rank, and to end the run. Doing that on this one thread means that it
works whatever the program's thread is doing, and that Ctrl-C can't leave it half done.
"""

import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from mpi4py import MPI

from starloom._core import Session
from starloom.mpi._ranks import Mailbox, Router
from starloom.mpi.deadlocks import CircleWatch
from starloom.mpi.divergence import PRUNING_RULE, Comparison, Pairs
from starloom.mpi.errors import LEFT_WITH, EarlyEnd, summary
from starloom.runtime.hooks import Cause

CHUNK_BYTES = 1 << 30  # MPI before 4.0 counts in 32 bits
_FAN_OUT = 32
_JOURNAL_INTERVAL_S = 0.05
# The thread sleeps for a share of the time since something last happened. Each waking takes some
# 80 us from a worker on the same core, so it sleeps briefly only when somebody is waiting.
_AWAITED_SLEEP_S, _MOVING_SLEEP_S, _USUAL_SLEEP_S, _LONGEST_SLEEP_S = 50e-6, 300e-6, 2e-3, 8e-3
_IDLE_SLEEP_S, _IDLE_AFTER_S = 25e-3, 1.0
# A worker with nothing to run polls without a pause for this long.
_SPIN_S = 5e-3
_ATTEMPTS = 16  # in one poll, while the caches are warm
_LARGEST = -1  # in place of a rank, for a value of which only the largest is wanted

Round = tuple[int, int]  # names an allgather: the hash of all calls so far, and its own number


class ProgressThread:
    def __init__(self, comm: MPI.Intracomm, session: Session, trace: Any) -> None:
        self.early_end: EarlyEnd | None = None
        self._end_lock = threading.RLock()
        self.closing = False
        self.rank, self.size = comm.rank, comm.size
        self._comm, self._session = comm, session
        self._requests: deque[Callable[[], None]] = deque()  # work from other threads
        # Released to cut a sleep short. SimpleQueue.get would not do: in Python 3.11 it can wait
        # for ever when a short timeout runs out before it has begun to wait.
        self._wakeup = threading.Lock()
        self._gathered: SimpleQueue[dict[int, Any] | None] = SimpleQueue()
        self._inbox: deque[bytes] = deque()
        self.mailbox = Mailbox(comm, CHUNK_BYTES, trace, self._on_control)
        self._children = range(comm.size)[comm.rank * _FAN_OUT + 1 :][:_FAN_OUT]
        self._parent = (comm.rank - 1) // _FAN_OUT
        self._comparison = Comparison(comm.rank, self._children)
        self._pairs = Pairs(self._comparison.own)
        self._when_pairs_agree: Callable[[], None] | None = None
        self.verified = 0  # the calls up to this one are known to be the same on all ranks
        self._wanted = 0  # some rank is waiting for that to be true of this one
        self._asked = 0  # and the whole tree has been told of that
        self._verifiers: list[tuple[int, threading.Lock]] = []
        self._rounds: dict[Round, list[dict[int, Any]]] = {}
        self._round_count = 0
        self._is_awaited = self._worker_polled = False
        self._last_event = self._journal_due = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="starloom-mpi", daemon=True)

    def start(self, router: Router) -> None:
        self._router = router
        self._circles = CircleWatch(self._session, router, self.mailbox, self._tell)
        self._thread.start()
        self._session.set_poll(self._poll_on_worker)

    def allgather(self, value: object = None, timeout_s: float | None = None) -> dict[int, Any]:
        """Wait for all ranks to get to this call, and return their values other than None.

        Ranks whose programs differ never meet here. They wait until the journals show why.
        """
        self._request(self._joining(value, {}))
        return self._await_round(timeout_s)

    def meet(
        self, value: object, count: int, failure: EarlyEnd | None, timeout_s: float | None
    ) -> tuple[dict[int, Any], int]:
        """As `allgather`, after a stretch of pruned calls. It also gives the largest count.

        A rank joins once its peers have agreed. `failure` is why it may have left calls out.
        """
        join, stretch = self._joining(value, {_LARGEST: count}), self._router.stretch - 1

        def close() -> None:
            self._pass_journal()
            self._pairs.close(stretch, failure)
            self._when_pairs_agree, self._is_awaited = join, True
            self._compare_pairs()

        self._request(close)
        gathered = self._await_round(timeout_s)
        return gathered, gathered.pop(_LARGEST)

    def _joining(self, value: object, others: dict[int, Any]) -> Callable[[], None]:
        self._round_count += 1
        round_id = (self._router.stamp, self._round_count)
        return partial(
            self._join, round_id, others if value is None else others | {self.rank: value}
        )

    def _await_round(self, timeout_s: float | None) -> dict[int, Any]:
        try:
            gathered = None if self.early_end else self._gathered.get(timeout=timeout_s)
        except Empty:
            raise TimeoutError from None
        if gathered is None:
            assert self.early_end
            raise self.early_end.exception()
        return gathered

    def verify(self, call: int, alone: bool, timeout_s: float | None = None) -> None:
        """Wait until all ranks have made the calls up to this one, and with equal data.

        The others need not take part. If this rank may be `alone`, it asks them to hurry.
        """
        if call > self.verified and not self.early_end:
            (done := threading.Lock()).acquire()
            self._request(lambda: self._await_verification(call, alone, done))
            if not self.early_end and not done.acquire(
                timeout=-1 if timeout_s is None else timeout_s
            ):
                raise TimeoutError(f"the other ranks did not make this call within {timeout_s} s")
        if call > self.verified and self.early_end:
            raise self.early_end.exception()

    def end(self, early_end: EarlyEnd) -> None:
        """Stop the run on every rank. Any thread may call it, and the first reason holds."""
        with self._end_lock:
            is_first = self.early_end is None
            self.early_end = self.early_end or early_end
        if is_first:
            self._router.stop(early_end.exception)
            self._gathered.put(None)
            self._request(self._leave)

    def leave_with(self, error: BaseException) -> None:
        """End the run because of an exception on this rank."""
        self.end(EarlyEnd(self.rank, f"rank {self.rank} {LEFT_WITH}{summary(error)}"))

    @contextmanager
    def ending_run_on_error(self) -> Iterator[None]:
        """For a step that the other ranks are in too, and can't finish without this one."""
        try:
            yield
        except BaseException as error:
            self.leave_with(error)
            raise

    def close(self) -> None:
        """Returns once every rank has said goodbye. Then all know if the run has ended early."""
        self.closing = True
        self._request(self._leave)
        self._thread.join()
        self._session.set_poll(None)
        self.mailbox.free()

    def _request(self, request: Callable[[], None]) -> None:
        self._requests.append(request)
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # it has been woken already
            self._wakeup.release()

    def _run(self) -> None:
        try:
            while not self.mailbox.finished or self._inbox:
                self._iterate()
        except BaseException:
            self._abort()

    def _iterate(self) -> None:
        # While a worker polls, this thread would only take the GIL and the core from it.
        worker_polls, self._worker_polled = self._worker_polled, False
        active = False
        if not worker_polls:
            active = bool(self._session.run_internal())
            active |= self.mailbox.poll(_ATTEMPTS if self.mailbox.moving else 1)
        while self._inbox:
            self._read(*pickle.loads(self._inbox.popleft()))
        now = time.monotonic()
        if now >= self._journal_due or self._wanted > self._comparison.agreed_calls:
            self._pass_journal()
            self._circles.look(now)
        if active:
            self._last_event = now
        sleep_s = 2 * _USUAL_SLEEP_S if worker_polls else 0 if active else self._sleep_s(now)
        self._wakeup.acquire(timeout=sleep_s)
        while self._requests:
            self._requests.popleft()()
            self._last_event = time.monotonic()

    def _sleep_s(self, now: float) -> float:
        quiet_s = now - self._last_event
        if self._is_awaited or self._wanted > self.verified:
            return min(max(quiet_s / 16, _AWAITED_SLEEP_S), _USUAL_SLEEP_S)
        if self.mailbox.moving:
            return min(max(quiet_s / 8, _MOVING_SLEEP_S), _USUAL_SLEEP_S)
        if quiet_s > _IDLE_AFTER_S and not self.mailbox.due:
            return _IDLE_SLEEP_S
        return min(max(quiet_s / 2, _USUAL_SLEEP_S), _LONGEST_SLEEP_S)

    def _poll_on_worker(self) -> None:
        self._worker_polled = True
        try:
            if self.mailbox.poll(_ATTEMPTS):
                self._last_event = time.monotonic()
                return
            quiet_s = time.monotonic() - self._last_event
            if quiet_s > _SPIN_S and not self.mailbox.moving:
                time.sleep(min(quiet_s / 128, _USUAL_SLEEP_S / 2))
        except BaseException:
            self._abort()

    def _abort(self) -> NoReturn:
        """With messages broken, the other ranks can't be told, and would wait for ever."""
        print(f"Starloom: rank {self.rank} can no longer communicate.", file=sys.stderr)
        traceback.print_exc()
        sys.stderr.flush()
        self._comm.Abort(1)

    def _tell(self, peer: int, topic: str, content: object) -> None:
        self.mailbox.send_control(peer, pickle.dumps((topic, content)))

    def _on_control(self, message: bytes) -> None:
        self._inbox.append(message)
        self._wake()

    def _read(self, topic: str, content: Any) -> None:
        if topic == "journal":
            self._comparison.children[content[0]].extend(*content[1:])
            self._pass_journal()
        elif topic == "pair":
            self._pairs.add_theirs(*content)
            self._compare_pairs()
        elif topic == "circle":
            if early_end := self._circles.read(*content):
                self.end(early_end)
        elif topic == "wanted":
            self._want(content)
        elif topic == "verified":
            self._set_verified(content)
        elif topic == "arrival":
            self._arrive(*content)
        elif topic == "gathered":
            self._announce(content)
        elif topic == "goodbye" and content is not None:
            self.end(content)

    def _pass_journal(self) -> None:
        self._journal_due = time.monotonic() + _JOURNAL_INTERVAL_S
        pairs = self._router.take_pairs()  # first, so that their sites come too
        entries, sites = self._router.take_journal()
        if self.early_end:
            return
        comparison = self._comparison
        comparison.own.extend(entries, sites)
        if entries or pairs:
            self._last_event = time.monotonic()
        for stretch, peer, own in pairs:
            described = self._pairs.add_own(stretch, peer, own)
            self._tell(peer, "pair", (stretch, self.rank, own, described))
        if pairs and (early_end := self._pairs.advance()):
            return self.end(early_end)
        if early_end := comparison.advance():
            if self._router.stretch and early_end.rank is None:
                early_end = early_end._replace(text=f"{early_end.text} {PRUNING_RULE}")
            return self.end(early_end)
        entries, sites = comparison.take_agreed()
        if entries and self.rank:
            self._tell(self._parent, "journal", (self.rank, entries, sites))
        elif entries:
            self._set_verified(comparison.agreed_calls)

    def _compare_pairs(self) -> None:
        if early_end := self.early_end or self._pairs.advance():
            self.end(early_end)
        elif self._when_pairs_agree and self._pairs.agree():
            join, self._when_pairs_agree = self._when_pairs_agree, None
            join()

    def _await_verification(self, call: int, alone: bool, done: threading.Lock) -> None:
        self._verifiers.append((call, done))
        if alone:
            self._want(call)
        self._wanted = max(self._wanted, call)
        self._pass_journal()
        self._release_verifiers()

    def _want(self, call: int) -> None:
        if call > self._asked:
            self._asked, self._wanted = call, max(self._wanted, call)
            for peer in [*self._children, *[self._parent][: self.rank]]:
                self._tell(peer, "wanted", call)

    def _set_verified(self, call: int) -> None:
        self.verified = call
        for child in self._children:
            self._tell(child, "verified", call)
        self._release_verifiers()

    def _release_verifiers(self) -> None:
        for verifier in [v for v in self._verifiers if self.early_end or v[0] <= self.verified]:
            self._verifiers.remove(verifier)
            verifier[1].release()

    def _join(self, round_id: Round, values: dict[int, Any]) -> None:
        self._is_awaited = True
        self._arrive(round_id, values)

    def _arrive(self, round_id: Round, values: dict[int, Any]) -> None:
        arrived = self._rounds.setdefault(round_id, [])
        arrived.append(values)
        if len(arrived) <= len(self._children):
            return
        # Messages arrive in order, so the root has compared the journals before it announces.
        self._pass_journal()
        if self.early_end:
            return
        parts = self._rounds.pop(round_id)
        merged = {rank: value for part in parts for rank, value in part.items()}
        if _LARGEST in merged:
            merged[_LARGEST] = max(part[_LARGEST] for part in parts)
        if self.rank:
            self._tell(self._parent, "arrival", (round_id, merged))
        else:
            self._announce(merged)

    def _announce(self, gathered: dict[int, Any]) -> None:
        for child in self._children:
            self._tell(child, "gathered", gathered)
        self._is_awaited = False
        self._gathered.put(gathered)

    def _leave(self) -> None:
        self._is_awaited = True
        self._release_verifiers()
        if self.early_end:
            self._session.cancel_unstarted()
        error = self.early_end.exception() if self.early_end else None
        self.mailbox.say_goodbye(
            pickle.dumps(("goodbye", self.early_end)), Cause("a task on another rank", error)
        )
