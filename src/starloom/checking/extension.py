"""Joins the checks to a runtime, and raises their findings when the program waits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from starloom import _core
from starloom.checking.arrays import arrays_in
from starloom.checking.caller_changes import CallerChanges
from starloom.checking.router import Fetch, Router
from starloom.data.modes import MODES, Mode
from starloom.runtime.extension import Extension, Operations, Run
from starloom.signals import shielded


class Checker(Extension):
    _router: Router  # from `start` on

    def __init__(self, fetch: Fetch | None) -> None:
        self._fetch, self._changes = fetch, CallerChanges()

    def start(self, run: Run) -> None:
        self._router = run.session.router = Router(run, self._changes, self._fetch)
        run.session.on_inquiry = self._changes.release_indirect

    def wrap(self, inner: Operations) -> Operations:
        self._inner, self.acquire, self.gather = inner, inner.acquire, inner.gather
        return self

    @shielded
    def hand_back(self, arrays: Sequence[Any] | None, written: bool) -> None:
        self._changes.hand_back(arrays)

    @contextmanager
    def hold(self, held: _core.Hold, mode: Mode) -> Iterator[None]:
        arrays = arrays_in(held.arrays)
        self._changes.release_indirect()
        self._changes.verify(arrays)
        with self._changes.ignoring([] if mode is MODES["In"] else arrays):
            yield

    def wait(self, data: tuple[object, ...]) -> None:
        self._inner.wait(data)
        self._raise_first_finding(verifies_all=False)

    def drain(self) -> None:
        self._inner.drain()
        self._raise_first_finding(verifies_all=True)

    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        try:
            # Once the runtime has closed, other threads' calls run inline and unseen.
            if not (isinstance(error, KeyboardInterrupt) or self._router.session.closed):
                self._changes.release_indirect()
                self._changes.verify()
            self._inner.finish(error, at_exit)
        except BaseException as raised:
            self._report_at_exit(raised)
            raise
        self._report_at_exit(error)

    @shielded
    def _raise_first_finding(self, verifies_all: bool) -> None:
        self._changes.release_indirect()
        if verifies_all:
            self._changes.verify()
        self._router.catch_up()
        if finding := self._changes.take_finding():
            raise finding

    def _report_at_exit(self, leaving_with: BaseException | None) -> None:
        """Raises the first finding, unless that would hide another exception."""
        if not self._router.session.closed:
            return
        found = self._changes.clear()
        self._router.clear()
        if found and leaving_with is not None:
            leaving_with.add_note(f"Also, {found[0]}")
        elif found:
            if len(found) > 1:
                found[0].add_note(f"{len(found) - 1} more argument(s) were changed too")
            raise found[0]
