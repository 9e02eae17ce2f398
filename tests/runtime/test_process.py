"""Signals, exit, fork and the terminal, each in a process of its own."""

import os
import pty
import signal
import subprocess
import time

import pytest
from support import CHILD_ENVIRONMENT, python_command, run_python


@pytest.mark.parametrize(
    "waiting_in",
    [
        "pass",
        "rt.wait()",
        "rt.wait(x)",
        "futures[-1].result()",
        "time.sleep(60)",
        "while True: step(x)",
    ],
)
def test_ctrl_c_cancels_the_queue_and_lets_running_tasks_end(waiting_in):
    program = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import threading
        events, submitted = [], threading.Event()

        @sl.task
        def step(x: sl.InOut):
            events.append(None)
            if len(events) == 3:
                submitted.wait()
                print("ready", flush=True)
            time.sleep(0.05)
            events[-1] = time.monotonic()

        x = np.zeros(1)
        try:
            with sl.Runtime(2) as rt:
                futures = [step(x) for _ in range(5000)]
                submitted.set()
                {waiting_in}
        except KeyboardInterrupt:
            delay, started = time.monotonic() - events[-1], len(events)
            time.sleep(0.1)
            assert len(events) == started < 50
            assert all(future.done() for future in futures) and futures[-1].cancelled()
            print(delay)
    """
    with subprocess.Popen(
        python_command(program), stdout=subprocess.PIPE, text=True, env=CHILD_ENVIRONMENT
    ) as child:
        assert child.stdout.readline() == "ready\n"
        time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        delay = float(child.communicate(timeout=20)[0])
    assert delay < 2  # benchmarks/interrupt.py shows the real figure


def test_a_second_ctrl_c_gives_up_on_a_stuck_task():
    done = run_python("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with sl.Runtime(1) as rt:
                gate = Gate()
                assert gate.started.wait(PATIENCE_S)
                for delay in (0.2, 0.5):
                    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                rt.wait()
        except KeyboardInterrupt:
            print(gate.future.done())
            gate.opened.set()
    """)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_exit_without_closing_finishes_the_tasks():
    done = run_python("""
        rt = sl.Runtime(2).open()
        x = np.zeros(1)
        held = rt.acquire(x, sl.InOut)
        held.__enter__()
        for _ in range(100):
            add(x, 1)
        call(lambda x: (time.sleep(0.05), print(x[0])), x)
    """)
    assert (done.stdout, done.stderr) == ("100.0\n", "")


def test_exit_without_closing_reports_a_failure():
    assert "planted" in run_python("sl.Runtime(1).open(); fail()").stderr


@pytest.mark.thorough
def test_exit_with_daemon_threads_still_submitting():
    done = run_python(
        """
        def submit_for_ever():
            x = np.zeros(1)
            while True:
                add(x, 1).result()

        sl.Runtime(2).open()
        for _ in range(3):
            threading.Thread(target=submit_for_ever, daemon=True).start()
        time.sleep(0.05)
        sys.exit(7)
        """,
        status=7,
    )
    assert done.stderr == ""


def test_a_forked_child_refuses_the_parents_runtime_and_can_open_its_own():
    done = run_python("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.zeros(1)
        with sl.Runtime(2) as rt:
            for _ in range(10):
                pending = [add(x, 1) for _ in range(500)] + [call(time.sleep, 0.01)]
                if pid := os.fork():
                    assert os.waitpid(pid, 0)[1] == 0
                    continue
                for use in (lambda: call(int), rt.wait, rt.stats):
                    try:
                        use()
                        sys.exit("not refused")
                    except RuntimeError as error:
                        assert "parent process" in str(error)
                with sl.Runtime(2):
                    assert total(np.ones(3)).result() == 3
                sys.exit(0)
            call(lambda: (pid := os.fork()) and os.waitpid(pid, 0)).result()
        print(x[0])
    """)
    assert (done.stdout, done.stderr) == ("5000.0\n", "")


PROGRESS = """
    with sl.Runtime(2, progress=True):
        for _ in range(30):
            call(time.sleep, 0.01)
"""


def test_progress_is_drawn_on_a_terminal():
    ours, theirs = pty.openpty()
    environment = {**CHILD_ENVIRONMENT, "TERM": "xterm"}
    subprocess.run(python_command(PROGRESS), stderr=theirs, env=environment, check=True, timeout=60)
    screen = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"30/30" in screen
    assert screen.count(b"/30") > 1


def test_progress_is_silent_elsewhere():
    assert run_python(PROGRESS).stderr == ""
