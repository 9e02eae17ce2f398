"""Threads that a body starts are part of that body: their calls run at once, as its own do.
Their CPU time counts as its use of borrowed cores, and that of the program's threads does not.

Python does not say which thread started another, and not every version has an audit event for it.
So `Thread.start` is wrapped, from when the first runtime opens.
"""

import functools
import threading

from starloom import _core

_MARK = "_starloom_session"


@functools.cache
def watch_thread_starts() -> None:
    original = threading.Thread.start

    @functools.wraps(original)
    def start(self: threading.Thread) -> None:
        if (session := _core.session_for_new_thread()) is not None:
            vars(self)[_MARK] = session
        original(self)
        if session is None and self.native_id:
            _core.note_bystander(self.native_id)

    threading.Thread.start = start  # type: ignore[method-assign]


def running_threads() -> list[int]:
    return [thread.native_id for thread in threading.enumerate() if thread.native_id]


def mark_of_this_thread() -> object:
    return vars(threading.current_thread()).get(_MARK)
