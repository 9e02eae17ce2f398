"""Each fault, planted in a trace whose every time is known."""

import json
import random

import pytest
from planted_traces import Plan, ns, records

from starloom.trace.explanation import explain
from starloom.trace.recording import layout


def diagnosed(folder, *kinds):
    result = explain(folder)
    assert [finding.kind for finding in result.findings] == list(kinds), result
    total = result.makespan_s * len(result.workers)
    assert sum(result.worker_time_s.values()) == pytest.approx(total)
    assert result.worker_time_s["unexplained"] < 0.001 * total
    for part, spent in result.worker_time_s.items():
        causes = sum(row["time_s"] for row in result.causes if row["part"] == part)
        assert causes == pytest.approx(0 if part == "computing" else spent, abs=1e-8)
    assert result.lower_bound_s <= result.makespan_s
    json.dumps(result.to_dict(), allow_nan=False)
    for finding in result.findings:
        assert finding.evidence in " ".join(str(result).split())
        assert 0 <= finding.cost_s <= result.makespan_s
    return result


def share(result, part):
    return pytest.approx(result.worker_time_s[part] / sum(result.worker_time_s.values()), abs=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_run_gets_no_finding_though_its_tasks_vary(tmp_path, seed):
    rng = random.Random(seed)
    with Plan(tmp_path, ["cpu"] * rng.choice([1, 2, 4])) as plan:
        for _ in range(60):
            plan.task("work", rng.choice([1, 2, 10]))
    assert "Nothing stands out" in diagnosed(tmp_path).verdict


def test_an_import_in_the_first_calls_is_not_blamed_on_the_tiles(tmp_path):
    with Plan(tmp_path) as plan:
        for k in range(40):
            first = {"cpu_s": 0.027, "sleeps": 40} if k < 2 else {"cpu_s": 0.0012, "sleeps": 0}
            plan.task("median", 54 if k < 2 else 1.2, flags=layout.NEEDS_GIL, **first)
    (finding,) = diagnosed(tmp_path, "first_calls").findings
    assert finding.cost_s == pytest.approx(0.0528, rel=0.01)


def test_a_chain_on_one_worker_is_healthy(tmp_path):
    with Plan(tmp_path, ["cpu"]) as plan:
        for k in range(20):
            plan.task("step", 5, after=[k] if k else [])
    diagnosed(tmp_path)


def test_idle_cores_beside_a_busy_gpu_are_healthy(tmp_path):
    with Plan(tmp_path, ["cpu"] * 8 + ["cuda"]) as plan:
        plan.task("gemm", 50, worker=0)
        for _ in range(400):
            plan.task("gemm", 0.5, worker=8)
    assert share(diagnosed(tmp_path), "placement") == 0.85


def test_a_gpu_that_waits_for_a_task_on_a_core(tmp_path):
    with Plan(tmp_path, ["cpu", "cuda"]) as plan:
        plan.task("gemm", 100, worker=0)
        for _ in range(20):
            plan.task("gemm", 1, worker=1)
    result = diagnosed(tmp_path, "slow_device")
    assert result.findings[0].facts == {"task": "gemm", "device": "cpu", "faster_device": "cuda"}
    assert result.work_bound_s == pytest.approx(0.021 / 1.01)


def test_small_tasks_are_not_blamed_on_the_submitter(tmp_path):
    with Plan(tmp_path) as plan:
        for _ in range(500):
            plan.task("tiny", 0.0003, delay=0.0005)
    (finding,) = diagnosed(tmp_path, "small_tasks").findings
    assert "tiny (main.py:7)" in finding.evidence


def test_small_tasks_that_run_in_bursts(tmp_path):
    with Plan(tmp_path) as plan:
        for k in range(1000):
            plan.task("tiny", 0.0001, worker=0, delay=0 if k else 2)
        for worker in (0, 1):
            plan.wait(layout.GIL_WAIT, 0, 2, worker)
    diagnosed(tmp_path, "small_tasks")


@pytest.mark.parametrize(("quickest", "kinds"), [(0.002, ["gil"]), (0.024, [])])
def test_small_bodies_that_spend_their_time_passing_the_gil(tmp_path, quickest, kinds):
    with Plan(tmp_path) as plan:
        for k in range(500):
            plan.task("tiny", 0.025 if k % 20 else quickest, flags=layout.NEEDS_GIL)
    diagnosed(tmp_path, *kinds)


def test_a_few_small_tasks_among_large_ones_are_harmless(tmp_path):
    with Plan(tmp_path) as plan:
        for k in range(400):
            plan.task(*(("tiny", 0.001) if k % 10 else ("large", 10)))
    diagnosed(tmp_path)


def test_waits_for_the_gil_name_the_body_that_held_it(tmp_path):
    with Plan(tmp_path) as plan:
        for k in range(20):
            plan.task("dgemm", 10, worker=k % 2, delay=10 if k else 0, flags=layout.NEEDS_GIL)
            plan.wait(layout.GIL_WAIT, plan.taken, plan.start, k % 2)
    result = diagnosed(tmp_path, "gil")
    assert result.findings[0].facts["tasks"] == ["dgemm"]
    assert share(result, "gil") == 0.48


@pytest.mark.parametrize(
    ("cpu_s", "sleeps", "kinds"),
    [(0.05, 10, ["gil"]), (0.0001, 1, []), (0.05, 0, []), (0.1, 0, []), (0.0005, 100, [])],
    ids=["sharing the GIL", "asleep", "preempted", "computing", "polling"],
)
def test_a_body_off_the_cpu_is_blamed_on_the_gil_only_if_it_was(tmp_path, cpu_s, sleeps, kinds):
    with Plan(tmp_path) as plan:
        for _ in range(8):
            plan.task("body", 100, cpu_s=cpu_s, sleeps=sleeps + 1, flags=layout.NEEDS_GIL)
    result = diagnosed(tmp_path, *kinds)
    assert share(result, "gil") == (0.5 if kinds else 0)
    assert result.work_bound_s == pytest.approx(0.2 if kinds else 0.4, rel=0.01)


def test_a_serial_chain(tmp_path):
    with Plan(tmp_path, ["cpu"] * 4) as plan:
        for k in range(20):
            plan.task("step", 5, after=[k] if k else [])
    result = diagnosed(tmp_path, "serial_chain")
    assert result.critical_path_s == result.lower_bound_s == pytest.approx(0.1)
    assert result.work_bound_s == pytest.approx(0.025)
    assert share(result, "dependencies") == 0.75
    assert result.findings[0].cost_s == pytest.approx(0.075, rel=0.01)


def test_commuting_updates_are_a_chain_without_edges(tmp_path):
    with Plan(tmp_path) as plan:
        for _ in range(20):
            plan.task("add", 5, worker=0, uses=[(layout.COMMUTE, 1)])
    result = explain(tmp_path)
    assert result.critical_path_s == pytest.approx(0.005)
    assert "sl.Reduce" in {f.kind: f for f in result.findings}["serial_chain"].remedy


@pytest.mark.parametrize("chained", [False, True])
def test_a_slow_submitter_and_the_region_it_was_in(tmp_path, chained):
    with Plan(tmp_path) as plan:
        for k in range(60):
            plan.task("work", 1, after=[k] if k and chained else [])
            plan.writer.region("load", ns(plan.clock), ns(plan.clock + 9))
            plan.clock += 10
        plan.writer.region("main", 0, ns(plan.clock))
    result = diagnosed(tmp_path, "slow_submitter")
    assert result.findings[0].facts["region"] == "load"
    assert result.findings[0].facts["interval_s"] == pytest.approx(0.01, rel=0.01)
    assert (result.causes[0]["cause"], result.causes[0]["name"]) == ("host", "load")
    assert share(result, "submitter") == (0.9 if chained else 0.94)


@pytest.mark.parametrize(
    ("state", "kind"), [(layout.PROGRAM_WAIT, "early_wait"), (layout.HELD_BACK, "window")]
)
def test_a_submitter_that_waits_is_not_called_slow(tmp_path, state, kind):
    with Plan(tmp_path) as plan:
        for _ in range(20):
            plan.stop_until(plan.ends[plan.task("work", 5)], state)
    assert share(diagnosed(tmp_path, kind), "submitter") == 0.48


def on_a_device(folder, tiles, sweeps, copy_ms, evict):
    with Plan(folder, ["cpu", "cpu", "cuda"], capacity=4000) as plan:
        regions = records("regions", tiles, region=range(tiles), bytes=1000)
        plan.writer.write_records("regions", regions)
        for k in range(tiles * sweeps):
            delay = copy_ms if evict or k < tiles else 0
            task = plan.task("kernel", 1, worker=2, delay=delay, uses=[(layout.IN, k % tiles)])
            if delay:
                plan.writer.transfer(0, 1, 1000, ns(plan.taken), ns(plan.start), task)
            if evict and k >= 4:
                plan.writer.eviction(1, 1000, ns(plan.taken), False)


def test_streaming_through_a_device_is_bound_by_transfers_and_is_not_thrash(tmp_path):
    on_a_device(tmp_path, tiles=40, sweeps=1, copy_ms=4, evict=True)
    result = diagnosed(tmp_path, "transfer_bound")
    assert result.worker_time_s["transfers"] == pytest.approx(0.16)
    assert result.findings[0].cost_s == pytest.approx(0.16, rel=0.01)
    assert "250.0 kB/s" in result.findings[0].evidence


def test_copies_after_the_last_task_count_but_not_the_time_before_them(tmp_path):
    with Plan(tmp_path, ["cpu", "cuda"]) as plan:
        plan.task("kernel", 10, worker=1)
        plan.writer.transfer(1, 0, 1000, ns(5000), ns(5080), None)
    result = diagnosed(tmp_path, "transfer_bound")
    assert (result.makespan_s, result.findings[0].cost_s) == pytest.approx((0.09, 0.08), rel=0.01)
    copying = {"cause": "copy", "name": "cuda1 to host", "time_s": pytest.approx(0.08)}
    assert copying | {"part": "transfers", "late_rank": None} in result.causes


def test_eviction_thrash(tmp_path):
    on_a_device(tmp_path, tiles=5, sweeps=20, copy_ms=2, evict=True)
    (finding,) = diagnosed(tmp_path, "eviction_thrash").findings
    assert finding.facts["working_set_bytes"] == 5000
    assert "each byte 20.0 times" in finding.evidence


def test_data_that_stays_on_the_device_is_healthy(tmp_path):
    on_a_device(tmp_path, tiles=4, sweeps=40, copy_ms=2, evict=False)
    diagnosed(tmp_path)


@pytest.mark.parametrize(
    ("predicted_s", "kinds"), [(0.001, ["wrong_model"]), (0.1, ["wrong_model"]), (0.013, [])]
)
def test_a_wrong_model(tmp_path, predicted_s, kinds):
    with Plan(tmp_path) as plan:
        for _ in range(20):
            plan.task("right", 5, predicted_s=0.005)
            plan.task("suspect", 10, predicted_s=predicted_s)
    for finding in diagnosed(tmp_path, *kinds).findings:
        assert finding.facts == pytest.approx(
            {"task": "suspect", "device": "cpu", "predicted_s": predicted_s, "measured_s": 0.01}
        )


@pytest.mark.parametrize("workers", [2, 16])
def test_a_straggling_worker(tmp_path, workers):
    with Plan(tmp_path, ["cpu"] * workers) as plan:
        for _ in range(40 * workers):
            plan.task("work", lambda worker: 6 if worker == 1 else 2)
    (finding,) = diagnosed(tmp_path, "straggling_worker").findings
    assert finding.facts == {"worker": "cpu1", "slowdown": pytest.approx(3)}


def test_ready_tasks_queued_behind_one_worker(tmp_path):
    with Plan(tmp_path) as plan:
        for _ in range(40):
            plan.task("work", 5, worker=0)
    assert share(diagnosed(tmp_path, "idle_workers"), "placement") == 0.49


def test_workers_that_start_late(tmp_path):
    with Plan(tmp_path) as plan:
        for k in range(100):
            plan.task("work", 1, delay=0 if k % 10 else 20, worker=k // 10 % 2)
    assert share(diagnosed(tmp_path, "overhead"), "overhead") == 0.66


def two_ranks(folder):
    plans = [Plan(folder, ["cpu"], rank, 2) for rank in (0, 1)]
    for plan in plans:
        plan.writer.sync(0, 0, 0)
    return plans


@pytest.mark.parametrize(("latency", "kinds"), [(0.01, ["serial_chain"]), (20, ["transfer_bound"])])
def test_the_critical_path_crosses_ranks(tmp_path, latency, kinds):
    first, second = plans = two_ranks(tmp_path)
    with first, second:
        after = []
        for turn in range(10):
            here, there = turn % 2, 1 - turn % 2
            task = plans[here].task("turn", 5, after)
            after = [plans[here].send(task, plans[there], there, here, latency)]
    result = diagnosed(tmp_path, *kinds)
    assert result.critical_path_s == pytest.approx(0.05)
    assert result.critical_path == {"tasks": 10, "ranks": [0, 1], "rank_crossings": 9}
    assert result.worker_time_s["transfers"] == pytest.approx(9 * latency / 1000, rel=0.01)
    late = {row["late_rank"]: row["time_s"] for row in result.causes if row["cause"] == "late_rank"}
    waited = (result.worker_time_s["dependencies"] / 2, result.worker_time_s["dependencies"] / 2)
    assert (late[0], late[1]) == pytest.approx(waited, rel=0.2)
    assert result.messages == [
        {"from_rank": 0, "to_rank": 1, "count": 5, "bytes": 40000},
        {"from_rank": 1, "to_rank": 0, "count": 5, "bytes": 40000},
    ]


@pytest.mark.parametrize(
    ("count", "takes", "words"), [(20, 15, "is a straggler"), (60, 5, "share"), (20, 5, None)]
)
def test_a_straggling_rank(tmp_path, count, takes, words):
    first, second = two_ranks(tmp_path)
    with first, second:
        for _ in range(20):
            first.task("work", 5)
        for _ in range(count):
            second.task("work", takes)
    for finding in diagnosed(tmp_path, *["straggling_rank"] * bool(words)).findings:
        assert words in finding.title
        assert finding.facts["rank"] == 1


def test_findings_are_ranked_by_cost(tmp_path):
    with Plan(tmp_path) as plan:
        for _ in range(30):
            plan.task("early", 0.1)
            plan.clock += 10
        for k in range(30, 130):
            plan.task("chained", 8, after=[k])
    diagnosed(tmp_path, "serial_chain", "slow_submitter")


def test_a_prediction_that_is_too_long_costs_no_more_than_its_tasks(tmp_path):
    with Plan(tmp_path) as plan:
        for _ in range(5):
            plan.clock += 20
            plan.task("short", 1, predicted_s=1.0)
    assert diagnosed(tmp_path, "slow_submitter", "wrong_model").findings[1].cost_s < 0.005


def test_free_threaded_python_is_not_blamed_for_a_gil(tmp_path):
    with Plan(tmp_path, gil=False) as plan:
        for k in range(20):
            off_cpu = {"flags": layout.NEEDS_GIL, "cpu_s": 0.005, "sleeps": 3}
            plan.task("dgemm", 10, worker=k % 2, delay=10 if k else 0, **off_cpu)
            plan.wait(layout.GIL_WAIT, plan.taken, plan.start, k % 2)
    result = diagnosed(tmp_path, "overhead")
    assert result.worker_time_s["gil"] == 0
