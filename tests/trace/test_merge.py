from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from outside import shared_data
from trace_samples import FXT_CASES, fxt_event, fxt_file, fxt_opening, fxt_task, kinds, rank, rows

import starloom as sl
from starloom.trace import graph
from starloom.trace.recording.writer import Writer

SECOND = 10**9
ENDS = "from_rank", "to_rank", "tag", "sent", "received"


def send(time, to, tag=0, size=1000, task=None):
    return {"time": time, "to_rank": to, "tag": tag, "bytes": size, "task": task}


def receive(time, source, tag=0, task=None):
    return {"time": time, "from_rank": source, "tag": tag, "task": task}


def task(number, start, end):
    return {"id": number, "name": "t", "worker": 0, "start": start, "end": end}


def merged(*tables, repair=True):
    """The ranks share a clock."""
    sync = [{"barrier": 0, "time": 0}]
    ranks = [rank(at, len(tables), clock_syncs=sync, **each) for at, each in enumerate(tables)]
    return sl.trace.merge(ranks, repair=repair)


def relay(ranks, hops, seed, latency=2000):
    """The true (rank, start, end) of tasks that each send to the next one."""
    generator = np.random.default_rng(seed)
    now, at, tasks = 10**6, 0, []
    for _ in range(hops):
        length = int(generator.integers(10**5, 10**8))
        tasks.append((at, now, now + length))
        now += length + latency
        at = (at + int(generator.integers(1, ranks))) % ranks
    return tasks


def observed(truth, clocks, noise, measured=False):
    """Each rank's tables as its own clock saw them. Ranks leave a barrier `noise` ns apart."""
    generator = np.random.default_rng(1)
    tables = [defaultdict(list) for _ in clocks]
    for number, (at, start, end) in enumerate(truth):
        tables[at]["tasks"].append(task(number, clocks[at](start), clocks[at](end)))
    for number, ((source, _, sent), (target, received, _)) in enumerate(pairwise(truth)):
        tables[source]["sends"].append(send(clocks[source](sent), target, task=number))
        tables[target]["receives"].append(receive(clocks[target](received), source, 0, number + 1))
    for at, clock in enumerate(clocks):
        for barrier, time in enumerate((0, truth[-1][2] + 10**6)):
            left = clock(time + int(generator.integers(noise + 1)))
            reference = clocks[0](time) if measured else None
            tables[at]["clock_syncs"].append(
                {"barrier": barrier, "time": left, "reference": reference}
            )
    return [rank(at, len(clocks), clocks[at](-(10**6)), **each) for at, each in enumerate(tables)]


def skewed(offset, ppm):
    return lambda time: 10**15 + offset + time + round(time * ppm / 1e6)


def durations(trace):
    return {
        (r, n): end - start for r, n, start, end in rows(trace.tasks, "rank", "id", "start", "end")
    }


def assert_causal(trace):
    assert all(sent <= received for sent, received in rows(trace.messages, "sent", "received"))
    spans = rows(trace.tasks, "start", "end")
    edges = rows(sl.trace.task_graph(trace), "before", "after")
    assert edges
    assert all(spans[before][1] <= spans[after][0] for before, after in edges)


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("noise", [0, 300_000])
def test_clocks_12_s_apart_and_drifting_by_100_ppm(measured, noise):
    truth = relay(4, 300, seed=noise)
    clocks = [skewed(0, 0), skewed(12 * SECOND, 100), skewed(-12 * SECOND, -100), skewed(0, 100)]
    trace = sl.trace.merge(observed(truth, clocks, noise, measured))
    assert_causal(trace)
    true = {(at, number): end - start for number, (at, start, end) in enumerate(truth)}
    assert durations(trace) == pytest.approx(true, rel=0.001)
    # Drift alone, uncorrected, would need a repair of over a millisecond.
    assert trace.metadata.repair_ns <= 3 * noise
    assert len(trace.messages) == 299


def test_recorded_ranks_with_such_clocks_are_one_run(tmp_path):
    clocks = [skewed(0, 0), skewed(12 * SECOND, 100)]
    for at, clock in enumerate(clocks):
        with Writer(tmp_path, at, 2, "run") as writer:
            for barrier, time in enumerate((0, 100 * SECOND)):
                writer.sync(barrier, clock(time), clocks[0](time))
            for second in range(1, 100):
                writer.region("step", clock(second * SECOND), clock(second * SECOND + 10**8))
                writer.sent(1 - at, 0, 8, clock(second * SECOND))
                writer.received(1 - at, 0, 8, clock(second * SECOND + 2000))
    trace = sl.trace.load(tmp_path)
    flights = [received - sent for sent, received in rows(trace.messages, "sent", "received")]
    assert flights == pytest.approx([2000] * 198, abs=2)
    lengths = [end - start for start, end in rows(trace.marks, "start", "end")]
    assert lengths == pytest.approx([10**8] * 198, abs=2)
    assert trace.notes == ()


