"""Starts threads that may outlive the call that needed them."""

import contextvars
import threading
from collections.abc import Callable


def start_daemon(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"starloom-{name}", daemon=True)
    # On free-threaded Python it would otherwise keep the caller's context variables alive.
    contextvars.Context().run(thread.start)
    return thread
