"""`starloom simulate` on several ranks and on StarPU's traces."""

import json

import pytest
from in_process import invoke
from outside import shared_data
from planted_traces import Plan
from simulated_toys import UNIT, machine, simulate, step
from trace_samples import FXT_CASES

import starloom as sl
from starloom.cli import app
from starloom.replay.graph.simulate import replay_graph
from starloom.replay.running import WhatIf
from starloom.trace import Metadata, Trace, graph
from starloom.trace.recording import layout

NETWORK = sl.Link(0.0, 400 * UNIT)
fill, update = step(0.1, sl.Out, name="fill"), step(1, sl.InOut, name="update")
combine = step(1, sl.In, sl.InOut, name="combine")


def command(*arguments, status=0):
    return invoke(app, "simulate", *arguments, status=status)


def replayed(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def ring(rt):
    """Each tile takes from its neighbour, with a barrier after each lap."""
    old, new = ([sl.empty(40_000, "u1", i % rt.ranks) for i in range(12)] for _ in range(2))
    for tile in old + new:
        fill(tile)
    for _ in range(3):
        for i, tile in enumerate(new):
            update(tile)
            combine(old[i - 1], tile)
        rt.drain()
        old, new = new, old


def cluster(nodes, cpus=1, network=NETWORK):
    return machine(cpus, nodes=nodes, network=network)


@pytest.fixture
def two_nodes(tmp_path):
    simulate(ring, cluster(2), trace=tmp_path / "run")
    return tmp_path / "run"


def test_a_simulated_cluster_is_repeated(two_nodes, tmp_path):
    direct, report = simulate(ring, cluster(2)), replayed(two_nodes, "--trace", tmp_path / "again")
    assert report["makespan_s"] == pytest.approx(direct.makespan_s, rel=0.01)
    assert (report["messages"], report["bytes_moved"]) == (direct.messages_sent, direct.bytes_moved)
    assert report["network"]["bytes_per_s"] == pytest.approx(NETWORK.bytes_per_s, rel=0.01)
    assert replayed(tmp_path / "again")["makespan_s"] == pytest.approx(direct.makespan_s, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "other"),
    [
        (["--cpus", 3], cluster(2, 3)),
        (["--nodes", 1], cluster(1)),
        (["--nodes", 3], cluster(3)),
        (["--nodes", 12], cluster(12)),
        (["--bandwidth", "10kB/s"], cluster(2, network=sl.Link(0, 10_000))),
        (["--latency", 9], cluster(2, network=sl.Link(9, NETWORK.bytes_per_s))),
    ],
)
def test_a_what_if_is_near_simulating_the_program_that_way(two_nodes, flags, other):
    report = replayed(two_nodes, *flags)
    assert report["makespan_s"] == pytest.approx(simulate(ring, other).makespan_s, rel=0.05)
    assert report["nodes"] == other.nodes


def test_one_rank_can_be_dealt_to_several_nodes(tmp_path):
    simulate(ring, machine(), trace=tmp_path / "run")
    report = replayed(tmp_path / "run", "--nodes", 4, "--trace", tmp_path / "four")
    direct = simulate(ring, cluster(4, network=sl.Link(10e-6, 8e9)))
    assert report["makespan_s"] == pytest.approx(direct.makespan_s, rel=0.05)
    assert "no message to time" in report["notes"][-1]
    [_] = (tmp_path / "four").iterdir()
    assert sl.trace.explain(tmp_path / "four").makespan_s == pytest.approx(report["makespan_s"])


def test_data_that_talk_much_stay_together_on_a_slow_network(tmp_path):
    def pairs(rt):
        tiles = [sl.empty(UNIT, "u1") for _ in range(8)]
        for tile in tiles:
            fill(tile)
        for _ in range(5):
            for a, b in zip(tiles[::2], tiles[1::2], strict=True):
                combine(a, b)
                combine(b, a)

    simulate(pairs, machine(), trace=tmp_path)
    report = replayed(tmp_path, "--nodes", 4, "--bandwidth", 100)
    assert (report["messages"], report["makespan_s"]) == (0, pytest.approx(10.2))


def test_a_machine_file_gives_nodes_network_and_costs(two_nodes, tmp_path):
    path = tmp_path / "box.toml"
    cluster(4, 3).save(path)
    cost = '[[cost]]\ntask = "update"\non = "cpu"\narrays = ["uint8[40000]"]\nseconds = 5\n'
    path.write_text(f"{path.read_text()}\n{cost}")
    report = replayed(two_nodes, "--machine", path)
    assert report["makespan_s"] == pytest.approx(0.2 + 3 * 6, rel=0.02)
    assert report["notes"][-1].endswith("combine() on cpu, fill() on cpu.")


def ping_pong(folder, wire=lambda lap: 2):
    with Plan(folder, ["cpu"], ranks=2) as first, Plan(folder, ["cpu"], 1, 2) as second:
        task = first.task("ping", 5)
        for lap in range(10):
            task = second.task("pong", 5, [first.send(task, second, 1, 0, wire(lap))])
            task = first.task("ping", 5, [second.send(task, first, 0, 1, 2)])
    return folder


def test_ranks_are_joined_by_their_messages(tmp_path):
    run = ping_pong(tmp_path, lambda lap: 50 if lap == 3 else 2)
    same = replayed(*run.iterdir())
    assert same["makespan_s"] == pytest.approx(same["recorded_makespan_s"], rel=1e-3)
    assert (same["nodes"], same["messages"], same["bytes_moved"]) == (2, 20, 20 * 8000)
    assert same["network"]["latency_s"] == pytest.approx(0.002, rel=0.1)
    assert replayed(run, "--cpus", 8)["makespan_s"] == pytest.approx(same["makespan_s"])
    # The message that was held up belongs to the recorded network.
    assert replayed(run, "--latency", 0.01)["makespan_s"] == pytest.approx(0.305, rel=0.01)
    assert replayed(run, "--nodes", 1)["makespan_s"] == pytest.approx(0.105, rel=0.01)
    assert "auto on 2 nodes of 1 cpu" in command(run).stdout


