import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE_S, Gate, add, call, fill, stays_pending, total

import starloom as sl


def test_wait_on_one_array_leaves_other_tasks_running(rt):
    a = np.zeros((2, 2))
    with Gate(a[:, 0]) as gate:
        add(a[:, 1], 1)
        reader = call(lambda _: time.sleep(0.02), a[:, 1])
        rt.wait(a[:, 1])
        assert reader.done()
        assert not gate.future.done()
        assert list(a[:, 1]) == [1, 1]


def test_acquire_acts_like_a_task_with_its_mode(rt):
    x = np.zeros(2)
    add(x, 1)
    with rt.acquire(x, sl.In) as array:
        assert not array.flags.writeable
        assert total(x).result(PATIENCE_S) == 2
        assert stays_pending(add(x, 1))
    with rt.acquire(x, sl.InOut) as array:
        later = total(x)
        assert stays_pending(later)
        array *= 10
    assert later.result() == 40


@pytest.mark.parametrize(
    "wait",
    [
        lambda rt, y, future: future.result(),
        lambda rt, y, future: future.result(timeout=60),
        lambda rt, y, future: rt.wait(y),
        lambda rt, y, future: rt.wait(),
        lambda rt, y, future: rt.drain(),
        lambda rt, y, future: rt.acquire(y, sl.In).__enter__(),
    ],
)
def test_waiting_on_what_your_own_acquire_blocks_raises(rt, wait):
    x, y = np.ones(1), np.zeros(1)
    with rt.acquire(x, sl.InOut):
        future = add(y, x)
        with pytest.raises(sl.DeadlockError, match="acquire"):
            wait(rt, y, future)
    assert total(y).result() == 1


def test_two_threads_that_acquire_in_opposite_orders_do_not_hang(rt):
    barrier = threading.Barrier(2)

    def hold_both(first, second):
        with rt.acquire(first, sl.InOut):
            barrier.wait(PATIENCE_S)
            try:
                with rt.acquire(second, sl.InOut):
                    return "held"
            except sl.DeadlockError:
                return "refused"

    x, y = np.zeros(1), np.zeros(1)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(hold_both, (x, y), (y, x))) == ["held", "refused"]


def test_another_threads_acquire_is_waited_for(rt):
    x = np.zeros(1)
    with ThreadPoolExecutor(1) as pool:
        with rt.acquire(x, sl.Out) as array:
            reader = pool.submit(lambda: total(x).result())
            assert stays_pending(reader)
            array[...] = 3
        assert reader.result() == 3


@pytest.mark.parametrize("method", ["wait", "drain", "close"])
def test_a_task_cannot_wait_for_its_own_runtime(rt, method):
    assert isinstance(call(getattr(rt, method)).exception(), sl.DeadlockError)
    assert call(int).result() == 0


@pytest.mark.parametrize(("cpus", "shares_data"), [(1, False), (2, True)])
def test_a_task_waiting_for_one_that_cannot_start_raises(cpus, shares_data):
    @sl.task
    def waiter(x: sl.InOut, later):
        return later[0].result()

    x, box = np.zeros(1), []
    with sl.Runtime(cpus):
        with Gate(x):
            stuck = waiter(x, sl.opaque(box))
            box.append(total(x) if shares_data else call.options(priority=-1)(int))
        assert isinstance(stuck.exception(), sl.DeadlockError)


def test_a_task_may_wait_for_one_that_can_finish(rt):
    with Gate() as gate:
        waiter = call(gate.future.result)
        assert stays_pending(waiter)
    assert waiter.result() is None


def test_a_task_called_inside_a_task_runs_inline():
    @sl.task
    def outer(x: sl.InOut):
        assert add(x, 1).done()
        with sl.Runtime(2) as nested:
            inner = call(threading.get_ident)
            nested.wait()
        return x.sum(), inner.result() == threading.get_ident()

    with sl.Runtime(1) as rt:
        assert outer(np.zeros(2)).result() == (2, True)
    assert rt.stats().tasks_by_device["cpu"] == 1


