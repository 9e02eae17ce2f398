"""Memory follows the job: after failures, and when producers are submitted before consumers."""

import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE_S, fail, fill, run_python, total

import starloom as sl
from starloom.runtime.options import SCHEDULERS

COUNT = 48


def counted_blocks():
    class Blocks:
        """Makes large results whose pages are never touched, and counts those that are alive."""

        submitted = threading.Event()
        made, peak = [], 0

        @classmethod
        def make(cls, inputs):
            assert cls.submitted.wait(PATIENCE_S)
            block = np.empty(5 << 20)
            block[0] = sum(other[0] for other in inputs) if inputs else 1
            cls.made.append(weakref.ref(block))
            cls.peak = max(cls.peak, sum(made() is not None for made in list(cls.made)))
            return block

    return Blocks


def tasks_on(blocks):
    make = sl.opaque(blocks.make)  # or else its list would put the tasks in program order
    produce = sl.task(lambda: make(()), name="produce")
    combine = sl.task(lambda *inputs: make(inputs), name="combine")
    return lambda: [produce() for _ in range(COUNT)], combine


@sl.task
def consume(*blocks):
    time.sleep(0.001)
    return sum(block[0] for block in blocks)


def pairs(produce, combine):
    return [consume(block) for block in produce()]


def stages(produce, combine):
    return list(map(consume, list(map(combine, list(map(combine, produce()))))))


def two_producers(produce, combine):
    return list(map(consume, produce(), produce()[::-1]))


def tree(produce, combine):
    level = produce()
    while len(level) > 3:
        level = list(map(combine, level[::2], level[1::2]))
    return [consume(*level)]


class Alternating:
    def place(self, task, workers):
        return workers[task.id % len(workers)]


@pytest.mark.parametrize("scheduler", [*SCHEDULERS, Alternating()], ids=[*SCHEDULERS, "python"])
@pytest.mark.parametrize("program", [pairs, stages, two_producers, tree])
def test_results_do_not_pile_up_when_all_producers_come_first(program, scheduler):
    blocks = counted_blocks()
    with sl.Runtime(2, 0, 0, scheduler=scheduler):
        futures = program(*tasks_on(blocks))
        blocks.submitted.set()
        found = sum(future.result(PATIENCE_S) for future in futures)
    assert found == COUNT * (2 if program is two_producers else 1)
    assert blocks.peak <= 16


def test_producers_for_one_consumer_still_run_side_by_side(rt):
    together = threading.Barrier(2)

    @sl.task
    def produce():
        together.wait(PATIENCE_S)
        return np.zeros(5 << 20)

    assert consume(*[produce() for _ in range(COUNT)]).result(PATIENCE_S) == 0


def test_producers_go_on_while_their_consumers_wait_for_the_program(rt):
    submitted, x = threading.Event(), np.zeros(1)
    produce = sl.task(lambda: submitted.wait(PATIENCE_S) and np.zeros(5 << 20))
    with rt.acquire(x):
        made = [produce() for _ in range(4 * COUNT)]
        for block in made:
            consume(block, x)
        last = produce.options(after=made)()
        submitted.set()
        assert last.exception(PATIENCE_S) is None


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
@pytest.mark.measures_memory
@pytest.mark.parametrize(
    "call",
    ["step(a[:i], a[i : i + 1])", "step(None, a[i:])", "step(None, m[:, i - 1 : i + 2000])"],
    ids=["prefixes", "suffixes", "sliding columns"],
)
def test_skipped_tasks_on_overlapping_views_take_little_memory(call):
    done = run_python(f"""
        @sl.task
        def step(source, target: sl.InOut):
            pass

        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        a, m = np.zeros(6000), np.zeros((4, 8000))
        with sl.Runtime(2, 0, 0):
            fail([a[:2], m[:, 0]]).exception()
            before = peak()
            for i in range(1, len(a)):
                last = {call}
            assert isinstance(last.exception(), sl.DependencyError)
            print(peak() - before)
    """)
    assert int(done.stdout) < 40 << 10  # kB; links between all the views would take over 200 MB


def test_a_view_of_millions_of_pieces_is_repaired_exactly(rt):
    a = np.zeros((1 << 21, 3), np.int8)
    fail(a).exception()
    fill(a[:, 0], 1)
    fill(a[1:, 2], 1)
    assert total(a[:, 0]).result() == len(a)
    assert total(a[1:, ::2]).result() == 2 * len(a) - 2
    assert isinstance(total(a[:, ::2]).exception(), sl.DependencyError)


def test_a_skipped_task_names_the_latest_failure_on_its_data(rt):
    @sl.task
    def fail_to_fill(x: sl.Out, error):
        raise error

    a, first, second = np.zeros(4), KeyError(), OSError()
    fail_to_fill(a, first).exception()
    fail_to_fill(a[2:], second).exception()
    assert total(a[:1]).exception().__cause__ is first
    assert total(a[3:]).exception().__cause__ is second
