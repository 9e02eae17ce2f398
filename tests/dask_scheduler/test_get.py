import gc
import json
import operator
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from outside import module
from support import PATIENCE_S, Gate, call, fail, random_array, run_python

import starloom as sl

dask = module("dask")
get = module("starloom.dask").get
scheduler = module("starloom.dask.scheduler")
da = module("dask.array")
diagnostics = module("dask.diagnostics")
Callback = module("dask.callbacks").Callback


@pytest.fixture(params=["ordered", "depth first", "watched"])
def each_way(request, monkeypatch):
    if request.param == "depth first":
        monkeypatch.setattr(scheduler, "_ALWAYS_ORDERED", 0)
    with Callback() if request.param == "watched" else dask.config.set():
        yield


def pack(*values):
    return hash(repr(values)) % 1000


def random_graph(rng):
    graph = {"data": 7, 3: [1, 2], "pair": (1, "two")}

    def argument(depth):
        key, roll = rng.choice(list(graph)), rng.random()
        if roll < 0.6 or depth > 2:
            return key
        if roll < 0.8:
            return rng.choice([3, 3.0, 4, "text", None, True, (), ("no", "key"), ("a", [1])])
        inner = [argument(depth + 1) for _ in range(rng.randrange(12 if depth == 0 else 3))]
        return inner if roll < 0.9 else (pack, *inner)

    for i in range(40):
        node = (pack, *(argument(0) for _ in range(rng.randrange(4))))
        if rng.random() < 0.2:
            node = rng.choice([rng.choice(list(graph)), [argument(1), argument(1)]])
        graph[rng.choice([f"x{i}", ("y", i), (f"z-{i}", 0, 1)])] = node
    return graph


def test_random_graphs_give_what_dask_gives(each_way, rt):
    for seed in range(15):
        rng = random.Random(seed)
        graph = random_graph(rng)
        keys = [rng.sample(list(graph), 5), [[], ["data"]], list(graph)[-1]]
        assert get(graph, keys) == dask.get(graph, keys, callbacks=[])


def test_arrays_bags_and_delayed_values(each_way):
    a = random_array(150, 150)
    x = da.from_array(a, chunks=50)
    bag = module("dask.bag").from_sequence(range(100), npartitions=5).map(lambda n: n % 3)
    product, counts, later = dask.compute(
        (x.T @ x - x.mean(axis=0))[::2],
        bag.frequencies(),
        dask.delayed(divmod)(dask.delayed(pow)(2, 5), 5),
        scheduler=get,
        num_workers=2,
    )
    np.testing.assert_allclose(product, (a.T @ a - a.mean(axis=0))[::2], atol=1e-10)
    assert (dict(counts), later) == ({0: 34, 1: 33, 2: 33}, (6, 2))


@pytest.mark.thorough
def test_dataframes(each_way):
    pandas = module("pandas")
    frame = pandas.DataFrame({"key": np.arange(20_000) % 7, "value": random_array(20_000)})
    means = module("dask.dataframe").from_pandas(frame, npartitions=4).groupby("key").mean()
    pandas.testing.assert_frame_equal(means.compute(scheduler=get), frame.groupby("key").mean())


@pytest.mark.thorough
def test_shuffles_and_persisted_collections(tmp_path):
    pandas, frames = module("pandas"), module("dask.dataframe")
    frame = pandas.DataFrame({"key": np.arange(300) * 7 % 300, "value": random_array(300)})
    bag = module("dask.bag").range(90, npartitions=3)
    stored = np.zeros((6, 6))
    with dask.config.set(scheduler=get, temporary_directory=str(tmp_path)):
        indexed = frames.from_pandas(frame, npartitions=3).set_index("key").persist().compute()
        groups = bag.groupby(lambda n: n % 2).starmap(lambda k, ns: (k, sum(ns))).compute()
        da.store(da.eye(6, chunks=2).persist(), stored)
    pandas.testing.assert_frame_equal(indexed, frame.set_index("key").sort_index())
    assert dict(groups) == {0: 1980, 1: 2025}
    assert (stored == np.eye(6)).all()


def test_tasks_see_the_callers_context():
    graph = dict.fromkeys("ab", (np.divide, 1.0, 0.0))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        get(graph, ["a", "b"])


def test_threads_compute_at_once(anywhere):
    def check(seed):
        graph = random_graph(random.Random(seed))
        keys = list(graph)
        return get(graph, keys, num_workers=2, callbacks=[]) == dask.get(graph, keys, callbacks=[])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(12)))
    assert gc.isenabled()


