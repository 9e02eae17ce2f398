"""What a running program leaves in its trace."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
from outside import GIL_IS_OFF

import starloom as sl


@sl.task
def write(x: sl.InOut):
    x += 1


@sl.task
def read(x: sl.In):
    return x.sum()


def python(program, folder):
    prelude = "import os, sys, time, numpy as np, starloom as sl\n"
    prelude += "tick = sl.task(lambda: 1, name='tick')\n"
    return subprocess.run(
        [sys.executable, "-B", "-c", prelude + program],
        env={**os.environ, "STARLOOM_TRACE": str(folder)},
        capture_output=True,
        text=True,
        timeout=100,
    )


def test_tasks_have_their_times_lines_and_outcomes(tmp_path):
    @sl.task(flops=1e6)
    def slow(x: sl.InOut):
        with sl.region("inside"):
            time.sleep(0.01)

    @sl.task
    def broken(x: sl.InOut):
        raise ValueError

    x = np.zeros(4)
    with sl.Runtime(2, 0, 0, trace=tmp_path), sl.region("outside"):
        for _ in range(8):
            line = sys._getframe().f_lineno + 1
            slow.options(priority=3)(x).result()
        failed, skipped = broken(x), read(x)
        assert failed.exception()
        assert skipped.exception()
    trace = sl.trace.load(tmp_path)
    *ran, failed, skipped = trace.tasks.to_pylist()
    assert not trace.notes
    assert (failed["outcome"], skipped["outcome"], skipped["start"]) == ("failed", "skipped", None)
    for task in ran:
        times = [task[key] for key in ("submitted", "ready", "taken", "start", "end")]
        assert times == sorted(times)
        assert task["end"] - task["start"] >= 10**7 > task["cpu_s"] * 1e9
        assert task["source"].endswith(f"test_recorder.py:{line}")
        assert (task["priority"], task["flops"], task["bytes"]) == (3, 1e6, 32)
        assert task["sleeps"] >= 1
    assert ran[-1]["predicted_s"] >= 0.01
    marks = trace.marks.to_pylist()
    assert [(m["name"], m["worker"]) for m in marks] == [
        *(("inside", task["worker"]) for task in ran),
        ("outside", -1),
    ]
    states = set(trace.states["state"].to_pylist())
    assert {"idle", "waiting for tasks"} <= states
    assert ("waiting for the GIL" in states) != GIL_IS_OFF


@pytest.mark.parametrize("seed", range(6))
def test_dependencies_are_the_programs_however_far_it_runs_ahead(tmp_path, seed):
    rng, a, program = random.Random(seed), np.zeros((4, 4)), []
    views = [a, *a, *a.T, a[:2, :2], a[2:, 2:]]
    with sl.Runtime(2, 0, 0, trace=tmp_path) as rt:
        for _ in range(60):
            program.append((rng.choice([read, read, write]), rng.choice(views)))
            program[-1][0](program[-1][1])
            if rng.random() < 0.2 * (seed % 3):
                rt.drain()
    trace = sl.trace.load(tmp_path)
    graph = sl.trace.task_graph(trace)
    found = zip(graph["before"].to_pylist(), graph["after"].to_pylist(), strict=True)
    expected = [
        (i, j)
        for j, (second, y) in enumerate(program)
        for i, (first, x) in enumerate(program[:j])
        if write in (first, second) and np.shares_memory(x, y)
    ]

    def closure(pairs):
        reach = [set() for _ in program]
        for earlier, later in sorted(pairs, key=lambda pair: pair[1]):
            reach[later] |= reach[earlier] | {earlier}
        return reach

    assert closure(found) == closure(expected)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("how", ["array", "number", "after"])
def test_futures_make_a_chain(tmp_path, how, finished):
    @sl.task
    def step(value):
        time.sleep(0.002)
        return value + 1

    with sl.Runtime(2, 0, 0, trace=tmp_path):
        future = step(np.zeros(3) if how == "array" else 0)
        for _ in range(5):
            if finished:
                future.result()
            future = step.options(after=future)(0) if how == "after" else step(future)
    assert sl.trace.explain(tmp_path).critical_path["tasks"] == 6


def test_a_new_array_at_an_old_address_depends_on_nothing(tmp_path):
    with sl.Runtime(2, 0, 0, trace=tmp_path) as rt:
        for _ in range(50):
            write(np.zeros(100))
            rt.wait()
    assert sl.trace.explain(tmp_path).critical_path["tasks"] == 1


def test_an_unchanged_program_keeps_the_trace_of_every_runtime(tmp_path):
    program = "for n in (2, 3):\n with sl.Runtime(1, 0, 0): [tick() for _ in range(n)]"
    assert python(program, tmp_path).stderr == ""
    assert [len(sl.trace.load(file).tasks) for file in sorted(tmp_path.iterdir())] == [2, 3]


def test_a_killed_run_is_readable_to_its_last_flush(tmp_path):
    program = """with sl.Runtime(2, 0, 0) as rt:
        [tick() for _ in range(1000)]
        rt.wait()
        while len(sl.trace.load(os.environ["STARLOOM_TRACE"]).tasks) < 1000:
            time.sleep(0.05)
        tick()
        os.kill(os.getpid(), 9)
    """
    assert python(program, tmp_path).returncode == -9
    result = sl.trace.explain(tmp_path)
    assert result.tasks[0]["name"] == "tick"
    assert result.tasks[0]["count"] >= 1000
    assert "truncated" in result.notes[0]


def test_a_run_outlives_a_full_disk(tmp_path):
    program = """import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
with sl.Runtime(2, 0, 0):
    print(sum(future.result() for future in [tick() for _ in range(20_000)]))"""
    done = python(program, tmp_path)
    assert (done.returncode, done.stdout) == (0, "20000\n")
    assert done.stderr.count("TraceWarning") == 1
    assert 0 < len(sl.trace.load(tmp_path).tasks) < 20_000


@pytest.mark.thorough
@pytest.mark.parametrize("call", ["tick()", "touch(np.zeros(2))", "with sl.region(str(k)): pass"])
def test_memory_does_not_grow_with_the_trace(tmp_path, call):
    program = f"""import resource
touch = sl.task(lambda x: None, modes={{0: sl.InOut}})
with sl.Runtime(2, 0, 0):
    for count in (300_000, 900_000):
        for k in range(count // {10 if "region" in call else 1}):
            {call}
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)"""
    early, late = map(int, python(program, tmp_path).stdout.split())
    assert late - early < 40
