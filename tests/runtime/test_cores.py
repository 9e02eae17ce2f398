"""`threads=`, and the idle cores that tasks borrow. test_library_threads.py has each library."""

import pickle
import threading
import time

import numpy as np
import pytest
from support import PATIENCE_S, Gate, call
from threadpoolctl import ThreadpoolController

import starloom as sl
from starloom.replay.simulate import replay

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def four_blas_threads():
    with ThreadpoolController().limit(limits=4, user_api="blas"):
        yield


def threads(*_):
    return max(
        each["num_threads"] for each in ThreadpoolController().select(user_api="blas").info()
    )


@sl.task(threads=3)
def on_three():
    return threads()


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        np.ones(20_000).sum()


def with_a_helper(x, seconds):
    """It keeps a second thread busy, as a library would."""
    helper = threading.Thread(target=spin, args=(seconds,))
    helper.start()
    spin(seconds)
    helper.join()


def cores_in(folder):
    return sl.trace.load(folder).tasks["cores"].to_pylist()


def test_options_and_copies_keep_or_replace_the_number():
    forms = [on_three, on_three.options(priority=1), on_three.options(threads=2)]
    with sl.Runtime(4, 0, 0):
        assert [form().result() for form in forms] == [3, 3, 2]
        assert [pickle.loads(pickle.dumps(form))().result() for form in forms] == [3, 3, 2]
    with sl.Runtime(4, 0, 0, check=True):
        assert [form().result() for form in forms] == [3, 3, 2]


@pytest.mark.parametrize("scheduler", ["auto", "eager", "ws", "dmda"])
def test_reservations_never_exceed_the_cores(scheduler):
    held, sums, lock = [], [], threading.Lock()

    def hold(cores):
        with lock:
            held.append(cores)
            sums.append(sum(held))
        time.sleep(0.001)
        with lock:
            held.remove(cores)

    asked = np.random.default_rng(0).choice([1, 1, 1, 2, 3, 4, 99], 150)
    with sl.Runtime(4, 0, 0, scheduler=scheduler):
        for n in asked:
            call.options(threads=n)(sl.opaque(hold), min(n, 4))
    assert (len(sums), max(sums)) == (len(asked), 4)


def test_a_reservation_is_not_starved_by_later_tasks():
    order = []
    note = sl.opaque(lambda name: (order.append(name), time.sleep(0.001)))
    with sl.Runtime(3, 0, 0, scheduler="eager"):
        for name in range(60):
            call.options(threads=3 if name == 10 else 1)(note, name)
    assert order.index(10) <= 12


@pytest.mark.parametrize("asked", [(2, 1), (1, 2), (2, 2), (None, None), (None, 2)])
def test_a_task_may_wait_for_one_that_needs_its_cores(asked):
    started, event = threading.Event(), threading.Event()
    with sl.Runtime(2, 0, 0):
        first = call.options(threads=asked[0])(lambda: started.set() or event.wait(PATIENCE_S))
        assert started.wait(PATIENCE_S)
        call.options(threads=asked[1])(event.set)
        assert first.result()


def test_a_task_that_waits_for_a_future_gives_up_its_cores():
    started, submitted, later = threading.Event(), threading.Event(), []

    def wait_for_later():
        started.set()
        assert submitted.wait(PATIENCE_S)
        return later[0].result()

    with sl.Runtime(2, 0, 0):
        first = call.options(threads=2)(sl.opaque(wait_for_later))
        assert started.wait(PATIENCE_S)
        later.append(call.options(threads=2)(abs, -7))
        submitted.set()
        assert first.result() == 7


def test_a_chain_borrows_all_cores_and_gives_them_back():
    step = sl.task(lambda x: time.sleep(0.002) or threads(), modes={0: sl.InOut})
    with sl.Runtime(3, 0, 0):
        x = np.zeros(1)
        assert {future.result() for future in [step(x) for _ in range(2)]} == {3}
        assert call.options(threads=1)(threads).result() == 1


def test_a_kind_that_ignores_its_cores_gets_them_ever_more_seldom():
    step = sl.task(lambda: time.sleep(0.002) or threads(), cost=0.002)
    with sl.Runtime(3, 0, 0):
        counts = [step().result() for _ in range(20)]
    assert [index for index, count in enumerate(counts) if count == 3] == [0, 1, 4, 9, 18]


def test_a_loan_ends_when_another_task_needs_a_core():
    started, go_on = threading.Event(), threading.Event()

    def borrow():
        before = threads()
        started.set()
        assert go_on.wait(PATIENCE_S)
        return before, threads()

    with sl.Runtime(2, 0, 0):
        future = sl.task(borrow)()
        assert started.wait(PATIENCE_S)
        with Gate():
            go_on.set()
            assert future.result() == (2, 1)


