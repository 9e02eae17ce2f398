"""The default suite, a device's own history, and the rates that the models get."""

import numpy as np
import pytest
from device_tasks import require
from doubles.simulated_engine import SimulatedEngine
from validate.helpers import UNTHREADED, action, report, results, validate

import starloom as sl
from starloom.devices import discovery
from starloom.models import Store, cpu_hardware, device_hardware
from starloom.simulation import Machine
from starloom.validate.suite import Traits, default_suite


@pytest.fixture
def run_at(conf, devices):
    def run(gflops, *flags, status=0, **keys):
        devices(gflops)
        return results(conf(action(**{"target_stress": 0, **keys})), *flags, status=status)[0]

    return run


def test_a_device_is_judged_against_its_own_past(run_at):
    assert run_at(3.0)["speed"] == "unrated"
    assert run_at(2.9)["judged_by"] == "history"
    for _ in range(4):  # a fault does not become the norm
        assert run_at(1.0, status=1)["history"] == pytest.approx(2.95)
    assert run_at(3.0)["speed"] == "met"


def test_a_new_history_starts_on_request(run_at):
    run_at(3.0)
    assert run_at(1.0, "--new-history")["speed"] == "unrated"
    assert run_at(1.0)["history"] == pytest.approx(1.0)


def test_history_belongs_to_one_load_on_one_device(run_at):
    run_at(3.0)
    assert run_at(1.0, matrix_size_c=50)["speed"] == "unrated"
    assert run_at(1.0, ops_type="dgemm")["speed"] == "unrated"
    assert run_at(SimulatedEngine(1, 1.0))["speed"] == "unrated"


def test_a_wrong_run_leaves_no_figure(run_at):
    run_at(9.0, status=1, error_inject=True)
    assert Store().rates("Simulated GPU", "flops/float32") == []
    assert run_at(1.0)["speed"] == "unrated"


def test_a_run_that_misses_its_target_does_not_become_the_norm(run_at):
    run_at(1.0, status=1, target_stress=3)
    assert run_at(3.0)["speed"] == "unrated"


def test_predictions_follow_the_best_rate_and_a_new_history(run_at, monkeypatch):
    monkeypatch.setattr("starloom.costs.learned.cpu_hardware", lambda: "Simulated GPU")
    task = sl.task(lambda x: None, flops=6e9)
    for gflops, k in ((1.0, 80), (2.0, 100), (3.0, 90), (1.0, 70)):
        run_at(gflops, matrix_size_c=k)
    assert sl.Runtime().predict(task, np.ones(1, "f4")).seconds == pytest.approx(2)
    run_at(1.5, "--new-history")
    assert sl.Runtime().predict(task, np.ones(1, "f4")).seconds == pytest.approx(4)


@pytest.mark.parametrize(
    ("dtypes", "seconds"),
    [([], 2), (["i8", "f4"], 1), (["f4", "?", "f8"], 2), (["c8"], 1), (["c16"], 2), (["i8"], None)],
)
def test_a_rate_is_chosen_by_the_widest_floating_type(dtypes, seconds):
    Store().add_rate(cpu_hardware(), "flops/float32", 2e9)
    Store().add_rate(cpu_hardware(), "flops/float64", 1e9)
    task = sl.task(lambda *arrays: None, flops=2e9)
    found = sl.Runtime().predict(task, *(np.ones(1, dtype) for dtype in dtypes))
    assert (found and found.seconds) == seconds


def test_the_best_verified_rate_seeds_the_models(run_at):
    for gflops, k in ((2.0, 100), (3.0, 90), (1.0, 80)):
        run_at(gflops, matrix_size_c=k)
    assert Store().rates("Simulated GPU", "flops/float32") == pytest.approx([2e9, 3e9])


def test_the_cpus_rate_is_stored_for_one_core(conf):
    [result] = results(conf(action(ops_type="dgemm", duration=20, **UNTHREADED)), "--device", "cpu")
    [stored] = Store().rates(cpu_hardware(), "flops/float64")
    assert stored == pytest.approx(result["gflops"] * 1e9 / result["threads"])


def test_a_task_that_never_ran_is_predicted_from_the_measured_rate(conf):
    @sl.task(flops=lambda x: 2 * len(x) ** 3)
    def square(x):
        return x @ x

    def predicted():
        with sl.Runtime(1, 0, 0) as runtime:
            return runtime.predict(square, np.ones((500, 500)))

    assert predicted() is None
    [result] = results(conf(action(ops_type="dgemm", duration=20, **UNTHREADED)), "--device", "cpu")
    one_core = result["gflops"] * 1e9 / result["threads"]
    assert predicted().seconds == pytest.approx(2 * 500**3 / one_core)


def test_a_damaged_store_does_not_stop_the_check(conf, devices, home):
    devices(1.0)
    (home / "models.sqlite").mkdir()
    assert "models.sqlite" in validate(conf(action())).stderr


@pytest.mark.thorough
def test_measured_links_complete_the_local_machine():
    require("opencl")
    with pytest.raises(RuntimeError, match="link"):
        Machine.local(opencl=1)
    links = "opencl-cpu-upload,opencl-cpu-download"
    if not discovery.find("opencl")[0].is_cpu:
        links = links.replace("-cpu", "")
    up, down = results("--device", "opencl", "-i", 0, "-s", links, "-t", 0.02)
    [device] = Machine.local(cuda=0, opencl=1).devices
    assert device.hardware == device_hardware(discovery.find("opencl")[0])
    for link, result in ((device.upload, up), (device.download, down)):
        assert link.bytes_per_s == pytest.approx(result["gbytes_per_s"] * 1e9)
        assert link.latency_s == result["latency_s"] > 0


def test_the_default_suite_is_planned_well_within_30_s_for_eight_gpus():
    plan = default_suite([Traits("cuda", 1, 80 << 30)] * 8 + [Traits("cpu", 128, 2**63)])

    def turns(action):
        if action.parallel or action.family == "cpu":
            return 1
        return min(8 * 7, action.traffic.full_turns) if action.module == "pbqt" else 8

    assert sum((a.duration_ms + a.ramp_ms) * turns(a) / 1000 for a in plan) < 22
    for family in ("cuda", "cpu"):
        assert {"gst", "babel", "mem", "pebb", "pbqt"} <= {
            a.module for a in plan if a.family == family
        }


def test_the_default_suite_leaves_out_the_types_that_a_device_lacks(devices):
    devices(1.0)[0].largest_buffer = 4 << 20
    found = report("-s", "cuda-fp8,cuda-memory", "-t", 0.01)
    assert [entry["name"] for entry in found["actions"]] == ["cuda-memory"]
    assert found["verdict"].startswith("PASSED:")
    assert found["left_out"][0].startswith("cuda-fp8: ")


@pytest.mark.thorough
def test_the_default_suite_runs_on_the_real_devices():
    require("opencl")
    found = report("--device", "cpu,opencl", "--margin", 1, "-t", 0.2)
    measured = {entry["name"]: entry["results"][0] for entry in found["actions"]}
    assert measured["cpu-fp64"]["gflops"] > 0
    assert measured["cpu-memory"]["gbytes_per_s"] > 0
    assert any(name.endswith("-upload") for name in measured)
    for module in ("babel", "mem", "pebb", "pbqt"):
        assert sum(name.endswith(f"-{module}") for name in measured) >= 2
    assert all(result["correct"] for result in measured.values())
