"""The forms of Chrome's trace format, traces of the host alone, bad events, and cycles."""

import gzip
import json
import random

import pytest
from planted_traces import Profile
from trace_samples import kernel, kinds, rows

import starloom as sl

KERNELS = [kernel(f"k{at}", 10**9 + 100 * at, 40) for at in range(10)]
TASKS = [(f"k{at}", 100_000 * at, 100_000 * at + 40_000) for at in range(10)]
LINES = list(map(json.dumps, KERNELS))


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "t").write_text(content if isinstance(content, str) else json.dumps(content))
        return sl.trace.load(tmp_path / "t")

    return load


def spans(table):
    return rows(table, "name", "start", "end")


def call(name, ts, dur, tid=1, pid=1, **more):
    return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, **more}


def as_pairs(events):
    for event in events:
        yield {**event, "ph": "B", "dur": None, "args": {}}
        place = {key: event[key] for key in ("pid", "tid", "args")}
        yield {"ph": "E", "ts": event["ts"] + event["dur"], **place}


FORMS = {
    "a bare list": KERNELS,
    "an open list": "[" + ",\n".join(LINES),
    "an open list with a comma": "[\n" + ",\n".join(LINES) + ",\n",
    "an event a line": "\n".join(LINES),
    "after a long header": {"stackFrames": dict.fromkeys(range(20_000)), "traceEvents": KERNELS},
    "in nanoseconds for display": {"displayTimeUnit": "ns", "traceEvents": [*KERNELS, {}]},
    "begins and ends": list(as_pairs(KERNELS)),
    "in any order": random.Random(0).sample(list(as_pairs(KERNELS)), 20),
    "stripped arguments": [{**event, "args": "__stripped__"} for event in KERNELS],
    "text for numbers": [{**e, "ts": str(e["ts"]), "pid": "GPU 0", "args": None} for e in KERNELS],
    "with what takes no time": [*KERNELS, *({"ph": phase, "id": 1} for phase in "stfNODVvc()")],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(load, form):
    trace = load(FORMS[form])
    assert (spans(trace.tasks), trace.notes) == (TASKS, ())


def test_instants_counters_and_asynchronous_spans(load):
    def edge(phase, name, ts, tid, **ids):
        return {"ph": phase, "cat": "net", "name": name, "pid": 1, "tid": tid, "ts": ts, **ids}

    trace = load(
        [
            call("work", 0, 50),
            *(edge("b", "get", 1, 1, id="0x1"), edge("b", "get", 2, 1, id2={"local": 1})),
            *(edge("e", "get", 60, 2, id="0x1"), edge("e", "get", 70, 3, id2={"local": 1})),
            *(edge("S", "old", 3, 1, id=1), edge("F", "old", 4, 1, id=1), edge("I", "tick", 5, 1)),
            {"ph": "C", "name": "heap", "id": 7, "ts": 6, "args": {"used": "12"}},
            {"ph": "P", "name": "sample", "ts": 7},
        ]
    )
    assert spans(trace.tasks) == [("work", 0, 50_000)]
    assert sorted(spans(trace.marks)) == [
        ("get", 1000, 60_000),
        ("get", 2000, 70_000),
        ("old", 3000, 4000),
        ("tick", 5000, 5000),
    ]
    assert rows(trace.tracks, "name", "value") == [("heap[7] used", 12)]
    assert "stack samples, which are left out" in trace.notes[0].message
    assert sl.trace.explain(trace).makespan_s == 50e-6


def test_a_lost_end_or_begin_costs_only_its_own_span(load):
    edges = ["E early", "B a", "B lost", "E a", "B b", "E b", "B open"]
    trace = load([{"ph": e[0], "name": e[2:], "ts": at} for at, e in enumerate(edges)])
    assert spans(trace.tasks) == [("a", 0, 2000), ("b", 3000, 4000)]
    assert kinds(trace) == ["unfinished"]
    assert all(name in trace.notes[0].message for name in ("3 event", "early", "lost", "open"))


def test_operators_count_once_and_not_what_wraps_them(load):
    events = [call("ProfilerStep#1", 0, 100, cat="user_annotation")]
    for ts in (0, 50):
        events += [call("linear", ts, 40, cat="cpu_op"), call("addmm", ts + 1, 30, cat="cpu_op")]
    trace = load(events)
    assert spans(trace.tasks) == [("linear", 0, 40_000), ("linear", 50_000, 90_000)]
    assert (trace.metadata.format, len(trace.marks), trace.notes) == ("kineto", 3, ())


def test_without_operators_the_tasks_are_the_calls_that_main_makes(load):
    steps = [call("step", 2 + 24 * at, 24) for at in range(4)]
    others = [call("inner", 3, 5), call("run", 0, 80, tid=2), call("child", 0, 9, pid=2, tid=2)]
    trace = load([*steps, call("main", 1, 98), call("<module>", 0, 100), *others])
    counts = {name: row["count"] for name, row in sl.trace.summary(trace)["tasks"].items()}
    assert (counts, trace.metadata.format) == ({"step": 4, "run": 1, "child": 1}, "chrome")
    assert (len(trace.workers), len(sl.trace.explain(trace).workers)) == (3, 2)


def named(what, name, pid, tid=0):
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def test_the_folder_that_jax_writes(tmp_path):
    events = [
        *(named("process", "/host:CPU", 701), named("process", "/device:GPU:1", 2)),
        *(named("thread", "Stream #13(Compute)", 2, 13), named("thread", "XLA Modules", 2, 99)),
        call("fusion", 0, 9, 1, 701, args={"correlation_id": "5"}),
        call("fusion", 10, 30, 13, 2, args={"correlation_id": "5", "hlo_op": "fusion"}),
        *(call("MemcpyD2H", 40, 5, 13, 2), call("jit_step", 10, 35, 99, 2), {}),
    ]
    (folder := tmp_path / "plugins/profile/2026_01_01").mkdir(parents=True)
    for name in ("node.trace.json.gz", "perfetto_trace.json.gz"):
        (folder / name).write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    trace = sl.trace.load(tmp_path)
    assert rows(trace.tasks, "name", "submitted", "start") == [("fusion", 0, 10_000)]
    assert (rows(trace.transfers, "from_memory", "to_memory"), trace.notes) == ([(2, 0)], ())


def test_the_events_of_an_mtia_device(load):
    on_device = {"cat": "mtia_ccp_events", "pid": 9}
    copy = {"direction": "HOST_TO_DEVICE", "size": 64}
    trace = load(
        [
            call("dma_request", 0, 5, **on_device, args=copy),
            *(call("fc", 5, 5, **on_device), call("event_wait", 10, 50, **on_device)),
        ]
    )
    assert spans(trace.tasks) == [("fc", 5000, 10_000)]
    assert rows(trace.transfers, "from_memory", "to_memory", "bytes") == [(0, 10, 64)]


@pytest.mark.parametrize("at", [0, 4, 10])
@pytest.mark.parametrize("between", [",\n", ","])
@pytest.mark.parametrize(
    "damage",
    ["@", '{"ph": "X", "name": "cut', '{"ph": "X", "args": {"a": [[1], 2}}', "{'ph': 'X'}"],
)
def test_an_event_that_is_not_json_costs_only_itself(load, damage, between, at):
    events = between.join([*LINES[:at], damage, *LINES[at:]])
    trace = load(f'{{"traceEvents": [{events}], "baseTimeNanoseconds": 7}}')
    assert spans(trace.tasks) == TASKS
    assert (trace.metadata.extra["base_time_ns"], kinds(trace)) == (7, ["malformed"])


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ('"k4"', r'"pkg\core\m.py"', r"pkg\core\m.py"),
        ('"k4"', '"f("x", "y")"', 'f("x", "y")'),
        ('"k4"', r'"dir\"', "dir\\"),
        ('"device"', '"GB/s": -nan, "Description": , "device"', "k4"),
    ],
)
def test_an_event_whose_fields_can_be_made_out_is_kept(load, old, new, name):
    trace = load("[" + ",\n".join([*LINES[:4], LINES[4].replace(old, new), *LINES[5:]]) + "]")
    assert spans(trace.tasks) == [*TASKS[:4], (name, *TASKS[4][1:]), *TASKS[5:]]
    assert (kinds(trace), len(trace.workers)) == (["salvaged"], 1)
    assert "line 5" in trace.notes[0].message


