"""Planted faults, and what passes."""

import numpy as np
import pytest
from doubles.simulated_engine import SimulatedEngine
from validate.helpers import action, report, results, validate

from starloom import energy
from starloom.validate import measure


def half_way(now_s):
    return 1.0 if now_s < 0.6 else 0.5


def wrong_element(c, _):
    c[0, 37, 61] += 0.01


def scaled(c, _):
    c *= np.float32(1.001)


def not_a_number(c, _):
    c[0, 99, 99] = np.nan


def wrong_once_hot(c, calls):
    c[0, 0, 0] += calls > 120


@pytest.mark.parametrize("module", ["perf", "gst"])
@pytest.mark.parametrize("fault", [wrong_element, scaled, not_a_number, wrong_once_hot])
def test_a_wrong_result_fails_however_fast(conf, devices, module, fault):
    devices(1.0, SimulatedEngine(1, spoil=fault))
    good, bad = results(conf(action(module)), status=1)
    assert (good["passed"], good["correct"]) == (True, True)
    assert (bad["passed"], bad["correct"], bad["speed"]) == (False, False, "met")
    assert "wrong result" in bad["reason"]


def test_the_wrong_element_is_named(conf, devices):
    devices(SimulatedEngine(spoil=wrong_element))
    assert "1 of 10000 elements are wrong: C[61, 37]" in validate(conf(action()), status=1).stdout


def test_a_device_that_stops_computing_fails(conf, devices):
    class Idle(SimulatedEngine):
        def finish(self):
            if self.calls > 10:
                self._queue[:] = [(int, amount) for _, amount in self._queue]
            super().finish()

    devices(Idle())
    assert results(conf(action(beta=0, copy_matrix=False)), status=1)[0]["correct"] is False


@pytest.mark.parametrize("key", ["self_check", "accuracy_check"])
def test_rvs_checks_verify_every_batch(conf, devices, key):
    def once(c, calls):
        c[0, 1, 1] += calls == 77

    devices(SimulatedEngine(spoil=once))
    [result] = results(conf(action(**{key: True})), status=1)
    assert (result["wrong_checks"], result["checks"]) == (1, result["calls"] + 1)


def test_error_inject_shows_that_the_check_works(conf):
    path = conf(action(duration=20, error_inject=True, error_freq=2, error_count=3))
    [result] = results(path, "--device", "cpu", status=1)
    assert result["wrong_checks"] == result["checks"] // 2
    assert "3 of 10000 elements" in result["reason"]
    assert "error_inject" in result["reason"]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("step", ["in_use", "allocate", "multipliers", "upload", "finish"])
def test_a_failed_set_up_fails_that_device_alone(conf, devices, monkeypatch, step, parallel):
    def refuse(*_):
        raise RuntimeError("ECC error")

    monkeypatch.setattr(devices(1.0, 1.0)[0], step, refuse)
    path = conf(action(parallel=parallel, duration=20))
    bad, good = results(path, status=1)
    assert (bad["passed"], bad["gflops"], bad["reason"]) == (
        False,
        None,
        "set-up failed: ECC error",
    )
    assert good["passed"]
    assert "RVS-ERROR [GST] [a] set-up failed: ECC error" in validate(path, status=1).stderr


def test_a_device_that_dies_under_load_fails(conf, devices):
    devices(SimulatedEngine(spoil=lambda _, calls: 1 / (calls < 100)))
    [result] = results(conf(action()), "--rvs-verdict", status=1)
    assert result["reason"].startswith("the device failed")


def test_a_slowdown_half_way_fails(conf, devices):
    devices(half_way)
    [result] = results(conf(action(target_stress=1, duration=1000, log_interval=100)), status=1)
    assert (result["speed"], result["correct"], result["violations"]) == ("missed", True, 5)


def test_violations_are_limited_even_if_the_mean_is_enough(conf, devices):
    keys = {"target_stress": 0.75, "tolerance": 0.1, "duration": 1000, "log_interval": 100}
    devices(half_way)
    [result] = results(conf(action(**keys, max_violations=4)), status=1)
    assert result["gflops"] > result["threshold"] == pytest.approx(0.675)
    assert "5 of 10 intervals" in result["reason"]
    devices(half_way)
    validate(conf(action(**keys, max_violations=5)))


