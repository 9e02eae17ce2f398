"""Shielded calls, which signal handlers can't split."""

import inspect
import os
import signal
import threading

import pytest
from interrupting import interrupt_at_random, interrupt_each_step
from support import together

from starloom.signals import Condition, interruptible, shielded


def press():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def heard():
    numbers = []
    previous = signal.signal(signal.SIGURG, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGURG, previous)


def test_every_handler_runs_after_the_outermost_call(heard):
    steps = []

    @shielded
    def outer():
        shielded(press)()
        signal.raise_signal(signal.SIGURG)
        steps.append(list(heard))

    with pytest.raises(KeyboardInterrupt):
        outer()
    assert (steps, (lambda: heard)()) == ([[]], [signal.SIGURG])


def test_an_interruptible_call_gets_earlier_signals_and_its_own():
    steps = []

    @shielded
    def outer():
        press()
        for inner in (lambda: steps.append("never"), press):
            with pytest.raises(KeyboardInterrupt):
                interruptible(inner)()
        steps.append("end")

    outer()
    assert steps == ["end"]


def test_a_signal_during_a_finalizer_is_not_lost():
    class Dropped:
        __del__ = shielded(lambda self: press())

    with pytest.raises(KeyboardInterrupt):
        id(Dropped())


def test_a_handler_that_the_call_sets_stays(heard):
    shielded(signal.signal)(signal.SIGURG, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGURG) is signal.SIG_IGN


def test_another_thread_holds_nothing_back(heard):
    entered, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=shielded(lambda: entered.set() or leave.wait(20)))
    thread.start()
    entered.wait(20)
    signal.raise_signal(signal.SIGURG)
    assert heard
    leave.set()
    thread.join()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_another_thread_is_not_shielded():
    def fork():
        if (child := os.fork()) == 0:
            try:
                press()
            except KeyboardInterrupt:
                os._exit(0)
            os._exit(1)
        return os.waitpid(child, 0)[1]

    assert shielded(together)(fork) == [0]


@pytest.mark.thorough
def test_a_call_that_is_stuck_can_be_interrupted_again():
    timers = [
        threading.Timer(delay, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        for delay in (0.1, 5.5)
    ]
    ended = []

    @shielded
    def stuck():
        for timer in timers:
            timer.start()
        ended.append(threading.Event().wait(20))

    with pytest.raises(KeyboardInterrupt):
        stuck()
    assert not ended


def test_it_looks_like_its_function():
    def function(self, a, b=1):
        """Text."""

    method = type("Owner", (), {"method": shielded(function)})().method
    assert (method.__name__, method.__doc__) == ("function", "Text.")
    assert str(inspect.signature(method)) == "(a, b=1)"


def test_no_signal_leaves_a_condition_held():
    condition = Condition()

    def action():
        with condition, condition:
            assert not condition.wait(0)

    def try_it():
        assert condition.acquire(blocking=False)
        condition.release()

    assert interrupt_each_step(action, lambda: together(try_it), shielded_share=1) > 5
    interrupt_at_random(action, lambda: together(try_it), 100, 2e-4)


class Pair:
    """Two halves, which stay equal only if nothing comes between their updates."""

    def __init__(self):
        self.left, self.right = [], []

    def update(self):
        self.left.append(1)
        self.right.append(1)

    def check(self):
        assert len(self.left) == len(self.right)


def test_no_signal_splits_a_shielded_call():
    pair = Pair()
    assert interrupt_each_step(shielded(pair.update), pair.check, shielded_share=1) >= 3
    interrupt_at_random(shielded(pair.update), pair.check, 300, 2e-4)
    with pytest.raises(AssertionError):
        interrupt_each_step(pair.update, pair.check)