def test_planning_does_not_undo_another_threads_resuming_of_the_collector(monkeypatch):
    monkeypatch.setattr(gc, "isenabled", lambda: False)
    try:
        get({"a": (abs, -1)}, "a")
        monkeypatch.undo()
        assert gc.isenabled()
    finally:
        gc.enable()


def test_values_pass_as_they_are():
    array = np.zeros(100_000)
    graph = {"a": (lambda: array,), "view": (np.transpose, "a"), "fill": (np.copyto, "a", 1.0)}
    view, _ = get(graph, ["view", "fill"])
    assert view.base is array
    assert array.all()


def test_no_step_of_a_wide_graph_runs_on_the_thread_that_submits_it():
    """However short the earlier ones were, it might wait for a later one."""
    graph = {("who", i): (threading.get_ident,) for i in range(1500)}
    assert threading.get_ident() not in get(graph, list(graph))


def test_workers_run_side_by_side_and_are_as_many_as_asked():
    barrier = threading.Barrier(3, timeout=PATIENCE_S)

    def meet():
        barrier.wait()
        return threading.get_ident()

    graph = {("meet", i): (meet,) for i in range(9)}
    assert len(set(get(graph, list(graph), num_workers=3))) == 3
    with dask.config.set(num_workers=3):
        assert len(set(get(graph, list(graph)))) == 3


def test_a_chain_runs_on_the_calling_thread():
    assert get({"a": (threading.get_ident,), "b": (int, "a")}, "b") == threading.get_ident()


@pytest.mark.parametrize("chunks", [40, 800], ids=["ordered", "switches to ordered"])
@pytest.mark.parametrize(("policy", "most_alive"), [("ws", 20), ("auto", 200)])
def test_results_are_freed_in_dasks_order(chunks, policy, most_alive):
    """Depth first, the first sum would keep every chunk alive for the second."""
    alive, most = weakref.WeakValueDictionary(), []

    def load(i):
        alive[i] = chunk = np.empty(50_000)
        most.append(len(alive))
        return chunk

    graph = {("load", i): (load, i) for i in range(chunks)}
    for name in ("first", "second"):
        graph |= {(name, i): (len, ("load", i)) for i in range(chunks)}
        graph[name] = (sum, [(name, i) for i in range(chunks)])
    # Under `auto`, loads may overtake consumers that wait in the serial queue, up to 64 MiB.
    with sl.Runtime(2, 0, 0, scheduler=policy):
        assert get(graph, ["first", "second"]) == (50_000 * chunks,) * 2
    assert max(most) <= most_alive
    assert not alive


def test_a_large_graph_of_tiny_tasks_is_not_ordered(monkeypatch):
    monkeypatch.setattr(scheduler, "order", None)
    monkeypatch.setattr(scheduler, "_QUICK_S", PATIENCE_S)
    graph = {("n", i): (operator.add, ("n", i - 1), 1) for i in range(1, 5000)}
    assert get({**graph, ("n", 0): 0, "other": (int,)}, [("n", 4999), "other"]) == (4999, 0)


@pytest.mark.parametrize("error", [ValueError("read-only"), SystemExit(3), StopIteration()])
def test_a_failure_arrives_untouched_and_stops_the_rest(each_way, anywhere, error):
    ran = []

    def broken():
        raise error

    def slow(i):
        time.sleep(0.005)
        ran.append(i)

    graph = {"a": (broken,), ("slow", 0): (slow, 0)}
    graph |= {("slow", i): (slow, ("slow", i - 1)) for i in range(1, 400)}
    with pytest.raises(type(error)) as caught:
        get(graph, ["a", ("slow", 399)], num_workers=2)
    count = len(ran)
    assert caught.value is error
    assert not hasattr(error, "__notes__")
    anywhere()  # it is not raised again
    assert len(ran) == count < 400


def test_nothing_runs_after_a_failure_has_been_raised(each_way, rt):
    running = set()

    def work(i, broken, *_):
        running.add(i)
        time.sleep(0.001)
        running.remove(i)
        return 1 / (i != broken)

    for seed in range(10):
        rng = random.Random(seed)
        broken, keys, graph = rng.randrange(45), [], {}
        for i in range(45):
            inputs = rng.sample(keys, min(i, rng.choice([0, 1, 2, 40])))
            keys.append(("work", i))
            graph[keys[-1]] = (work, i, broken, *inputs)
        with pytest.raises(ZeroDivisionError):
            get({**graph, "all": (len, keys)}, "all")
        assert not running
        stats = rt.stats()
        rt.wait()
        assert rt.stats().tasks_by_device == stats.tasks_by_device