def test_gst_has_a_tolerance_and_perf_has_none(conf, devices):
    devices(0.97)
    found = results(conf(action(target_stress=1), action("perf", target_stress=1)), status=1)
    assert [result["passed"] for result in found] == [True, False]


def test_every_repetition_counts(conf, devices):
    path = conf(action(target_stress=1, count=2))
    devices(lambda now_s: 0.5 if now_s < 0.3 else 1.0)
    found = results(path, "-n", 2, status=1)
    assert [(r["repeat"], r["passed"]) for r in found] == list(enumerate([False, True, True, True]))


def test_rvs_rule_passes_what_rvs_passes(conf, devices):
    devices(half_way)
    validate(conf(action(target_stress=1, duration=1000, log_interval=100)), "--rvs-verdict")
    devices(lambda now_s: 0.5 if now_s < 0.3 else 1.0)
    validate(conf(action(target_stress=1, count=2)), "--rvs-verdict")
    devices(SimulatedEngine(spoil=scaled))
    assert "WRONG" in report(conf(action()), "--rvs-verdict")["verdict"]
    validate(conf(action(target_stress=2)), "--rvs-verdict", status=1)


def test_one_slow_device_of_four_fails_against_its_siblings(conf, devices):
    devices(3.0, 2.9, 1.0, 3.1)
    found = report(conf(action(target_stress=0)), status=1)
    [entry] = found["actions"]
    assert [r["passed"] for r in entry["results"]] == [True, True, False, True]
    assert {r["judged_by"] for r in entry["results"]} == {"siblings"}
    [straggler] = found["stragglers"]
    assert (straggler["device"], straggler["of_siblings"]) == ("cuda:2", pytest.approx(1 / 3))


def test_a_straggler_that_meets_its_target_is_still_named(conf, devices):
    devices(1.0, 3.0)
    assert "Straggler: cuda:0 reaches 33% of its siblings" in validate(conf(action())).stdout


def test_the_margin_can_be_set(conf, devices):
    devices(1.0, 0.9)
    validate(conf(action(target_stress=0)))
    validate(conf(action(target_stress=0)), "--margin", 0.05, status=1)


def test_different_devices_are_not_siblings(conf, devices):
    devices(1.0, 3.0)[0].hardware = "Older GPU"
    found = report(conf(action(target_stress=0)))
    assert {r["speed"] for r in found["actions"][0]["results"]} == {"unrated"}
    assert "unrated" in found["verdict"]


def test_an_unrated_device_is_still_judged_on_its_answers(conf, devices):
    devices(SimulatedEngine(spoil=scaled))
    assert results(conf(action(target_stress=0)), status=1)[0]["speed"] == "unrated"


@pytest.mark.parametrize(
    ("skipped", "reason"),
    [
        ({"name": "a", "module": "gpup"}, "module gpup"),
        (action(data_type="fp4_r"), "fp4_r is not supported"),
        (action(ops_type="hgemm"), "no float16"),
        (action(data_type="fp8_r", scale_a="block"), "block scaling"),
        (action(data_type="bf16_r", compute_type="fp64_r"), "cannot be computed"),
        (action("iet"), "no power meter"),
    ],
)
def test_skips_have_reasons_and_verify_nothing(conf, devices, monkeypatch, skipped, reason):
    devices(1.0)
    monkeypatch.setattr("starloom.validate.session.meters_of", lambda _: energy.Found([], []))
    alone = report(conf(skipped), status=1)
    assert (alone["passed"], alone["actions"][0]["supported"]) == (False, False)
    assert reason in alone["actions"][0]["reason"]
    assert "nothing was verified" in alone["verdict"]
    output = validate(conf(skipped, action(name="b", duration=20))).stdout
    assert reason in output
    assert output.splitlines()[-1] == "PASSED WITH SKIPS: 1 passed, 1 skipped"
    refusal = validate(conf(skipped, action(name="b", duration=20)), "--strict", status=1).stderr
    assert "FAILED: 1 passed, 1 skipped; --strict allows no skips" in refusal
    assert reason in refusal


def test_a_strict_dry_run_fails_on_what_it_would_skip(conf):
    validate(conf(action()), "--dry-run", "--strict")
    path = conf(action(), {"name": "b", "module": "gpup"})
    validate(path, "--dry-run")
    assert "module gpup" in validate(path, "--dry-run", "--strict", status=1).stderr


