"""Each fault, planted in a program that really runs. Margins allow for a loaded machine."""

import threading
import time

import numpy as np
import pytest
import scipy.linalg.blas
from device_tasks import require
from outside import needs_gil

import starloom as sl


@sl.task
def nap(seconds, x: sl.InOut = None):
    time.sleep(seconds)


@pytest.fixture
def explained(tmp_path):
    def run(program, cpus=2, opencl=0, **options):
        with sl.Runtime(cpus, 0, opencl, trace=tmp_path, **options) as rt:
            program(rt)
        result = sl.trace.explain(tmp_path)
        total = result.makespan_s * len(result.workers)
        of_tasks = sl.trace.summary(sl.trace.load(tmp_path))["makespan_s"]
        assert of_tasks == pytest.approx(rt.stats().makespan_s, rel=0.05, abs=0.005)
        assert result.makespan_s >= of_tasks if opencl else result.makespan_s == of_tasks
        assert sum(result.worker_time_s.values()) == pytest.approx(total)
        assert result.worker_time_s["unexplained"] < 0.05 * total
        return result

    return run


def found(result, kind):
    return next((f for f in result.findings if f.kind == kind), None) or pytest.fail(str(result))


def test_a_healthy_run_gets_no_finding(explained):
    result = explained(lambda rt: [nap(0.04) for _ in range(20)])
    assert not result.findings, result
    assert result.critical_path["tasks"] == 1


@pytest.mark.thorough
def test_bodies_that_release_the_gil_are_not_blamed(explained):
    a = np.ones((1500, 1500))  # each task lasts far longer than the system's time slice
    product = sl.task(lambda x: (x @ x)[0, 0], name="product")
    result = explained(lambda rt: [product(a) for _ in range(8)])
    assert "gil" not in [finding.kind for finding in result.findings], result


def test_tasks_too_small(explained):
    tiny = sl.task(lambda: None, name="tiny")

    def program(rt):
        for _ in range(30_000):
            tiny()

    result = explained(program)
    assert found(result, "small_tasks").facts["tasks"] == ["tiny"]


@pytest.mark.parametrize(
    "body",
    [lambda a: scipy.linalg.blas.dgemm(1.0, a, a)[0, 0], lambda a: sum(k for k in range(400_000))],
    ids=["scipy.linalg.blas", "a Python loop"],
)
@needs_gil
@pytest.mark.thorough
def test_bodies_that_hold_the_gil(explained, body, tmp_path):
    a, holder = np.ones((600, 600), order="F"), sl.task(body, name="holder", threads=1)
    result = explained(lambda rt: [holder(a) for _ in range(16)])
    if sum(sl.trace.load(tmp_path).tasks["cpu_s"].to_pylist()) < 0.12 * result.makespan_s:
        pytest.skip("other programs took the cores, which cost far more than the GIL did")
    finding = found(result, "gil")
    assert finding.facts["tasks"] == ["holder"]
    assert "test_real_runs.py:" in finding.evidence


def test_a_serial_chain(explained):
    x = np.zeros(8)
    result = explained(lambda rt: [nap(0.02, x[k % 2 : 4]) for k in range(12)])
    assert found(result, "serial_chain").facts["length"] == 12
    assert result.critical_path_s >= 0.24


@pytest.mark.thorough
def test_a_slow_submitter(explained):
    def program(rt):
        for _ in range(10):
            nap(0.001)
            with sl.region("read input"):
                time.sleep(0.03)

    assert found(explained(program), "slow_submitter").facts["region"] == "read input"


@pytest.mark.thorough
def test_waiting_for_each_result(explained):
    result = explained(lambda rt: [nap(0.03).result() for _ in range(8)])
    assert found(result, "early_wait").facts["waits"] == 7


@pytest.mark.thorough
def test_a_window_too_small(explained):
    found(explained(lambda rt: [nap(0.03) for _ in range(12)], cpus=4, window=1), "window")


@pytest.mark.thorough
def test_a_wrong_model(explained):
    pause = 0.002

    @sl.task
    def changed():
        time.sleep(pause)

    with sl.Runtime(2, 0, 0):
        for _ in range(30):
            changed()
    pause = 0.06
    result = explained(lambda rt: [changed() for _ in range(10)], calibrate="freeze")
    assert found(result, "wrong_model").facts["task"] == "changed"


@pytest.mark.parametrize(
    ("sweeps", "room", "kind"), [(1, 12, "transfer_bound"), (6, 3, "eviction_thrash")]
)
@pytest.mark.thorough
def test_moving_data_on_a_real_device(explained, sweeps, room, kind):
    require("opencl")
    tiles = [np.ones(2**20) for _ in range(8)]
    touch = sl.task(lambda x: None, on="opencl", modes={0: sl.InOut}, name="touch")

    def program(rt):
        for tile in tiles * sweeps:
            touch(tile).exception()  # `result()` would also bring the tile home

    found(explained(program, cpus=1, opencl=1, device_memory=room * tiles[0].nbytes), kind)


@pytest.mark.thorough
def test_a_straggling_worker(explained):
    first = sl.opaque({})

    @sl.task
    def work():
        me = threading.get_ident()
        time.sleep(0.06 if first.setdefault("thread", me) == me else 0.015)

    result = explained(lambda rt: [work() for _ in range(30)])
    assert found(result, "straggling_worker").facts["slowdown"] > 2
