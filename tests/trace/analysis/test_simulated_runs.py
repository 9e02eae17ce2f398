"""Faults that need GPUs or a cluster, planted in the simulator."""

import numpy as np
import pytest

import starloom as sl

GPU = """
[cpu]
workers = 2
[[device]]
kind = "cuda"
memory_bytes = 8e6
link = { bytes_per_s = 1e9 }
[[cost]]
task = "kernel"
on = "cuda"
seconds = 5e-4
"""
CLUSTER = """
nodes = 3
network = { latency_s = 5e-3, bytes_per_s = 1e9 }
[cpu]
workers = 2
"""
CLUSTER += "".join(f'[[cost]]\ntask = "{n}"\non = "cpu"\nseconds = 1e-3\n' for n in ("make", "use"))


@sl.task(on="cuda")
def kernel(x: sl.InOut):
    pass


@sl.task
def make(x: sl.Out):
    pass


@sl.task
def use(x: sl.In, y: sl.Out):
    pass


def simulated(folder, machine, program, brought_home_s=0):
    (folder / "machine.toml").write_text(f"version = 1\n{machine}")
    with sl.Runtime(simulate=sl.Machine.load(folder / "machine.toml"), trace=folder) as rt:
        program(rt)
    result = sl.trace.explain(folder)
    assert result.makespan_s == pytest.approx(rt.stats().makespan_s + brought_home_s)
    assert result.worker_time_s["unexplained"] == result.worker_time_s["overhead"] == 0
    assert "simulated" in result.notes[0]
    return result, [finding.kind for finding in result.findings]


@pytest.mark.parametrize(
    ("tiles", "sweeps", "kinds"),
    [(4, 50, []), (40, 1, ["transfer_bound"]), (12, 10, ["eviction_thrash"])],
)
def test_sweeps_over_tiles_on_a_gpu(tmp_path, tiles, sweeps, kinds):
    data = [np.zeros(125_000) for _ in range(tiles)]

    def program(rt):
        for _ in range(sweeps):
            for tile in data:
                kernel(tile)
            rt.drain()

    result, found = simulated(tmp_path, GPU, program, min(tiles, 8) * 0.001)
    assert found == kinds, result
    assert result.work_bound_s == pytest.approx(tiles * sweeps * 5e-4)
    assert "cuda0 memory" in result.html()


def test_a_message_that_two_tasks_wait_for_round_a_ring(tmp_path):
    def program(rt):
        make(x := sl.empty(1000, float, owner=0))
        for hop in range(1, 9):
            spare, y = (sl.empty(1000, float, owner=hop % 3) for _ in range(2))
            use(x, spare)
            use(x, x := y)

    result, found = simulated(tmp_path, CLUSTER, program)
    assert found == ["transfer_bound"], result
    assert result.critical_path == {"tasks": 9, "ranks": [0, 1, 2], "rank_crossings": 8}
    assert result.worker_time_s["transfers"] == pytest.approx(16 * 5e-3, rel=0.01)
    assert [pair["count"] for pair in result.messages] == [3, 3, 2]
    assert "Communication matrix" in result.html()


@pytest.mark.parametrize(
    ("owners", "kinds"), [([0, 1, 2], []), ([0, 1, 1, 1, 2], ["straggling_rank"])]
)
def test_a_node_with_more_than_its_share(tmp_path, owners, kinds):
    result, found = simulated(
        tmp_path, CLUSTER, lambda rt: [make(sl.empty(8, float, owner=o)) for o in owners * 20]
    )
    assert found == kinds, result
    assert [finding.facts["rank"] for finding in result.findings] == [1] * len(kinds)
