from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from support import add, call, fill

import starloom as sl
from starloom.runtime.extension import Extension


class Logger(Extension):
    def __init__(self, name, log, fails_in=None):
        self.name, self.log, self.fails_in = name, log, fails_in

    def note(self, event):
        self.log.append(f"{self.name} {event}")
        if event == self.fails_in:
            raise OSError(event)

    def configure(self, run):
        run.on_stop.callback(self.note, "stop")
        run.on_close.callback(self.note, "close")
        self.note("configure")

    def start(self, run):
        self.note("start")

    def abort(self, error):
        self.note(f"abort: {error}")

    @contextmanager
    def hold(self, held, mode):
        self.note(f"hold {mode}")
        yield
        self.note("let go")

    def hand_back(self, arrays, written):
        self.note(f"hand back {arrays and len(arrays)}")


def both(*events, reverse=False):
    return [f"{name} {event}" for event in events for name in ("ba" if reverse else "ab")]


def test_extensions_hear_of_each_step_in_order():
    log, x = [], np.zeros(2)
    with sl.Runtime(1, 0, 0, extensions=[Logger("a", log), Logger("b", log)]) as rt:
        fill(x, 1)
        with rt.acquire(x, sl.In):
            pass
        rt.wait(x)
        rt.wait()
    after = ("let go", "hand back 1", "hand back None", "stop", "close")
    assert log == both("configure", "start", "hold sl.In") + both(*after, reverse=True)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("configure", ["a configure", "a stop", "a close", *both("abort: configure")]),
        (
            "start",
            [*both("configure"), "a start", *both("stop", "close", reverse=True), "b abort: start"],
        ),
    ],
)
def test_a_failed_opening_is_undone_and_can_be_tried_again(step, expected):
    log = []
    first = Logger("a", log, fails_in=step)
    runtime = sl.Runtime(1, 0, 0, extensions=[first, Logger("b", log)])
    with pytest.raises(OSError, match=step):
        runtime.open()
    assert log == expected
    assert call(int).done()  # it ran inline
    first.fails_in = None
    with runtime:
        assert call(int, "7").result() == 7
    assert runtime.stats().tasks_by_device == {"cpu": 1}


def test_an_extension_gets_a_record_of_every_task_and_amends_the_stats():
    class Counter(Extension):
        count = 0

        def configure(self, run):
            run.setup.records = True

        def record(self, records):
            self.count += len(records.tasks)

        def amend(self, stats):
            return replace(stats, messages_sent=self.count)

    x = np.zeros(1)
    with sl.Runtime(2, 0, 0, extensions=[Counter()]) as rt:
        for _ in range(300):
            add(x, 1)
    assert rt.stats().messages_sent == x[0] == 300


def test_a_later_extension_wraps_an_earlier_one():
    class Suffix(Extension):
        def __init__(self, text):
            self.text = text

        def wrap(self, inner):
            self.inner, self.finish = inner, inner.finish
            return self

        def gather(self, data, root):
            return self.inner.gather(data, root) + self.text

    with sl.Runtime(1, 0, 0, extensions=[Suffix("a"), Suffix("b")]) as rt:
        assert rt.gather(call(str, 1)) == "1ab"


def test_what_is_not_an_extension_is_refused():
    with pytest.raises(TypeError, match="extensions takes"):
        sl.Runtime(1, 0, 0, extensions=[Extension])