@pytest.mark.parametrize("hook", ["start", "start_state", "pretask", "posttask"])
def test_a_callback_that_raises_fails_the_graph(hook):
    def broken(*_):
        raise LookupError(hook)

    with Callback(**{hook: broken}), pytest.raises(LookupError, match=hook):
        get({"a": (abs, 1), "b": (abs, 2)}, ["a", "b"])


def test_bad_graphs_are_refused(each_way):
    spec = module("dask._task_spec")
    with pytest.raises(RuntimeError, match="Cycle detected"):
        get({"a": (abs, "b"), "b": (abs, "a")}, "a")
    with pytest.raises(ValueError, match="Missing dependency b"):
        get({"a": spec.Task("a", abs, spec.TaskRef("b"))}, "a")
    with pytest.raises(KeyError, match="b"):
        get({"a": 1}, "b")
    assert get({}, []) == ()


def test_it_shares_the_open_runtime_without_waiting_for_other_tasks():
    graph = {"a": (abs, -1), "b": (abs, -2), "unused": (abs, None)}
    with sl.Runtime(2, 0, 0) as rt:
        failed = fail()
        with Gate():
            assert get(graph, ["a", "b"]) == (1, 2)
        assert isinstance(failed.exception(), ValueError)
    assert rt.stats().tasks_by_device == {"cpu": 4}


def test_a_task_may_compute_and_only_the_outer_graph_is_watched():
    seen = []
    inner = dask.delayed(lambda n: int(da.ones(n, chunks=2).sum().compute()), name="inner")
    calls = [inner(n) for n in (4, 6, 8)]
    with dask.config.set(scheduler=get), Callback(pretask=lambda key, *_: seen.append(key)):
        assert dask.compute(*calls, num_workers=2) == (4, 6, 8)
    assert {call.key for call in calls} <= set(seen)
    assert not any("sum" in str(key) for key in seen)


def test_graphs_nest_in_graphs_and_tasks(rt):
    def inner(n):
        return sum(get({"a": (abs, n), "b": (abs, n)}, ["a", "b"]))

    assert get({"a": (inner, -1), "b": (inner, -2)}, ["a", "b"]) == (2, 4)
    assert call(inner, -3).result() == 6


def test_callbacks_see_a_consistent_state():
    x = da.ones(40, chunks=4)
    graph = dict((x + x[::-1]).sum().dask)
    key = next(key for key in graph if "aggregate" in key[0])
    events, totals = [], set()

    def before(key, _, state):
        assert key in state["running"]
        assert key not in state["ready"]
        assert state["dependencies"][key] <= state["cache"].keys()
        totals.add(sum(len(state[part]) for part in ("waiting", "ready", "running", "finished")))

    with Callback(
        start=lambda _: events.append("start"),
        start_state=lambda *_: events.append("state"),
        pretask=before,
        posttask=lambda key, *_: events.append(key),
        finish=lambda _, state, failed: events.append((dict(state["cache"]), failed)),
    ):
        assert get(graph, key, num_workers=2) == 80
        assert events[:2] + events[-1:] == ["start", "state", ({key: 80}, False)]
        assert sorted(events[2:-1]) == sorted(graph)
        assert totals == {len(graph)}
        with pytest.raises(ZeroDivisionError):
            get({"a": (divmod, 1, 0)}, "a")
        assert events[-1] == ({}, True)


def test_a_callback_may_change_the_graph_and_a_cache_supplies_values():
    graph = {"a": (abs, "given"), "b": (abs, -2)}
    cache = {"given": -5, "a": "stale"}
    with Callback(start=lambda graph: graph.update(b=9)):
        assert get(graph, ["a", "b"], cache=cache) == (5, 9)
    assert cache == {"a": 5, "b": 9}


def test_the_progress_bar_and_profiler(capsys):
    with diagnostics.ProgressBar(dt=0.01), diagnostics.Profiler() as profiler:
        assert da.ones(8, chunks=2).sum().compute(scheduler=get) == 8
    assert "100% Completed" in capsys.readouterr().out
    assert len(profiler.results) >= 5