def test_several_threads_submit_to_one_runtime():
    shared, rows = np.zeros(1), np.zeros((4, 2))

    def program(row):
        for _ in range(3000):
            add(shared, 1)
            add(row, 1)
        rt.wait(row)
        return row.sum()

    with sl.Runtime(3, window=64) as rt, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(program, rows)) == [6000] * 4
    assert shared == 12000
    assert rt.stats().tasks_by_device["cpu"] == 24000


def test_a_thread_that_submits_while_the_runtime_closes_keeps_its_order():
    x, count = np.zeros(1), 20000
    double_or_add = sl.task(
        lambda x, k: x.__setitem__(0, (x[0] * 2 + k) % 1009), modes={0: sl.InOut}
    )
    thread = threading.Thread(target=lambda: [double_or_add(x, k) for k in range(count)])
    with sl.Runtime(2):
        thread.start()
        time.sleep(0.01)
    thread.join()
    expected = 0
    for k in range(count):
        expected = (expected * 2 + k) % 1009
    assert x == expected


def test_closing_does_not_block_a_thread_that_a_task_is_waiting_for():
    def through_a_thread():
        time.sleep(0.05)  # by now the block has ended
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: call(int, "7").result()).result()

    with sl.Runtime(2):
        future = call(through_a_thread)
    assert future.result() == 7


def test_threads_with_their_own_runtimes_stay_apart():
    barrier = threading.Barrier(3)

    def program(count):
        with sl.Runtime(1) as own:
            barrier.wait(PATIENCE_S)
            for _ in range(count):
                call(int)
            barrier.wait(PATIENCE_S)
        return own.stats().tasks_by_device["cpu"]

    with ThreadPoolExecutor(2) as pool:
        counts = pool.map(program, (3, 5))
        barrier.wait(PATIENCE_S)
        with pytest.raises(RuntimeError, match="several threads"):
            call(int)
        barrier.wait(PATIENCE_S)
        assert list(counts) == [3, 5]


def test_a_nested_runtime_follows_the_outer_ones_tasks(rt):
    x = np.zeros(1)
    fill.options(after=call(time.sleep, 0.02))(x, 1)
    with sl.Runtime(1):
        add(x, 1)
    assert total(x).result() == 2


def test_the_window_holds_the_submitter_back():
    done, lead = [], 0
    with sl.Runtime(1, window=10):
        for k in range(200):
            call(lambda: (time.sleep(0.0002), done.append(1)))
            lead = max(lead, k - len(done))
    assert lead <= 40  # a stall of the machine may widen it


def test_a_full_window_never_blocks_a_submitter_that_progress_needs():
    x = np.zeros(1)
    with sl.Runtime(1, window=8) as rt:
        with rt.acquire(x, sl.InOut):
            for _ in range(5000):
                add(x, 1)
        rt.wait()
        with Gate(x):
            for _ in range(60):
                add(x, 1)
    assert x == 5060


def test_stats():
    with sl.Runtime(2) as rt:
        time.sleep(0.01)
        start = time.monotonic()
        call(time.sleep, 0.02)
        rt.drain()
        elapsed = time.monotonic() - start
        time.sleep(0.01)
    stats = rt.stats()
    assert 0.02 <= stats.makespan_s <= elapsed
    assert (stats.tasks_by_device["cpu"], stats.bytes_moved, stats.messages_sent) == (1, 0, 0)


def test_a_runtime_opens_once_and_its_data_stays_readable():
    rt = sl.Runtime(1).open()
    fill(data := sl.empty(2), 4)
    rt.close()
    rt.close()
    with rt.acquire(data, sl.In) as array:
        assert list(array) == [4, 4]
    with pytest.raises(RuntimeError, match="only once"):
        rt.open()