def test_noise_in_a_short_run_does_not_stretch_its_tasks():
    truth = [(0, 10**6, 2 * 10**6), (1, 3 * 10**6, 4 * 10**6)]
    trace = sl.trace.merge(observed(truth, [skewed(0, 0), skewed(12 * SECOND, 100)], 3 * 10**6))
    assert list(durations(trace).values()) == pytest.approx([10**6] * 2, rel=0.01)
    assert_causal(trace)


def test_a_rank_that_lost_its_last_barrier_does_not_distort_the_others():
    barriers = [{"barrier": 0, "time": SECOND}, {"barrier": 1, "time": 2 * SECOND}]
    early = rank(0, start_ns=0, clock_syncs=barriers[:1])
    work = [task(1, SECOND, 2 * SECOND)]
    late = rank(1, start_ns=SECOND - 5, clock_syncs=barriers, tasks=work)
    assert rows(sl.trace.merge([early, late]).tasks, "start", "end") == [(SECOND, 2 * SECOND)]


def test_ranks_with_no_synchronisation_say_so():
    assert kinds(sl.trace.merge([rank(0), rank(1)])) == ["unaligned"]


@pytest.mark.parametrize("seed", range(5))
def test_clocks_that_wander_are_repaired_with_durations_kept(seed):
    def wandering(phase):
        return lambda time: time + round(10**6 * np.sin(time / SECOND + phase))

    ranks = observed(relay(5, 200, seed), [wandering(at) for at in range(5)], 0)
    before, after = sl.trace.merge(ranks, repair=False), sl.trace.merge(ranks)
    assert "non_causal" in kinds(before)
    assert kinds(after) == ["repaired"]
    assert_causal(after)
    assert durations(after) == durations(before)
    moved = after.tasks["start"].to_numpy() - before.tasks["start"].to_numpy()
    assert 0 <= moved.min() < moved.max() == after.metadata.repair_ns


def test_the_repair_is_the_least_that_will_do():
    trace = merged(
        {"sends": [send(100, 1)]},
        {"receives": [receive(70, 0)], "sends": [send(200, 2)], "tasks": [task(1, 10, 20)]},
        {"receives": [receive(221, 1)]},
        {"tasks": [task(1, 10, 20)]},
    )
    assert rows(trace.messages, "sent", "received") == [(100, 101), (231, 232)]
    assert rows(trace.tasks, "start", "end") == [(41, 51), (10, 20)]
    assert sl.trace.summary(trace)["repair_s"] == 31e-9
    assert "ranks 1-2 moved later, by up to 31 ns" in trace.notes[0].message


def test_a_task_that_runs_across_a_repair_keeps_its_duration():
    trace = merged(
        {"receives": [receive(10, 1)], "sends": [send(600, 1)]},
        {"sends": [send(0, 0)], "receives": [receive(500, 0)], "tasks": [task(1, 400, 900)]},
    )
    assert rows(trace.messages, "sent", "received") == [(0, 10), (600, 601)]
    assert rows(trace.tasks, "start", "end") == [(400, 900)]


def test_what_no_clock_explains_is_left_and_counted():
    trace = merged(
        {"receives": [receive(10, 1)], "sends": [send(20, 1), send(30, 2)]},
        {"receives": [receive(10, 0)], "sends": [send(20, 0)]},
        {"receives": [receive(5, 0)]},
    )
    assert sl.trace.summary(trace)["messages"]["non_causal"] == 1
    assert kinds(trace) == ["repaired", "non_causal"]


@pytest.mark.parametrize("case", [case for case in FXT_CASES if "mpi" in case or "lu" in case])
def test_a_sample_is_causal_and_its_bandwidth_sound(case):
    folder = shared_data("starpu", "fxt", case)
    trace, raw = sl.trace.load(folder), sl.trace.load(folder, repair=False)
    assert_causal(trace)
    assert durations(trace) == durations(raw)
    assert (trace.metadata.repair_ns > 0) == (case in ("mpi4_cholesky", "mpi11_cholesky"))
    curves, carried = defaultdict(list), defaultdict(int)
    for at, name, *point in rows(sl.trace.bandwidth(trace), "rank", "name", "time", "value"):
        curves[at, name].append(point)
    for source, target, size in rows(trace.messages, "from_rank", "to_rank", "bytes"):
        carried[source, "bandwidth out"] += size
        carried[target, "bandwidth in"] += size
    assert curves.keys() == carried.keys()
    for key, points in curves.items():
        times, values = np.array(points).T
        assert values.min() == values[-1] == 0
        assert values.max() < 1e11
        assert (values[:-1] * np.diff(times)).sum() / 1e9 == pytest.approx(carried[key])