@pytest.mark.parametrize("ignored_before", [False, True])
def test_no_task_starts_on_a_core_that_a_borrower_is_still_using(ignored_before):
    def overlaps():
        started = threading.Event()

        @sl.task
        def borrow(uses_them):
            if not uses_them:
                return time.sleep(0.005)
            started.set()
            with_a_helper(None, 0.15)
            return time.monotonic()

        with sl.Runtime(2, 0, 0):
            if ignored_before:
                borrow(False).result()
            future = borrow(True)
            assert started.wait(PATIENCE_S)
            time.sleep(0.03)
            return call(time.monotonic).result() < future.result() - 0.08

    # Where other programs keep the borrower's threads from running, its cores do look free.
    assert not all(overlaps() for _ in range(5))


def test_a_task_that_is_overdue_lets_others_start():
    started, event = threading.Event(), threading.Event()

    @sl.task
    def work(blocks):
        if not blocks:
            return with_a_helper(None, 0.03)
        started.set()
        until = time.monotonic() + PATIENCE_S
        while not event.is_set() and time.monotonic() < until:
            spin(0.001)
        return event.is_set()

    with sl.Runtime(2, 0, 0):
        work(False).result()
        future = work(True)
        assert started.wait(PATIENCE_S)
        call(event.set)
        assert future.result()


@pytest.mark.parametrize("busy", ["earlier thread", "later thread", "callback"])
def test_the_programs_own_threads_keep_no_loan_alive(busy):
    started, event = threading.Event(), threading.Event()

    def spin_until_set(*_):
        until = time.monotonic() + PATIENCE_S / 2
        while not event.is_set() and time.monotonic() < until:
            spin(0.001)
        return event.is_set()

    thread = threading.Thread(target=spin_until_set)
    if busy == "earlier thread":
        thread.start()
    with sl.Runtime(2, 0, 0):
        if busy == "callback":
            with Gate() as gate:
                gate.future.add_done_callback(spin_until_set)
            gate.future.result()
        future = sl.task(lambda: started.set() or spin_until_set())()
        assert started.wait(PATIENCE_S)
        if busy == "later thread":
            thread.start()
        call(event.set)
        assert future.result()


def test_what_must_not_vary_or_go_uncounted_borrows_nothing():
    with sl.Runtime(2, 0, 0):
        assert sl.task(threads, modes={0: sl.Reduce})(np.zeros(1)).result() == 1
    for options in ({"check": True}, {"counters": ["page-faults"]}):
        with sl.Runtime(2, 0, 0, **options):
            assert sl.task(threads)().result() == 1


def test_a_second_runtime_keeps_blas_to_one_thread():
    with sl.Runtime(2, 0, 0):
        with sl.Runtime(2, 0, 0):
            assert on_three().result() == 1
        assert on_three().result() == 2


def test_models_and_traces_count_the_cores_that_were_reserved_or_used(tmp_path):
    wide = sl.task(with_a_helper, modes={0: sl.InOut})
    sleepy = sl.task(lambda x: time.sleep(0.01), name="sleepy", modes={0: sl.InOut})
    x = np.zeros(1)
    with sl.Runtime(2, 0, 0, trace=tmp_path) as rt:
        for _ in range(2):
            wide(x, 0.03)
        sleepy(x)
        sleepy.options(threads=1)(x)
        sleepy.options(threads=2)(x)
    assert cores_in(tmp_path) == [2, 2, 1, 1, 2]
    assert rt.predict(wide, x, 0).source == "other cores"
    assert rt.predict(sleepy, x).source == "history"

    # The chain is simulated on the cores that it would borrow, and otherwise on one.
    def makespan(form):
        with sl.Runtime(simulate=sl.Machine.local(cpus=2)) as simulated:
            form(x, 0)
        return simulated.stats().makespan_s

    assert makespan(wide.options(threads=1)) == pytest.approx(2 * makespan(wide), rel=0.01)


@pytest.mark.parametrize("scheduler", ["auto", "eager", "dmda"])
def test_a_simulation_and_its_replay_reserve_cores(scheduler, tmp_path):
    step = sl.task(lambda: None, name="step", cost=1.0)
    with sl.Runtime(simulate=sl.Machine(4), scheduler=scheduler, trace=tmp_path) as rt:
        for n in (4, 2, 2, 9):
            step.options(threads=n)()
    assert rt.stats().makespan_s == pytest.approx(3, rel=0.01)
    assert cores_in(tmp_path) == [4, 2, 2, 4]
    assert replay(tmp_path).stats.makespan_s == pytest.approx(3, rel=0.01)
    assert not sl.trace.explain(tmp_path).findings  # since no core was idle
