"""Sends Ctrl-C at each step of a call, and at random instants."""

import _thread
import dis
import random
import signal
import sys
import threading
import time

import pytest
from support import STRESS

from starloom.signals import shielded

# Python looks for signals at the start of a function, after a call, and when a loop goes round.
_STEPS = {
    number
    for name, number in dis.opmap.items()
    if name.startswith(("CALL", "BEFORE_WITH", "RETURN")) or "BACKWARD" in name
}

# A test tries a share of the steps, and fewer inside shielded calls, where they are much alike.
# With STARLOOM_TEST_STRESS=20 a thorough one tries them all.
_SHIELDED_SHARE = 0.05 * STRESS
shares = pytest.mark.parametrize(
    "share", [0.04, pytest.param(min(0.3 * STRESS, 1), marks=pytest.mark.thorough)]
)


class _Signals:
    # Unlike a call, a subscript is not followed by a look for signals.
    __getitem__ = staticmethod(_thread.interrupt_main)


def _let_handlers_run():
    for _ in range(3):
        time.sleep(0)


def interrupt_each_step(action, check, share=1, prepare=tuple, shielded_share=_SHIELDED_SHARE):
    """Runs `action(*prepare())` until each step has had a signal, and `check(...)` each time.

    A step is an instruction of this thread, together with its caller's. The signal is only marked
    as having come, so Python delivers it exactly where it would deliver a real one. The exceptions
    are kept, as a notebook keeps them. Returns how many there were.
    """
    seen, kept, rng, signals = set(), [], random.Random(0), _Signals()
    sent, lost = [], []

    def trace(frame, event, _):
        frame.f_trace = trace  # first, or Python 3.14 may trace no instructions
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        code, caller = frame.f_code, frame.f_back
        if event == "opcode" and code.co_code[frame.f_lasti] in _STEPS:
            step = code, frame.f_lasti, caller and (caller.f_code, caller.f_lasti)
            if step not in seen:
                seen.add(step)
                is_shielded = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
                if not kept or rng.random() < share * (shielded_share if is_shielded else 1):
                    sent.append(f"{code.co_filename}:{frame.f_lineno}")
                    sys.settrace(None)
                    return signals[signal.SIGINT]
        return trace

    hook, sys.unraisablehook = sys.unraisablehook, lost.append
    try:
        while True:
            arguments = prepare()
            sent.clear(), lost.clear()
            try:
                try:
                    sys._getframe().f_trace_opcodes = True  # or 3.12 would trace no instructions
                    sys.settrace(trace)
                    action(*arguments)
                finally:
                    sys.settrace(None)
                _let_handlers_run()
            except KeyboardInterrupt as error:
                kept.append(error)
            else:
                if not sent:
                    return len(kept)
                # Python itself drops what a finalizer raises, but none of ours may lose a signal.
                assert lost, f"the signal at {sent} was swallowed"
                assert "starloom" not in getattr(lost[0].object, "__module__", ""), lost[0].object
            try:
                # After the caller has run tasks, ours may linger, and must then pass signals on.
                with pytest.raises(KeyboardInterrupt):
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
                shielded(int)()
                assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
                check(*arguments)
            except BaseException as error:
                error.add_note(f"after a signal at {sent}")
                raise
    finally:
        sys.unraisablehook = hook


def interrupt_at_random(action, check, times, longest_s=3e-3):
    """Repeats `action` until a real signal from a timer ends it, and then calls `check`."""
    assert threading.current_thread() is threading.main_thread()
    rng, kept = random.Random(0), []
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    lost = []
    hook, sys.unraisablehook = sys.unraisablehook, lost.append
    try:
        for _ in range(times):
            lost.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, longest_s))
                while not lost:
                    action()
            except KeyboardInterrupt as error:
                kept.append(error)
            check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        sys.unraisablehook = hook
    assert len(kept) > times / 2
