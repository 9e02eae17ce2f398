"""The figures of an explanation, against sums that are slow and plainly right."""

import functools
import random

import numpy as np
import pytest
from outside import shared_data
from planted_traces import Plan, ns, records

import starloom as sl
from starloom.trace.analysis.spans import Spans
from starloom.trace.arrays import number_keys
from starloom.trace.recording import layout


@pytest.mark.parametrize("seed", range(20))
def test_spans_behave_as_sets(seed):
    rng = np.random.default_rng(seed)

    def instants(starts, ends):
        return {t for start, end in zip(starts, ends, strict=True) for t in range(start, end)}

    def drawn():
        starts = rng.integers(0, 60, rng.integers(0, 8))
        ends = starts + rng.integers(-2, 12, len(starts))
        return Spans.of(starts, ends), instants(starts, ends)

    (a, in_a), (b, in_b) = drawn(), drawn()
    for spans, expected in [(a | b, in_a | in_b), (a & b, in_a & in_b), (a - b, in_a - in_b)]:
        assert instants(spans.starts, spans.ends) == expected
        assert spans.total == len(expected)
        assert spans.within(np.array([20]), np.array([40])) == len(expected & set(range(20, 40)))


def test_keys_of_any_size_are_told_apart():
    huge = np.array([2**64 - 1, 0, 2**63, 2**64 - 1, 2**63 - 1], np.uint64)
    assert number_keys(huge, huge, np.array([1, 1, 1, 1, 2])).tolist() == [0, 1, 2, 0, 3]


@pytest.mark.parametrize("seed", range(10))
def test_bounds_and_parts_of_random_graphs(tmp_path, seed):
    rng, graph = random.Random(seed), {}
    with Plan(tmp_path, ["cpu"] * 3) as plan:
        for k in range(60):
            after, takes = rng.sample(range(1, k + 1), min(k, rng.randrange(4))), rng.randint(1, 9)
            plan.clock += rng.choice([0, 0, 0, 12])
            graph[plan.task("work", takes, after)] = takes, after

    @functools.cache
    def longest(task):
        takes, after = graph[task]
        return takes + max(map(longest, after), default=0)

    result = sl.trace.explain(tmp_path)
    assert result.critical_path_s == pytest.approx(max(map(longest, graph)) / 1000)
    assert result.work_bound_s == pytest.approx(sum(takes for takes, _ in graph.values()) / 3000)
    assert result.lower_bound_s == max(result.critical_path_s, result.work_bound_s)
    for worker in result.workers:
        assert sum(worker["time_s"].values()) == pytest.approx(result.makespan_s)
        assert min(worker["time_s"].values()) >= 0
        assert worker["time_s"]["unexplained"] == 0


def test_the_path_runs_through_a_group_of_any_size(tmp_path):
    with Plan(tmp_path, ["cpu"]) as plan:
        for mode in (layout.IN, layout.REDUCE):
            for k in range(100):
                plan.task("work", 7 if k == 50 else 1, uses=[(mode, 0)])
    result = sl.trace.explain(tmp_path)
    assert (result.critical_path_s, result.critical_path["tasks"]) == (pytest.approx(0.014), 2)


def two_kinds_of_task(plan):
    for _ in range(10):
        plan.task("gemm", 100, worker=0, delay=0, flops=4e9)
        plan.task("copy", 50, worker=1, delay=0)


def test_power_is_shared_out_and_labelled_as_an_estimate(tmp_path):
    with Plan(tmp_path) as plan:
        two_kinds_of_task(plan)
        for name, share in (("power", 1), ("power package-0", 0.8)):
            plan.writer.track(name, "W", 0, 100 * share)
            plan.writer.track(name, "W", ns(500), 60 * share)
    result = sl.trace.explain(tmp_path)
    totals = result.joules, result.gflops, result.gflop_per_joule
    assert totals == pytest.approx((80, 40, 0.5), rel=1e-3)
    gemm, copy = result.tasks
    figures = gemm["gflops"], gemm["mean_joules"], gemm["gflop_per_joule"], copy["mean_joules"]
    assert figures == pytest.approx((40, 5.5, 4 / 5.5, 2.5), rel=1e-3)
    assert (copy["gflops"], copy["gflop_per_joule"]) == (None, None)
    assert gemm["joules_source"] == "power curve"
    assert "GFLOP/J (est.)" in str(result)


