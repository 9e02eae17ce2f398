import asyncio
import concurrent.futures as cf
import contextvars
import ctypes
import threading
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from device_tasks import bump, counting, require, runtime_with
from outside import module
from support import PATIENCE_S, Gate, add, call, eventually, fail, run_python, total

import starloom as sl
from starloom.runtime.options import SCHEDULERS


@pytest.fixture(params=["starloom", "small window", "standard library"])
def pool(request):
    """Two workers. The standard library's executor shows that these tests ask what it promises."""
    if request.param == "standard library":
        with cf.ThreadPoolExecutor(2) as executor:
            yield executor
    else:
        window = {"window": 4} if request.param == "small window" else {}
        with sl.Runtime(2, 0, 0, **window) as rt, rt.executor() as executor:
            yield executor


@contextmanager
def occupied(pool):
    started, release = threading.Barrier(3, timeout=PATIENCE_S), threading.Event()
    running = [pool.submit(lambda: (started.wait(), release.wait(PATIENCE_S))) for _ in range(2)]
    started.wait()
    try:
        yield running
    finally:
        release.set()


def test_arguments_and_results_pass_as_they_are(pool):
    array, items = np.zeros(3), []
    assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
    assert pool.submit(np.add, array, 1, out=array).result() is array
    pool.submit(lambda into: into.append(array), items).result()
    assert items[0] is array


@pytest.mark.parametrize("error", [ValueError("planted"), SystemExit(), KeyboardInterrupt()])
def test_an_exception_stays_in_its_future(pool, error):
    def broken():
        raise error

    pool.submit(broken)  # nobody looks, and nothing raises
    assert pool.submit(broken).exception() is error
    assert isinstance(pool.submit(None).exception(), TypeError)


def test_map_keeps_order_and_raises_in_place(pool):
    assert list(pool.map(pow, range(300), [2] * 300, chunksize=7)) == [n * n for n in range(300)]
    results = pool.map(divmod, [1, 1], [1, 0])
    assert next(results) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_times_out_and_cancels_the_rest(pool):
    ran = []
    with occupied(pool), pytest.raises(TimeoutError):
        next(pool.map(ran.append, range(50), timeout=0.01))
    pool.shutdown()
    assert not ran


def test_wait_and_as_completed(pool):
    release = threading.Event()
    slow, broken = pool.submit(release.wait, PATIENCE_S), pool.submit(divmod, 1, 0)
    for condition in (cf.FIRST_COMPLETED, cf.FIRST_EXCEPTION):
        assert cf.wait([slow, broken], PATIENCE_S, condition) == ({broken}, {slow})
    completed = cf.as_completed([slow, broken], PATIENCE_S)
    assert next(completed) is broken
    release.set()
    assert list(completed) == [slow]


def test_only_a_call_that_has_not_started_can_be_cancelled(pool):
    ran, called_back = [], []
    with occupied(pool) as running:
        waiting = pool.submit(ran.append, 1)
        waiting.add_done_callback(called_back.append)
        assert (running[0].running(), running[0].cancel()) == (True, False)
        assert (waiting.running(), waiting.cancel()) == (False, True)
    assert cf.wait([waiting], PATIENCE_S).done == {waiting}
    pool.shutdown()
    assert (ran, called_back) == ([], [waiting])


@pytest.mark.parametrize("cancel", [False, True])
def test_shutdown(pool, cancel):
    with occupied(pool) as running:
        waiting = [pool.submit(int) for _ in range(20)]
        pool.shutdown(wait=False, cancel_futures=cancel)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)
    pool.shutdown()
    assert all(future.done() and not future.cancelled() for future in running)
    assert all(future.done() and future.cancelled() == cancel for future in waiting)


def test_calls_and_callbacks_may_submit(pool):
    assert pool.submit(lambda: pool.submit(abs, -1).result(PATIENCE_S)).result() == 1
    later = []
    pool.submit(int).add_done_callback(lambda _: later.append(pool.submit(abs, -2)))
    assert eventually(lambda: later)
    assert later[0].result() == 2
    assert isinstance(pool.submit(pool.shutdown).exception(), RuntimeError)


def test_arguments_are_dropped_once_a_call_ends(pool):
    array = np.zeros(3)
    reference, future = weakref.ref(array), pool.submit(len, array)
    del array
    assert future.result() == 3
    assert eventually(lambda: reference() is None)


def test_it_serves_asyncio(pool):
    async def main():
        run = partial(asyncio.get_running_loop().run_in_executor, pool)
        ran = []
        with occupied(pool), pytest.raises(TimeoutError):
            await asyncio.wait_for(run(ran.append, 1), 0.01)
        with pytest.raises(ZeroDivisionError):
            await run(divmod, 1, 0)
        return ran, await asyncio.gather(*(run(abs, -n) for n in range(5)))

    assert asyncio.run(main()) == ([], [0, 1, 2, 3, 4])


def test_closing_the_runtime_finishes_the_queue_and_then_refuses():
    variable = contextvars.ContextVar("variable")
    with sl.Runtime(2, 0, 0, window=4) as rt:
        pool, futures = rt.executor(), []
        with occupied(pool):
            for n in range(200):
                variable.set(n)
                futures.append(pool.submit(variable.get))
    assert [future.result(0) for future in futures] == list(range(200))
    for late in (partial(pool.submit, int), rt.executor, sl.Runtime().executor):
        with pytest.raises(RuntimeError, match="runtime"):
            late()
    pool.shutdown()


def test_shutdown_leaves_the_runtime_and_other_executors_alone(rt):
    with Gate(), rt.executor() as pool:
        pool.submit(int)
    assert rt.executor().submit(abs, -1).result() == 1