def test_a_damaged_header_loses_no_event_and_no_rank(load):
    header = r'"traceName": "C:\Users\me", "distributedInfo": {"rank": 3, "pg": "\q"}'
    for text in (f'{{{header}, "traceEvents": EVENTS}}', f'{{"traceEvents": EVENTS, {header}}}'):
        trace = load(text.replace("EVENTS", json.dumps(KERNELS)))
        assert (spans(trace.tasks), trace.metadata.ranks, kinds(trace)) == (
            TASKS,
            (3,),
            ["salvaged"],
        )


@pytest.mark.parametrize("profile", [[], [call("PyTorch Profiler", 10**9, 1000, cat="Trace")]])
@pytest.mark.parametrize(
    "stray",
    [
        kernel("stray", 0, 40),
        kernel("stray", 0, 10**9 + 500),
        kernel("stray", 10**9 + 50, 10**6),
        kernel("stray", 10**9 + 950, 2**32 - 1),
        kernel("stray", 4 * 10**15, 40),
        call("stray", 10**9, 10**13, cat="cpu_op"),
    ],
)
def test_an_impossible_time_does_not_decide_the_makespan(load, stray, profile):
    trace = load([*KERNELS, stray, *profile])
    assert (spans(trace.tasks), kinds(trace)) == (TASKS, ["stray"])
    assert sl.trace.explain(trace).makespan_s == 940e-6