def phases(folder, cpus=(1, 1), state=layout.PROGRAM_WAIT, **fields):
    """Twice: 4 tasks on rank 0 and 8 on rank 1, a wait for all, and 30 ms of the program's own."""
    plans = [Plan(folder, ["cpu"] * count, rank, 2) for rank, count in enumerate(cpus)]
    for _ in range(2):
        for plan, count in zip(plans, (4, 8), strict=True):
            for _ in range(count):
                plan.task("work", 10, **fields)
        for plan in plans:
            plan.stop_until(max(plan.free), state)
        resumed = max(plan.clock for plan in plans) + 30
        for plan in plans:
            plan.clock = resumed
    for plan in plans:
        plan.writer.close()
    return folder


@pytest.mark.parametrize(
    ("flags", "seconds"), [([], 0.19), (["--cpus", 8], 0.05), (["--nodes", 4], 0.09)]
)
def test_waits_are_made_again_and_the_programs_own_time_stays(tmp_path, flags, seconds):
    assert replayed(phases(tmp_path), *flags)["makespan_s"] == pytest.approx(seconds, rel=0.02)


def test_a_rank_with_fewer_workers_keeps_its_number(tmp_path):
    assert replayed(phases(tmp_path, (4, 1)))["makespan_s"] == pytest.approx(0.19, rel=0.02)
    assert replayed(tmp_path, "--cpus", 4)["makespan_s"] == pytest.approx(0.07, rel=0.02)


def test_tasks_that_took_turns_gain_from_nodes_and_not_from_workers(tmp_path):
    run = phases(tmp_path, flags=layout.SERIAL)
    assert replayed(run, "--cpus", 8)["makespan_s"] == pytest.approx(0.19, rel=0.02)
    assert replayed(run, "--nodes", 4)["makespan_s"] == pytest.approx(0.09, rel=0.02)


def test_a_full_window_is_not_the_programs_own_time(tmp_path):
    for rank in range(2):
        with Plan(tmp_path, ["cpu"], rank, 2) as plan:
            for _ in range(8):
                plan.stop_until(max(plan.free[0] - 5, plan.clock), layout.HELD_BACK)
                plan.task("work", 10)
    assert replayed(tmp_path, "--cpus", 8)["makespan_s"] == pytest.approx(0.01, rel=0.05)


def foreign(edges, count=3):
    starts = [at * 10**9 for at in range(count)]
    tasks = {"id": range(count), "worker": [0] * count, "start": starts}
    return Trace(
        Metadata("fxt"),
        tasks=tasks | {"end": [start + 10**9 for start in starts], "name": ["f"] * count},
        workers={"worker": [0], "kind": ["cpu"]},
        dependencies=dict(zip(("from_task", "to_task"), zip(*edges, strict=True), strict=True)),
    )


def test_a_join_that_stays_in_the_graph_orders_its_groups(monkeypatch):
    monkeypatch.setattr(graph, "_SPARE_EDGES", -1000)
    trace = foreign([(0, 99), (1, 99), (99, 2), (99, 3)], 4)
    assert sl.trace.task_graph(trace)["after"].to_pylist()[-1] == 4
    for wanted in (WhatIf(cpus=4), WhatIf(nodes=2)):
        stats = replay_graph(trace, "run", wanted).stats
        assert (stats.makespan_s, stats.tasks_by_device) == (2, {"cpu": 4})


def test_a_circle_is_refused():
    with pytest.raises(sl.trace.TraceError, match="in a circle"):
        replay_graph(foreign([(0, 1), (1, 2), (2, 1)]), "run", WhatIf())


@pytest.mark.parametrize("case", FXT_CASES)
def test_starpus_traces_come_within_a_tenth(case):
    folder = shared_data("starpu/fxt", case)
    summary, report = sl.trace.summary(sl.trace.load(folder)), replayed(folder)
    assert report["recorded_makespan_s"] == pytest.approx(summary["makespan_s"])
    assert report["makespan_s"] == pytest.approx(summary["makespan_s"], rel=0.1)
    count = sum(task["count"] for task in summary["tasks"].values())
    assert (sum(report["tasks_by_device"].values()), report["nodes"]) == (count, summary["ranks"])


def test_starpus_trace_is_bound_by_its_work_and_its_critical_path():
    folder = shared_data("starpu/fxt/cpu_cholesky")
    explained = sl.trace.explain(folder)
    one, many = (replayed(folder, "--cpus", n, "--scheduler", "dmdas") for n in (1, 64))
    assert one["makespan_s"] >= explained.worker_time_s["computing"]
    assert explained.critical_path_s <= many["makespan_s"] < explained.makespan_s / 2


def test_what_can_not_be_replayed_is_refused(two_nodes):
    for flags, cause in (
        (["--device-memory", "1GB"], "trace of one rank"),
        (["--bandwidth", "100Gb/s"], "in bytes"),
        (["--latency", "inf"], "finite"),
        (["--cuda", 1], "had no cuda device"),
    ):
        assert cause in command(two_nodes, *flags, status=2).stderr
    paje = shared_data("starpu/paje/opencl_vectors.raw.trace")
    assert "does not say what its tasks depend on" in command(paje, status=2).stderr
