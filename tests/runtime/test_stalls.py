"""What the runtime says when no task finishes."""

import re
import sys
import threading
import time

import numpy as np
import pytest
from device_tasks import require, runtime_with
from support import PATIENCE_S, Gate, add, call, eventually, fill, run_python, total

import starloom as sl

STALL_S = 0.05
SHOWS_FRAMES = getattr(sys, "_is_gil_enabled", lambda: True)()


@pytest.fixture
def report(caplog):
    """Waits for a report that counts this many tasks and has this text. Returns its lines."""

    def lines(pending, text=""):
        def matching():
            heading = rf" {pending:,} (is|are) pending"
            return [m for m in caplog.messages if re.search(heading, m) and text in m]

        assert eventually(matching), caplog.messages
        return [line.strip() for line in matching()[-1].splitlines()[1:]]

    return lines


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


@sl.task
def combine(first, rest, out: sl.Out):
    out[...] = first + sum(rest)


def test_each_task_is_shown_with_its_line_and_the_argument_that_it_waits_for(report):
    a, out = np.zeros((4, 4)), np.zeros(4)
    with sl.Runtime(2, stall_s=STALL_S), Gate(a[1]):
        _, combined_at = combine(a[0], [a[2], {"row": a[1]}["row"]], out), here()
        _, filled_at = fill(a[:, 0], 1), here()
        result, total_at = total(out), here()
        _, used_at = call(print, result), here()
        _, after_at = call.options(after=[result])(int), here()
        gate, *waiting = report(6)
    assert re.fullmatch(
        r"#1 gate\(\) from .*support.py:\d+ is running on cpu\d(, now at .*)?", gate
    )
    assert waiting == [
        f"#2 combine() from {combined_at} waits for #1 gate() to write its argument 'rest'",
        f"#3 fill() from {filled_at} waits for #1 gate() to write its argument 'x'; "
        "and for #2 combine() to read its argument 'x'",
        f"#4 total() from {total_at} waits for #2 combine() to write its argument 'x'",
        f"#5 call() from {used_at} waits for #4 total() to return its argument 1",
        f"#6 call() from {after_at} waits for #4 total() to finish",
    ]


@pytest.mark.skipif(not SHOWS_FRAMES, reason="other threads' frames are not read without the GIL")
def test_a_running_task_is_shown_with_the_line_that_it_has_reached(report):
    go = threading.Event()
    stuck, stuck_at = sl.task(lambda: go.wait(PATIENCE_S)), here()
    with sl.Runtime(1, stall_s=STALL_S):
        stuck()
        (line,) = report(1, "now at")
        go.set()
    assert line.endswith(f"is running on cpu0, now at {stuck_at}")


def test_data_that_the_program_holds_is_named_as_the_cause(report):
    x = np.zeros(3)
    with sl.Runtime(1, stall_s=STALL_S) as rt, rt.acquire(x):
        add(x, 1)
        holder, task = report(1)
    assert re.fullmatch(r"#1 the program \(thread MainThread.*\) is inside acquire\(\)", holder)
    assert task.endswith("waits for #1 the program to release its argument 'x'")


def test_a_task_without_a_worker_and_a_commuting_one_say_so(report):
    x = np.zeros(3)
    with sl.Runtime(1, stall_s=STALL_S), Gate(x, sl.Commute):
        sl.task(lambda x: None, name="other", modes={"x": sl.Commute})(x)
        call(int)
        _, commuting, ready = report(3)
    assert commuting.endswith("waits for #1 gate() to write its argument 'x'")
    assert ready.endswith("is ready, and waits for a worker")


def test_many_tasks_from_one_line_take_few_lines(report):
    x = np.zeros(3)
    with sl.Runtime(2, stall_s=STALL_S, window=50_000), Gate(x):
        for _ in range(40_000):  # more than a lap of the engine's ring
            total(x)
        fill(x, 1)
        lines = report(40_002)
    assert len(lines) == 7
    assert lines[0].startswith("#1 gate()")
    assert lines[5] == "and 39,996 later from that line waiting too"
    assert "#2 total() and 39,999 more to read its argument 'x'" in lines[6]


def test_a_long_report_is_cut_but_keeps_what_is_running(report):
    x = np.zeros(3)
    with sl.Runtime(2, stall_s=STALL_S) as rt, rt.acquire(x):
        for index in range(100):
            sl.task(lambda x: None, name=f"reader{index}")(x)
        with Gate():
            lines = report(101, "is running")
    assert "is running" in lines[1]
    assert (len(lines), lines[-1]) == (61, "and 42 more")


def test_a_name_cannot_act_on_the_terminal(report):
    x = np.zeros(3)
    with sl.Runtime(1, stall_s=STALL_S) as rt, rt.acquire(x):
        sl.task(lambda x: None, name="a\x1b[2J\n%s")(x)
        assert report(1)[1].startswith(r"#2 a\x1b[2J\n%s() from")


@pytest.mark.parametrize("stall_s", [STALL_S, None])
def test_nothing_is_said_while_idle_or_for_a_task_that_is_known_to_be_long(caplog, stall_s):
    with sl.Runtime(1, stall_s=stall_s) as rt:
        time.sleep(4 * STALL_S)
        sl.task(time.sleep, cost=1000.0 if stall_s else None)(4 * STALL_S)
        rt.wait()
    assert not [message for message in caplog.messages if "is ready" not in message]


def test_a_stall_is_reported_ever_more_rarely(caplog):
    with sl.Runtime(1, stall_s=0.01), Gate():
        assert eventually(lambda: len(caplog.messages) >= 3)
    first, second, third = (float(re.search(r"for (\S+) s", m)[1]) for m in caplog.messages[:3])
    assert second > 3.9 * first
    assert third > 3.9 * second


def test_it_reaches_standard_error_with_no_logging_set_up():
    done = run_python("""
        import logging
        seen = []
        logging.getLogger("starloom").addFilter(lambda record: not seen.append(record))
        with sl.Runtime(1, stall_s=0.02), Gate():
            assert eventually(lambda: any("running" in record.getMessage() for record in seen))
    """)
    assert "no task has finished for" in done.stderr
    assert "is running on cpu0" in done.stderr


def test_a_launch_that_does_not_end_is_shown_with_its_device(report):
    require("opencl")
    import pyopencl as cl

    gates = []

    @sl.task(on="opencl")
    def blocked(x: sl.InOut):
        gates.append(cl.UserEvent(x.context))
        cl.enqueue_barrier(x.queue, wait_for=gates)

    with runtime_with("opencl", stall_s=STALL_S):
        call.options(after=[blocked(np.zeros(3))])(int)
        try:
            launched, waiting = report(2, "was launched")
        finally:
            gates[0].set_status(cl.command_execution_status.COMPLETE)
    assert launched.endswith("was launched on opencl0, and waits for that device")
    assert waiting.endswith("waits for #1 blocked() to finish")