@pytest.mark.parametrize(
    ("keys", "reason", "passed"),
    [
        ({"device_index": "0 1 2"}, "no device has the index 2", 2),
        ({"device": "0 4242"}, "no device has the id 4242", 1),
        ({"device": 4242, "count": 0}, "no device has the id 4242", 0),
        ({"deviceid": 26720, "count": 0}, "no device matches", 0),
    ],
)
@pytest.mark.parametrize("rule", [[], ["--rvs-verdict"]])
def test_an_absent_device_fails_and_the_others_are_tested(
    conf, devices, keys, reason, passed, rule
):
    devices(1.0, 1.0)
    path = conf(action(duration=20, **keys), action(name="b", duration=20))
    junit, rvs = path.with_name("junit.xml"), path.with_name("rvs.json")
    done = validate(path, *rule, "--junit", junit, "-j", rvs, status=1)
    assert f"FAILED: {passed + 2} passed, 1 failed" in done.stderr
    assert reason in done.stderr
    assert f'<failure message="{reason}' in junit.read_text()
    assert reason in validate(path, "--dry-run", "--device", "cuda", status=2).stderr
    validate(path, "--dry-run")  # which looks at no device


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_module_that_does_not_exist_is_refused(conf, flags):
    refusal = validate(conf(action(), {"module": "gsst"}), *flags, status=2).stderr
    assert "no module 'gsst'. The nearest is 'gst'" in refusal


class Meter(energy.Meter):
    name = "package-0"

    def __init__(self, watts):
        self.watts = watts


@pytest.fixture
def power(devices, monkeypatch, tmp_path):
    """Gives a simulated device a meter, whose reading is a function of the device's time."""
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    meters = []

    def install(watts):
        [engine] = devices(0.05)
        meters[:] = [Meter(lambda: watts(engine.now_s))]

    def provider():
        return meters

    energy.register(provider)
    yield install
    energy.unregister(provider)


def iet(**keys):
    return action("iet", duration=6000, ramp_interval=2000, **keys)


def test_iet_judges_the_power_after_the_ramp(conf, power):
    power(lambda now_s: 50.0 if now_s < 1.9 else 195.0)
    [result] = results(conf(iet(target_power=200, tolerance=0.05)))
    assert (result["watts"], result["intervals"], result["correct"]) == (195, [195] * 4, True)
    assert result["gflops"] == pytest.approx(0.05)
    validate(conf(iet(target_power=200)), status=1)


def test_iet_passes_on_one_peak_only_by_rvs_rule(conf, power):
    for flags, status in (([], 1), (["--rvs-verdict"], 0)):
        power(lambda now_s: 250.0 if now_s < 3.5 else 100.0)
        validate(conf(iet(target_power=200)), *flags, status=status)


def test_iet_fails_if_the_meter_gives_nothing(conf, power):
    power(lambda _: None)
    assert "no reading" in results(conf(iet()), status=1)[0]["reason"]


@pytest.mark.parametrize("cp_workload", [False, True])
def test_iet_can_load_the_memory(conf, power, monkeypatch, cp_workload):
    monkeypatch.setattr("starloom.validate.config._MEMORY_LOAD_BYTES", 1 << 20)
    power(lambda _: 100.0)
    [result] = results(conf(iet(bw_workload=True, cp_workload=cp_workload)))
    assert (result["checks"], result["gflops"] is not None) == (1 + 2 * cp_workload, cp_workload)


def test_iet_prints_rvs_lines(conf, power, tmp_path):
    power(lambda _: 300.0)
    output = validate(conf(iet()), "-j", tmp_path / "j").stdout
    assert "] [a] [GPU::     0] Power(W) 300.000000\n" in output
    assert "] [a] [GPU::     0] pass: TRUE\n" in output
    assert '"average power": "300.000000"' in (tmp_path / "j").read_text()


def test_the_worst_sensor_readings_are_shown(conf, devices, monkeypatch):
    [engine] = devices(1.0)

    def read(_):
        hot = 0.25 < engine.now_s < 0.35
        return energy.Health(60 + 31 * hot, 1900 - 700 * hot, None, 300.0, ("thermal",) * hot)

    monkeypatch.setattr(measure.Sensors, "read", read)
    lines = validate(conf(action(duration=400, log_interval=100)), "-d", 0).stdout.splitlines()
    assert lines[1].split()[-5:] == ["°C", "MHz", "W", "Throttled", "Verdict"]
    assert lines[3].split()[-5:] == ["91", "1200", "300", "thermal", "passed"]
