"""What is credited, on a simulated device whose true speed is known."""

import threading

import pytest
from doubles.simulated_engine import SimulatedEngine
from validate.helpers import SIZE, action, results

CALL_S = 2 * SIZE**3 / 1e9
TINY = {f"matrix_size_{letter}": 4 for letter in "abc"}


@pytest.mark.parametrize("module", ["perf", "gst"])
@pytest.mark.parametrize("hot_calls", [0, 1, 2, 7, 70_000])
@pytest.mark.parametrize("copy_matrix", [True, False])
def test_the_rate_is_the_true_one(conf, devices, module, hot_calls, copy_matrix):
    """The device works only when it is waited for, and its uploads take time."""
    devices(2.5)
    keys = {"hot_calls": hot_calls, "copy_matrix": copy_matrix}
    [result] = results(conf(action(module, **keys)), "-t", 0.2)
    assert result["gflops"] == pytest.approx(2.5)
    assert result["intervals"] == [pytest.approx(2.5)]
    assert result["seconds"] == pytest.approx(result["calls"] * CALL_S / 2.5)
    assert result["seconds"] < 0.21


@pytest.mark.parametrize(("module", "duration"), [("perf", 1), ("gst", 0)])
@pytest.mark.parametrize("hot_calls", [1, 2, 70_000])
@pytest.mark.usefixtures("short_warm_up")
def test_a_burst_makes_exactly_its_calls(conf, module, duration, hot_calls):
    path = conf(action(module, hot_calls=hot_calls, duration=duration, target_stress=0, **TINY))
    [result] = results(path, "--device", "cpu")
    assert (result["calls"], result["correct"]) == (hot_calls, True)


def test_hot_calls_of_0_fill_the_duration_or_a_second(conf, devices):
    devices(1.0)
    timed, untimed = results(conf(action("perf", duration=300), action("perf", duration=None)))
    assert [timed["seconds"], untimed["seconds"]] == pytest.approx([0.3, 1.0], rel=0.02)


def test_the_first_call_and_the_ramp_are_not_timed(conf, devices):
    devices(lambda now_s: 0.001 if now_s < 0.01 else 1.0)
    assert results(conf(action("perf", hot_calls=3)))[0]["gflops"] == pytest.approx(1.0)
    devices(lambda now_s: 0.1 if now_s < 0.9 else 1.0)
    assert results(conf(action(ramp_interval=1000, warm_calls=3)))[0]["gflops"] == pytest.approx(1)


def test_a_batch_counts_every_member(conf, devices):
    devices(1.0)
    [result] = results(conf(action("perf", hot_calls=5, gemm_mode="strided_batched", batch_size=3)))
    assert (result["gflops"], result["seconds"]) == pytest.approx((1.0, 15 * CALL_S))


def test_copy_matrix_uploads_before_every_batch(conf, devices):
    def uploads(copy_matrix):
        [engine] = devices(1.0)
        results(conf(action(copy_matrix=copy_matrix, hot_calls=10, warm_calls=10)))
        return engine.uploads, engine.calls // 10

    count, batches = uploads(True)
    assert 3 * batches <= count <= 3 * batches + 12
    assert uploads(False)[0] <= 6


def test_there_is_a_rate_for_each_interval(conf, devices):
    devices(1.0)
    [result] = results(conf(action(duration=1000, log_interval=200, hot_calls=70_000)))
    assert result["intervals"] == pytest.approx([1.0] * 5)


def test_checks_go_on_through_a_run_within_their_share(conf, devices):
    class SlowToRead(SimulatedEngine):
        def download(self, buffer, memory):
            super().download(buffer, memory)
            self.now_s += 0.02

    devices(SlowToRead(gflops=0.1))
    [result] = results(conf(action(duration=10_000)))
    assert result["checks"] >= 8
    assert 0.01 < result["verify_s"] / result["run_s"] < 0.03


@pytest.mark.parametrize(
    ("in_file", "flags"), [(True, []), (False, ["-p"]), (False, ["-p", "true"])]
)
def test_parallel_devices_are_loaded_at_once(conf, devices, in_file, flags):
    meeting = threading.Barrier(3, timeout=20)

    def meet(_, calls):
        if calls == 20:
            meeting.wait()

    devices(*(SimulatedEngine(index, spoil=meet) for index in range(3)))
    assert len(results(conf(action(parallel=in_file)), *flags)) == 3


@pytest.mark.parametrize(("in_file", "flags"), [(False, []), (True, ["--parallel", "false"])])
def test_otherwise_they_take_turns(conf, devices, in_file, flags):
    order = []
    devices(*(SimulatedEngine(i, spoil=lambda *_, i=i: order.append(i)) for i in range(3)))
    results(conf(action(parallel=in_file)), *flags)
    assert order == sorted(order)
