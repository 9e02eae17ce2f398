"""What is fused, where it runs, and what it is called."""

import re
import signal
import subprocess
import sys
import threading
from itertools import groupby

import pytest
from support import THREADS, run_python

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native

SIZE = 300_000
PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) >> 10"


def task_names(trace):
    return {*sl.trace.load(trace).tasks["name"].to_pylist()}


def test_dead_intermediates_are_never_stored(quiet):
    x = np.ones(SIZE)

    def step():
        named = [x * 2, x + 1]
        return named, (named[0] - named[1]).sum()

    step()  # it shows that they die unread
    named, total = step()
    assert total == 0
    assert not any(map(native.is_stored, named))
    x += 1
    assert (named[0][0], named[1][0]) == (2, 2)


def test_a_stencil_is_one_kernel_with_tasks_named_for_its_line(quiet, tmp_path):
    u, v = np.ones((600, 600)), np.ones((600, 600))
    sl.wait()
    with sl.Runtime(2, 0, 0, trace=tmp_path / "trace"):
        v[1:-1, 1:-1] = np.sqrt(u[2:, 1:-1] + u[:-2, 1:-1]) * np.roll(u, 1, 0)[1:-1, 1:-1]
        line = sys._getframe().f_lineno - 1
    assert task_names(tmp_path / "trace") == {f"test_running.py:{line}"}


def test_temporaries_are_made_just_before_their_use(quiet, tmp_path):
    def step(fields):
        steps = [each[1:] - each[:-1] for each in fields]
        for i, each in enumerate(steps):
            each[: 10 + i] = 0
        for each, step in zip(fields, steps, strict=True):
            each[1:] += step

    fields = [np.arange(SIZE + i) * 1.0 for i in range(3)]
    sl.wait()
    with sl.Runtime(1, 0, 0, trace=tmp_path / "trace"):
        step(fields)
    tasks = sl.trace.load(tmp_path / "trace").tasks.sort_by("id")
    lines = [int(name.split(":")[1]) for name, _ in groupby(tasks["name"].to_pylist())]
    assert [line - step.__code__.co_firstlineno for line in lines] == [1, 3, 5] * 3
    assert [each[[10, 20]].tolist() for each in fields] == [[10, 21]] * 3


def test_successive_steps_pass_over_a_large_array_together(tmp_path):
    (script := tmp_path / "steps.py").write_text(
        "import numpy as np\nu, v = np.ones((2, 4000, 1500))\n"
        "v[1:-1] = u[2:] + u[:-2]\nu[1:-1] = v[2:] + v[:-2]\nassert (u[2:-2] == 4).all()\n"
    )
    command = [sys.executable, "-m", "starloom", "run", "--cpus", "1", "--trace", tmp_path / "t"]
    subprocess.run([*command, script], check=True, timeout=100)
    names = sl.trace.load(tmp_path / "t").tasks.sort_by("start")["name"].to_pylist()
    assert len([*groupby(names)]) > 20


def test_threads_share_arrays(tiny):
    shared, rows = np.arange(50.0), np.zeros((THREADS, 50))

    def work(row):
        for _ in range(100):
            row += shared * 2
            assert row[1] > 0

    threads = [threading.Thread(target=work, args=(row,)) for row in rows]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert rows.tolist() == [[200 * k for k in range(50)]] * THREADS


@pytest.mark.measures_memory
def test_pending_work_is_bounded():
    script = f"""
        import starloom.numpy as np
        x, y = np.ones(5_000), np.ones(1_000_000)
        def loop(steps):
            global x, y
            for step in range(steps):
                x = x * 0.5 + 1
                if step % 500 == 0:
                    y = y + np.linspace(0, 1, len(y))
            return {PEAK}
        first = loop(10_000)
        print(loop(100_000) - first)
    """
    assert int(run_python(script).stdout) < 60


def test_a_short_program_starts_no_thread_and_a_forked_child_works():
    script = """
        import os, starloom as sl, starloom.numpy as np
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        x = np.ones(100_000) * 2
        print(x.sum(), threads() - before)
        y = np.exp(np.zeros(8_000_000)) * 2
        y += y.max()
        if not os.fork():
            print((y + 1).sum(), flush=True)
            os._exit(0)
        os.wait()
        print(y.sum())
    """
    assert run_python(script).stdout.split() == ["200000.0", "0", "40000000.0", "32000000.0"]


def test_a_worker_runs_short_kernels_while_the_program_records_more():
    script = """
        import os, numpy, starloom.numpy
        from starloom.api import default_run
        default_run.configure(2, None)
        def program(np):
            u, v, table, read = np.arange(9_000.0), np.zeros(9_000), np.zeros((90, 100, 50)), []
            for step in range(6_000):
                v[1:-1] = 0.5 * (u[2:] + u[:-2])
                u[1:-1] = 0.5 * (v[2:] + v[:-2]) + step % 3
                table[:, :, step % 50] += u.reshape(90, 100)
                if step % 700 == 699:
                    table *= 0.5
                    read.append(float(table[4, 5, step % 7] + u[77]))
            return read, u.tobytes(), table.tobytes()
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        print(program(starloom.numpy) == program(numpy), threads() > before)
    """
    assert run_python(script).stdout.split() == ["True", "True"]


def test_an_interrupt_loses_nothing(quiet):
    def interrupt(*_):
        raise KeyboardInterrupt

    x, steps = np.zeros(SIZE), 0
    usual = signal.signal(signal.SIGALRM, interrupt)
    try:
        for steps in range(1, 41):  # noqa: B007
            x += np.cos(x - x)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            x.min()
            signal.pause()
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert x.min() == x.max() == steps


def test_explain_names_lines_and_reasons(tmp_path):
    (script := tmp_path / "solve.py").write_text(
        "import numpy as np\nx = np.ones(1_000_000)\ny = np.sin(x) * 2\nz = np.sort(y)\n"
        "(x + 1).__array__()\n"
    )
    options = ["--explain", "--cpus", "2", "--trace", tmp_path / "t"]
    command = [sys.executable, "-m", "starloom", "run", *options, script]
    report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=100).stderr
    assert re.search(r"solve.py:3 +[\d.]+ +- +- +y = np.sin\(x\) \* 2", report)
    assert "solve.py:4 fell back to NumPy's own code for sort" in report
    assert "solve.py:4 waited once for earlier work: sort" in report
    assert "solve.py:5 waited once for earlier work: another library reads it" in report
    assert task_names(tmp_path / "t") == {"solve.py:3", "solve.py:5"}