def test_a_meter_counts_once_and_for_its_own_device(tmp_path):
    for rank in (0, 1):
        with Plan(tmp_path, ["cpu", "cuda"], rank, 2) as plan:
            two_kinds_of_task(plan)
            plan.writer.sync(0, 0, 0)
            plan.writer.track("power cpu", "W", 0, 100)
            plan.writer.track("power cuda1", "W", 0, 300)
    result = sl.trace.explain(tmp_path)
    assert result.joules == pytest.approx(700)
    assert [row["mean_joules"] for row in result.tasks] == pytest.approx([5, 15])


def test_metrics_are_averaged_over_the_tasks_that_have_them(tmp_path):
    with Plan(tmp_path) as plan:
        two_kinds_of_task(plan)
        plan.writer.metric(0, "page-faults")
        plan.writer.metric(1, "energy", "J")
        values = records(
            "metrics", 4, task=[1, 3, 1, 99], metric=[0, 0, 1, 0], value=[10, 30, 2, 7]
        )
        plan.writer.write_records("metrics", values)
    result = sl.trace.explain(tmp_path)
    gemm, copy = result.tasks
    assert gemm["metrics"]["page-faults"] == {"mean": 20, "unit": "", "tasks": 2}
    assert (gemm["mean_joules"], gemm["gflop_per_joule"]) == (2, 2)
    assert (copy["metrics"], copy["mean_joules"], result.joules) == ({}, None, None)
    assert "page-faults/task" in str(result)


def test_a_cycle_is_reported_and_not_followed():
    trace = sl.trace.Trace(
        sl.trace.Metadata("other"),
        tasks={"id": [1, 2], "worker": [0, 0], "start": [0, 10], "end": [10, 20]},
        dependencies={"from_task": [1, 2], "to_task": [2, 1]},
    )
    result = sl.trace.explain(trace)
    assert result.critical_path_s is None
    assert "cycle" in result.notes[0]
    assert "(unnamed)" in result.html()


def test_a_run_that_took_no_time():
    tasks = {"id": [1], "worker": [0], "start": [5], "end": [5]}
    result = sl.trace.explain(sl.trace.Trace(sl.trace.Metadata("other"), tasks=tasks))
    assert (result.makespan_s, result.findings) == (0, [])
    assert result.verdict in str(result).replace("\n", " ")
    assert result.verdict in result.html()


@pytest.mark.parametrize(
    ("sample", "kind"),
    [
        ("starpu/fxt/cpu_cholesky", None),
        ("starpu/fxt/opencl_vectors", "transfer_bound"),
        ("starpu/fxt/starvz_lu", "serial_chain"),
        ("starpu/fxt/mpi11_cholesky", "transfer_bound"),
        ("kineto/a100_ddp_nccl_rank0.json.gz", "slow_submitter"),
    ],
)
def test_other_tools_traces(sample, kind):
    trace = sl.trace.load(shared_data(sample))
    result, summary = sl.trace.explain(trace), sl.trace.summary(trace)
    assert next((finding.kind for finding in result.findings), None) == kind
    assert 0 < result.critical_path_s <= result.lower_bound_s <= result.makespan_s
    assert result.makespan_s >= summary["makespan_s"]
    assert len(trace.transfers) or result.makespan_s == summary["makespan_s"]
    assert sum(row["total_s"] for row in result.tasks) == pytest.approx(
        sum(row["total_s"] for row in summary["tasks"].values())
    )
    total = result.makespan_s * len(result.workers)
    assert sum(result.worker_time_s.values()) == pytest.approx(total)
    assert result.worker_time_s["unexplained"] < 0.05 * total
    assert (result.critical_path["rank_crossings"] > 0) == (summary["ranks"] > 1)
    assert "Runtime(" not in str(result)
    # Its messages of 8 kB took 41 ms each, which no layout would cure.
    assert ("has a free core" in " ".join(str(result).split())) == ("mpi11" in sample)


def test_a_trace_without_dependencies_says_what_it_cannot_know():
    result = sl.trace.explain(shared_data("starpu/fxt/cpu_cholesky/reference/paje.trace.gz"))
    assert (result.critical_path_s, result.critical_path) == (None, None)
    assert result.lower_bound_s == result.work_bound_s
    assert result.worker_time_s["dependencies"] == 0 < result.worker_time_s["unexplained"]
    assert "critical path is unknown" in result.notes[0]