def test_bandwidth_adds_up_while_messages_overlap():
    sends = [send(0, 1, 1, 4000), send(1000, 1, 2, 1000), send(9000, 1, 3, 500), send(9500, 1, 4)]
    receives = [receive(4000, 0, 1), receive(3000, 0, 2), receive(9000, 0, 3)]
    curves = sl.trace.bandwidth(merged({"sends": sends}, {"receives": receives}))
    times, values = [0, 1000, 3000, 4000, 9000, 9500], [1e9, 1.5e9, 1e9, 0, 1e9, 0]
    assert rows(curves, "rank", "name", "time", "value") == [
        (*whose, time, pytest.approx(value))
        for whose in ((1, "bandwidth in"), (0, "bandwidth out"))
        for time, value in zip(times, values, strict=True)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_pairing_is_first_in_first_out_for_each_source_destination_and_tag(seed):
    generator = np.random.default_rng(seed)
    tables = [defaultdict(list) for _ in range(3)]
    queues = defaultdict(lambda: ([], []))
    for time in generator.permutation(400).tolist():
        source, target = generator.integers(3, size=2).tolist()
        tag = int(generator.choice([0, 1 << 32, 1 << 62]))
        side = int(generator.integers(2))
        queues[source, target, tag][side].append(time)
        if side:
            tables[target]["receives"].append(receive(time, source, tag))
        else:
            tables[source]["sends"].append(send(time, target, tag))
    wanted = set()
    for key, (sent, received) in queues.items():
        padded = ([*sorted(times), *[None] * 400] for times in (sent, received))
        wanted |= {(*key, *pair) for pair in zip(*padded, strict=False) if pair != (None, None)}
    found = rows(merged(*tables, repair=False).messages, *ENDS)
    assert (len(found), set(found)) == (len(wanted), wanted)


def test_unmatched_messages_are_listed():
    trace = merged(
        {"sends": [send(5, 1, 7), send(6, 1, 8)]},
        {"receives": [receive(9, 0, 8), receive(10, 0, 9)]},
    )
    report = sl.trace.summary(trace)["messages"]
    assert (report["count"], report["bytes"], report["unmatched"]) == (1, 1000, 2)
    assert [tuple(each.values()) for each in report["unmatched_list"]] == [
        (0, 1, 7, 1000, 5e-9, None),
        (0, 1, 9, None, None, 1e-8),
    ]
    assert report["matrix"] == [{"from_rank": 0, "to_rank": 1, "count": 1, "bytes": 1000}]


@pytest.mark.thorough
def test_more_ranks_than_starpus_converter_takes(tmp_path):
    count = 130
    for at in range(count):
        base = at * SECOND
        events = [
            *fxt_opening(base),
            fxt_event(base + 100, 0x5203, at, count, 99, 0, 77),
            *fxt_task(1, "work", base + 200, base + 300),
            fxt_event(base + 400, 0x5205, 256, (at + 1) % count, 1 << 40, 8, 1, 0, 0, 77),
            fxt_event(base + 500, 0x521B, (at - 1) % count, 1 << 40, -1, 77, 0),
        ]
        (tmp_path / f"prof_file_me_{at}").write_bytes(fxt_file(events))
    trace = sl.trace.load(tmp_path)
    ring = {(at, (at + 1) % count, 1 << 40, 400, 500) for at in range(count)}
    assert set(rows(trace.messages, *ENDS)) == ring
    assert trace.tasks["rank"].to_pylist() == list(range(count))


def edges(*pairs):
    return [{"from_task": before, "to_task": after} for before, after in pairs]


def test_a_message_is_an_edge_to_each_task_that_waited_for_it():
    trace = merged(
        {"tasks": [task(1, 0, 5)], "dependencies": edges((1, 50)), "sends": [send(6, 1, task=50)]},
        {
            "tasks": [task(1, 10, 11), task(2, 11, 12)],
            "dependencies": edges(
                (60, 61), (61, 1), (61, 2), (1, 2), (1, 2), (70, 71), (71, 70), (71, 2)
            ),
            "receives": [receive(9, 0, task=60)],
        },
    )
    assert rows(trace.dependencies, *trace.dependencies.column_names)[-1] == (
        0,
        50,
        1,
        60,
        "message",
        0,
    )
    found = rows(sl.trace.task_graph(trace), "before", "after", "message")
    assert found == [(0, 1, 0), (0, 2, 0), (1, 2, None)]


def test_a_join_of_large_groups_stays_a_node(monkeypatch):
    monkeypatch.setattr(graph, "_SPARE_EDGES", 0)
    joined = edges(*((at, 999) for at in range(100)), *((999, at) for at in range(100, 200)))
    trace = rank(0, tasks=[task(at, 0, 1) for at in range(200)], dependencies=joined)
    found = rows(sl.trace.task_graph(trace), "before", "after")
    assert len(found) == 200
    assert all(200 in edge for edge in found)
