"""Tasks that take turns with the GIL, planted in traces whose every time is known."""

import pytest
from planted_traces import Plan

import starloom as sl
from starloom.trace.recording import layout

SERIAL = layout.NEEDS_GIL | layout.SERIAL


def serial_run(folder, takes, arrays="1", workers=2, pause=0.0):
    with Plan(folder, ["cpu"] * workers) as plan:
        plan.footprints["body"] = arrays
        for _ in range(200):
            plan.clock += pause
            plan.task("body", takes, worker=0, flags=SERIAL)
    return sl.trace.explain(folder)


@pytest.mark.parametrize(
    ("arrays", "workers", "shape"),
    [
        ("float64[34,34], float64[32,32]", 2, (384, 384)),
        ("float32[32,32], steps=3", 2, (512, 512)),
        ("float64[10000], float64[]", 2, (131072,)),
        ("float64[1000,3]", 2, (43712, 3)),
        ("float64[32,32]", 32, (736, 736)),
    ],
)
def test_serial_numpy_bodies_get_a_tile_size(tmp_path, arrays, workers, shape):
    result = serial_run(tmp_path, 0.02, arrays, workers)
    (finding,) = result.findings
    assert finding.kind == "gil"
    assert finding.cost_s == pytest.approx(result.makespan_s - 200 * 20e-6 / workers)
    assert finding.facts["parallel_shape"] == list(shape)
    assert f"{shape}, which is an estimate" in finding.remedy
    assert result.worker_time_s["placement"] == 0
    assert sl.trace.load(tmp_path).tasks["serial"].to_pylist() == [True] * 200


@pytest.mark.parametrize(
    ("takes", "arrays"), [(0.02, "no arrays"), (0.02, "float64[]"), (0.3, "float64[32,32]")]
)
def test_python_loops_get_no_tile_size(tmp_path, takes, arrays):
    (finding,) = serial_run(tmp_path, takes, arrays).findings
    assert (finding.kind, finding.facts["parallel_shape"]) == ("gil", None)
    assert "Larger tasks do not help" in finding.remedy


def test_the_gil_is_not_blamed_with_one_worker(tmp_path):
    assert not serial_run(tmp_path, 0.1, workers=1).findings


def test_a_slow_submitter_of_serial_tasks_is_still_named(tmp_path):
    findings = serial_run(tmp_path, 0.02, pause=2).findings
    assert [finding.kind for finding in findings] == ["slow_submitter"]


@pytest.mark.parametrize(
    ("cpu_s", "sleeps", "shapes"),
    [(100e-6, 4, [[384, 384]]), (140e-6, 0, []), (5e-6, 1, [])],
    ids=["fighting", "computing", "asleep"],
)
def test_a_few_measured_bodies_show_a_fight(tmp_path, cpu_s, sleeps, shapes):
    with Plan(tmp_path) as plan:
        plan.footprints["body"] = "float64[64,64]"
        for k in range(400):
            usage = {"cpu_s": cpu_s, "sleeps": sleeps + 1} if k % 16 == 1 else {}
            plan.task("body", 0.14 if k % 20 else 0.03, flags=layout.NEEDS_GIL, **usage)
    findings = sl.trace.explain(tmp_path).findings
    assert [finding.facts["parallel_shape"] for finding in findings] == shapes