@pytest.mark.thorough
def test_the_cache_and_its_profiler_and_the_resource_profiler():
    module("cachey")
    module("psutil")
    loads = []

    def load(i):
        loads.append(i)
        time.sleep(0.02)
        return i

    graph = {("load", i): (load, i) for i in range(4)}
    graph["sum"] = (sum, list(graph))
    with module("dask.cache").Cache(1e6):
        with diagnostics.CacheProfiler() as held:
            assert get(graph, "sum") == 6
        assert get({**graph, "more": (max, "sum", ("load", 3))}, "more") == 6
    assert sorted(loads) == [0, 1, 2, 3]
    assert {entry.key for entry in held.results} == set(graph)

    done = run_python("""
        from dask.diagnostics import ResourceProfiler
        from starloom.dask import get
        with ResourceProfiler(dt=0.01) as used:
            while not used.results:
                get({"a": (time.sleep, 0.1), "b": (time.sleep, 0.1)}, ["a", "b"])
                used._stop_collect()
        print(used.results[0].mem > 0)
    """)
    assert done.stdout == "True\n"


@pytest.mark.thorough
def test_explain_shows_dasks_names(tmp_path):
    with sl.Runtime(2, 0, 0, trace=tmp_path):
        da.arange(40, chunks=4).sum(split_every=4).compute(scheduler=get, optimize_graph=False)
        get({"n" * 500: (abs, 1), "-": (round, 1)}, ["n" * 500, "-"])
    done = run_python(f"""
        sys.argv = ["starloom", "explain", "--json", {str(tmp_path)!r}]
        from starloom.cli import main
        main()
    """)
    report = json.dumps(json.loads(done.stdout))
    for name in ("arange", "sum-partial", "sum-aggregate", "n" * 80, "round"):
        assert f'"{name}"' in report


@pytest.mark.thorough
def test_traces_name_tasks_by_key_and_keep_their_dependencies(tmp_path):
    graph = {f"load_{i}": (np.ones, 5000) for i in range(3)}
    graph |= {("sum-partial-0f3a9c1e77", i): (np.sum, f"load_{i}") for i in range(3)}
    graph[17] = (max, [("sum-partial-0f3a9c1e77", i) for i in range(3)])
    graph |= dask.delayed(abs)(dask.delayed(-1, name="given")).dask
    with sl.Runtime(2, 0, 0, trace=tmp_path):
        assert get(graph, list(graph))[6] == 5000
    trace = sl.trace.load(tmp_path)
    names = sorted(trace.tasks["name"].to_pylist())
    assert names == ["abs"] + ["load"] * 3 + ["max"] + ["sum-partial"] * 3
    assert len(trace.dependencies) == 6


def test_functions_under_one_name_are_modelled_apart_and_never_stored():
    graph = {("f", 0): (abs, 1), ("f", 1): (lambda: 1,), ("f", 2): (abs, 2)}
    with sl.Runtime(2, 0, 0) as rt:
        get(graph, list(graph))
    keys = {entry.key for entry in rt._run.costs.entries.values()}
    assert [key.task for key in keys] == ["f", "f"]
    assert all(not rt._run.costs.store.load(key).entries for key in keys)


def test_endless_names_make_few_tasks(rt):
    graph = {f"name{i}x": (abs, i) for i in range(600)}
    assert get(graph, list(graph)) == tuple(range(600))
    assert len(rt._run.costs.entries) <= 257


@pytest.mark.thorough
@pytest.mark.parametrize("opening", ["", "sl.Runtime(2, 0, 0).open()"])
def test_ctrl_c_stops_a_graph(opening):
    done = run_python(f"""
        import signal, starloom.dask
        {opening}
        ran = []
        def work(i):
            ran.append(i)
            if len(ran) == 5:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.02)
        graph = {{("work", i): (work, i) for i in range(1000)}}
        try:
            starloom.dask.get(graph, list(graph), num_workers=2)
        except KeyboardInterrupt:
            print(len(ran) < 500, starloom.dask.get({{"a": (int,), "b": (int,)}}, ["a", "b"]))
    """)
    assert (done.stdout, done.stderr) == ("True (0, 0)\n", "")


def test_no_callback_follows_finish_after_ctrl_c(rt, monkeypatch):
    events, started, release = [], threading.Event(), threading.Event()

    def slow():
        started.set()
        release.wait(PATIENCE_S)

    def interrupted(*_):
        started.wait(PATIENCE_S)
        raise KeyboardInterrupt

    monkeypatch.setattr(scheduler._Driver, "_wait", interrupted)
    watcher = Callback(
        posttask=lambda *_: events.append("task"), finish=lambda *_: events.append("end")
    )
    with watcher, pytest.raises(KeyboardInterrupt):
        get({"a": (slow,), "b": (str, "a")}, "b")
    release.set()
    rt.wait()
    assert events == ["end"]