def test_many_kernels_whose_start_was_never_filled_in(load):
    later = [{**event, "ts": event["ts"] + 10**10} for event in KERNELS]
    assert spans(load([*later, *[kernel("stray", 0, 40)] * 9]).tasks) == TASKS


def test_a_long_call_or_kernel_is_no_stray(load):
    assert load([*KERNELS, kernel("long", 10**9 + 1000, 30 * 10**6)]).notes == ()
    quick = [call("quick", 5 + at, 1) for at in range(99)]
    assert (
        load([*quick, call("solve", 200, 6 * 10**8), call("last", 6 * 10**8 + 300, 1)]).notes == ()
    )


def cycle(path, number, rank=None, pid=50, streams=(7,)):
    profile = Profile(origin=60_000 * number, pid=pid)
    for at in range(4):
        profile.kernel("gemm", 5 * at, 5, stream=streams[at % len(streams)])
    profile.save(path, rank, 2)


@pytest.mark.parametrize(
    ("name", "ranked", "new_process"),
    [
        ("node{rank}.170000000{number}.pt.trace.json", False, True),
        ("{number}-{rank}.json", True, False),
        ("{number}-{rank}.json", False, False),
    ],
)
def test_cycles_are_windows_of_one_rank(tmp_path, name, ranked, new_process):
    for rank in (0, 1):
        for number, streams in enumerate([(9,), (7, 9), (7,)]):
            path = tmp_path / name.format(rank=rank, number=number)
            cycle(
                path,
                number,
                rank if ranked else None,
                50 + rank + 9 * number * new_process,
                streams,
            )
    trace = sl.trace.load(tmp_path)
    result = sl.trace.explain(trace)
    assert (trace.metadata.ranks, len(trace.windows), len(trace.workers)) == ((0, 1), 6, 4)
    assert result.makespan_s == sl.trace.summary(trace)["makespan_s"] == 0.06
    assert (result.worker_time_s["computing"], result.findings) == (0.12, [])
    assert len(set(rows(trace.tasks, "rank", "id"))) == 24
    assert trace.tasks["worker"].to_pylist()[:12] == [1] * 4 + [0, 1] * 2 + [0] * 4


def test_files_of_one_rank_that_overlap_or_are_days_apart_are_no_cycles(tmp_path):
    cycle(tmp_path / "a.json", 0, rank=0)
    for number, pid in ((0, 50), (5000, 51)):
        cycle(tmp_path / "b.json", number, rank=0, pid=pid)
        with pytest.raises(sl.trace.TraceError, match="different runs"):
            sl.trace.load(tmp_path)