def test_a_task_keeps_its_modes(rt):
    x = np.zeros(2)
    with rt.executor() as pool:
        with Gate(x):
            pool.submit(add, x, 1)
            pool.submit(partial(add, x, value=2))
            summed, unwanted = pool.submit(total, x), pool.submit(total, x)
            assert unwanted.cancel()
        assert summed.result() == 6
        assert cf.wait([unwanted], PATIENCE_S).done == {unwanted}
        assert isinstance(pool.submit(add).exception(), TypeError)
        pool.submit(fail)
    rt.wait()


def test_cancelled_calls_are_done_while_every_worker_is_busy():
    with sl.Runtime(2, 0, 0, window=8) as rt, occupied(pool := rt.executor()):
        futures = [pool.submit(int) for _ in range(10)] + [pool.submit(call, int)]
        assert all(future.cancel() for future in futures[::2])
        assert not cf.wait(futures[::2], 0).not_done
        pool.shutdown(wait=False, cancel_futures=True)
        assert not cf.wait(futures, 0).not_done


@pytest.mark.parametrize(
    "options",
    [{"check": True}, {"window": 4}, *({"scheduler": name} for name in SCHEDULERS)],
    ids=str,
)
def test_wait_alone_sees_every_kind_of_future_end(options):
    x, bad = np.zeros(2), np.zeros(2)
    native = sl.task(sl.native(ctypes.CDLL(None).abs, "int (int x)"))
    with sl.Runtime(2, 0, 0, **options) as rt:
        pool, release = rt.executor(), threading.Event()
        if "dmda" not in options.get("scheduler", ""):  # by definition, it moves no queued task
            assert eventually(pool.submit(release.wait, PATIENCE_S).running)
        calls = [(abs, -1), (add, x, 1), (native, -1), (fail, bad), (total, bad), (add,)]
        futures = [pool.submit(*call) for call in calls * 3]
        assert not cf.wait(futures, PATIENCE_S / 2).not_done
        release.set()


def test_wait_alone_sees_a_devices_tasks_end():
    require("opencl")
    x = counting(2)
    with runtime_with("opencl") as rt, Gate():
        pool = rt.executor()
        futures = [pool.submit(bump.options(on=on), x) for on in ["opencl", None] * 100]
        assert not cf.wait(futures, PATIENCE_S).not_done
    assert x[0] == 200


def test_a_callback_may_wait_for_a_task(rt):
    pool, results = rt.executor(), []
    with Gate(x := np.ones(2)):
        first = pool.submit(add, x, 1)
        first.add_done_callback(lambda _: results.append(pool.submit(total, x).result(PATIENCE_S)))
    assert eventually(lambda: results == [4])


def test_calls_are_traced_by_name(tmp_path):
    with sl.Runtime(2, 0, 0, trace=tmp_path) as rt, rt.executor() as pool:
        pool.submit(partial(sorted, reverse=True), [1])
    assert sl.trace.load(tmp_path).tasks["name"].to_pylist() == ["sorted"]


def test_a_simulation_has_no_executor():
    with (
        sl.Runtime(simulate=sl.Machine(cpus=2)) as rt,
        pytest.raises(RuntimeError, match="simulation"),
    ):
        rt.executor()


def test_ctrl_c_cancels_what_has_not_started():
    done = run_python("""
        import concurrent.futures as cf, signal
        try:
            with sl.Runtime(2, 0, 0, window=40) as rt:
                pool = rt.executor()
                futures = [pool.submit(time.sleep, 0.05) for _ in range(400)]
                os.kill(os.getpid(), signal.SIGINT)
                rt.wait()
        except KeyboardInterrupt:
            print(len(cf.wait(futures, 0).done), sum(f.cancelled() for f in futures) > 200)
        pool.shutdown()
    """)
    assert (done.stdout, done.stderr) == ("400 True\n", "")


@pytest.mark.thorough
def test_a_runtime_stays_open_across_notebook_cells(tmp_path, monkeypatch):
    module("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = run_python("""
        from IPython.core.interactiveshell import InteractiveShell
        cell = InteractiveShell.instance().run_cell
        cell("import numpy as np, starloom as sl; rt = sl.Runtime().open(); x = np.ones(1)")
        cell("@sl.task\\ndef step(x: sl.InOut): x += 1\\nstep(x);")
        cell("@sl.task\\ndef step(x: sl.InOut, by): x *= by\\nstep(x, 5);")
        assert not cell("@sl.task\\ndef step(x): 1 / 0\\nstep(x); rt.wait()").success
        cell("@sl.task\\ndef step(x): return x[0]\\nprint('is', await step(x))").raise_error()
    """)
    assert done.stdout.endswith("is 10.0\n")


def test_a_redefined_task_runs_its_new_body_and_has_a_new_model(rt):
    x, cells = np.ones(2), {"sl": sl}

    def define(source):
        exec(f"@sl.task\ndef step{source}", cells)
        return cells.pop("step")

    with Gate(x):
        define("(x: sl.InOut): x += 1")(x)  # still pending when its task has gone
        define("(x: sl.InOut): x *= 5")(x)
        assert rt.predict(last := define("(x): return x.sum()"), x) is None
    assert last(x).result() == 20
    assert rt.predict(define("(x): return x.max()"), x) is None


def test_no_call_runs_on_the_thread_that_submits_it(pool):
    """However short the earlier ones were, it might wait for that thread."""
    futures = [pool.submit(threading.get_ident) for _ in range(2000)]
    assert threading.get_ident() not in {future.result() for future in futures}
