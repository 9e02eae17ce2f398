"""`Runtime(counters=[...])`."""

import os
import time

import numpy as np
import pytest
from device_tasks import require, require_played_gpus, runtime_with
from doubles.page_faults import fault, require_perf
from support import call

import starloom as sl
from starloom.models import Store

few, many = sl.task(lambda: fault(100), name="few"), sl.task(lambda: fault(1000), name="many")


def by_name(rt):
    return {kind.task: counts for kind, counts in rt.counts().tasks.items()}


def test_each_task_gets_its_own_page_faults(tmp_path):
    require_perf()
    descriptors = len(os.listdir("/proc/self/fd"))
    with sl.Runtime(2, 0, 0, counters=["task-clock", "page-faults"], trace=tmp_path) as rt:
        for _ in range(20):
            few(), many()
            fault(500)  # the program's own
        call(time.sleep, 0.1)
        rt.drain()
        assert by_name(rt)["few"]["page-faults"].tasks == 20
    counts = by_name(rt)
    assert 0 < counts["call"]["task-clock"].total < 50e6
    assert rt.counts().missing == {}
    assert len(os.listdir("/proc/self/fd")) <= descriptors

    trace = sl.trace.load(tmp_path)
    names = dict(zip(*trace.tasks.select(["id", "name"]).to_pydict().values(), strict=True))
    rows = [row for row in trace.metrics.to_pylist() if row["name"] == "page-faults"]
    assert len(rows) == 41
    assert all((row["value"] >= 1000) == (names[row["task"]] == "many") for row in rows)
    for name, planted in (("few", 100), ("many", 1000)):
        faults = [row["value"] for row in rows if names[row["task"]] == name]
        # The median, since a task in which Python's own heap grows has real faults beyond those.
        assert planted <= min(faults) <= np.median(faults) < planted + 10
        assert counts[name]["page-faults"].mean == pytest.approx(np.mean(faults))
    assert {"page-faults", "task-clock"} <= set(trace.tracks["name"].to_pylist())


def test_a_block_counts_the_runtimes_tasks(rt):
    require_perf()
    many()
    with sl.counters.measure("page-faults") as c:
        for _ in range(10):
            many()
    assert 10_000 <= c.values["page-faults"] < 10_900


def test_what_cannot_be_counted_warns_and_is_never_zero():
    require_perf()
    names = ["page-faults", "cs:u", "dram__bytes_read.sum"]
    with (
        pytest.warns(RuntimeWarning, match="is not counted"),
        sl.Runtime(1, 0, 0, counters=names) as rt,
    ):
        few()
    assert list(by_name(rt)["few"]) == ["page-faults"]
    assert "no CUDA device" in rt.counts().missing["dram__bytes_read.sum"].why
    assert "kernel" in rt.counts().missing["cs:u"].why


def test_misuse(rt):
    with pytest.raises(ValueError, match="Did you mean 'page-faults'"):
        sl.Runtime(counters=["page-fault"]).open()
    with pytest.raises(RuntimeError, match="counters="):
        rt.counts()


READ, FFMA = "dram__bytes_read.sum", "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"
TWO_SETS = [READ, "sm__inst_executed.sum", FFMA]


@pytest.fixture
def gpu(monkeypatch):
    from doubles.fake_cupti import FakeGpu

    require_played_gpus()
    played = FakeGpu.install(monkeypatch)
    yield played
    assert played.leaks == {}


@sl.task(on="cuda")
def bump(x: sl.InOut, note=None):
    x += 1
    if note:
        note(x)


def test_played_sets_are_spread_over_tasks_which_run_once(gpu, tmp_path):
    def note(x):
        gpu.work(dram__bytes_read=x.nbytes)

    small, large = np.zeros(10), np.zeros(1000)
    with runtime_with("cuda", counters=TWO_SETS, trace=tmp_path) as rt:
        for _ in range(40):
            bump(small, note), bump(large, note)
    assert (small[0], large[0]) == (40, 40)
    counts = [(c[READ].mean, c[READ].tasks, c[FFMA].tasks) for c in rt.counts().tasks.values()]
    assert sorted(counts) == [(80, 20, 20), (8000, 20, 20)]
    assert Store().models("bump") == []
    trace = sl.trace.load(tmp_path)
    assert trace.metrics["name"].to_pylist().count(READ) == 40
    assert f"{READ} cuda:0" in trace.tracks["name"].to_pylist()


def test_played_metrics_of_the_whole_device_are_not_credited_to_tasks(gpu):
    link = "pcie__read_bytes"
    with (
        pytest.warns(RuntimeWarning, match=f"{link} is not counted.*whole device"),
        runtime_with("cuda", counters=[READ, link]) as rt,
    ):
        bump(np.zeros(4), lambda _: gpu.work(dram__bytes_read=32, pcie__read_bytes=1 << 20))
    assert {name: count.total for name, count in by_name(rt)["bump"].items()} == {READ: 32}
    assert "Sampler" in rt.counts().missing[link].remedy


def test_played_faults_of_a_body_and_of_the_profiler_stay_apart(gpu):
    x = np.zeros(4)
    with runtime_with("cuda", counters=[READ]) as rt:
        assert isinstance(bump(np.zeros(4), lambda _: 1 / 0).exception(), ZeroDivisionError)
        bump(x).result()
        gpu.errors = {"RangeProfilerDecodeData": 26}
        bump(x), bump(x)
    assert x[0] == 3
    assert rt.counts().missing[READ].cause == "busy"
    assert by_name(rt)["bump"][READ].tasks == 2


@pytest.mark.needs_driver
def test_on_a_gpu_each_task_reads_its_size():
    require("cuda")
    x = np.zeros(1 << 28, np.float32)
    with runtime_with("cuda", counters=TWO_SETS) as rt:
        for _ in range(6):
            bump(x)
    assert (x == 6).all()
    assert by_name(rt)["bump"][READ].mean == pytest.approx(x.nbytes, rel=0.1)
