import gzip
import struct
from collections import Counter

import pytest
from outside import shared_data
from trace_samples import (
    FXT_CASES,
    expected,
    fxt_event,
    fxt_file,
    fxt_opening,
    fxt_task,
    kinds,
    records,
    rows,
)

import starloom as sl
from starloom.trace.readers import fxt_events

WITH_REFERENCE = [case for case in FXT_CASES if case != "starvz_lu"]


def sample(case):
    return sl.trace.load(shared_data("starpu", "fxt", case), repair=False)


def reference(case, name):
    return records(
        gzip.decompress(shared_data("starpu/fxt", case, "reference", name).read_bytes()).decode()
    )


def ms(value):
    return pytest.approx(value, abs=2e-6)


def job(text):
    rank, _, number = text.rpartition("_")
    return int(rank or 0), int(number)


@pytest.fixture
def load(tmp_path):
    def load(content, name="prof_file_me_0"):
        (tmp_path / name).write_bytes(content)
        return sl.trace.load(tmp_path / name)

    return load


@pytest.mark.parametrize("case", FXT_CASES)
def test_a_sample_matches_its_answers(case):
    trace, answers = sample(case), expected("starpu", "fxt", case)
    report = sl.trace.summary(trace)
    assert report["ranks"] == len(answers["files"])
    for name, file in answers["files"].items():
        rank = int(name.rpartition("_")[2])
        assert trace.metadata.by_rank[rank]["events"] == file["events"]
        own = {
            column: [value for at, value in rows(table, "rank", column) if at == rank]
            for table, column in ((trace.workers, "kind"), (trace.clock_syncs, "time"))
        }
        assert own == {"kind": [k.lower() for k in file["workers"]], "time": file["barriers_ns"]}

    tasks = answers["tasks"]
    assert {name: each["count"] for name, each in report["tasks"].items()} == tasks["by_name"]
    for name, busy in tasks["busy_ms_by_name"].items():
        assert report["tasks"][name]["total_s"] * 1e3 == pytest.approx(busy, abs=2e-5)
    places = Counter(f"{rank}/{worker}" for rank, worker in rows(trace.tasks, "rank", "worker"))
    assert places == tasks["by_rank_and_worker"]
    assert min(trace.tasks["start"].to_pylist()) / 1e6 == ms(tasks["first_start_ms"])
    assert report["makespan_s"] * 1e3 == ms(tasks["makespan_ms"])

    copies = answers["memory_transfers"]
    routes = Counter(f"{a}->{b}" for a, b in rows(trace.transfers, "from_memory", "to_memory"))
    assert routes == copies["count_by_nodes"]
    assert sum(trace.transfers["bytes"].to_pylist()) == copies["bytes"]

    mpi = answers.get("mpi", {"messages": [], "by_pair": {}, "non_positive_durations": 0})
    found = sorted(rows(trace.messages, "from_rank", "to_rank", "tag", "bytes", "sent", "received"))
    assert [(*head, sent / 1e6, received / 1e6) for *head, sent, received in found] == [
        (*head, ms(sent), ms(received))
        for *head, sent, received in sorted(tuple(each.values()) for each in mpi["messages"])
    ]
    assert report["messages"]["non_causal"] == mpi["non_positive_durations"]
    assert mpi["by_pair"] == {
        f"{pair.pop('from_rank')}->{pair.pop('to_rank')}": pair
        for pair in report["messages"]["matrix"]
    }


@pytest.mark.thorough
@pytest.mark.parametrize("case", WITH_REFERENCE)
def test_tasks_agree_with_starpus_converter(case):
    trace = sample(case)
    theirs = {job(r["JobId"]): r for r in reference(case, "tasks.rec.gz") if "WorkerId" in r}
    theirs = {key: r for key, r in theirs.items() if "StartTime" in r and "Handles" in r}
    edges = set(rows(trace.dependencies, "from_rank", "from_task", "to_rank", "to_task"))
    sizes = {(rank, at): size for rank, at, size in rows(trace.data, "rank", "region", "bytes")}
    accesses = rows(trace.accesses, "rank", "task", "region", "mode")
    letters = {"in": "R", "out": "W", "inout": "RW"}
    assert len(theirs) == len(trace.tasks)
    for task in trace.tasks.to_pylist():
        key = task["rank"], task["id"]
        record = theirs[key]
        assert task["name"] == record["Name"]
        assert task["footprint"] == int(record["Footprint"], 16)
        assert (task["flops"] or 0) / 1e9 == pytest.approx(float(record.get("GFlop", 0)), abs=1e-6)
        if "File" in record:
            assert task["source"] == f"{record['File']}:{record['Line']}"
        for column in ("submit", "start", "end"):
            ours = task[column.replace("submit", "submitted")]
            assert ours / 1e6 == ms(float(record[f"{column.title()}Time"]))
        assert task["submitted"] <= task["ready"] <= task["taken"] <= task["start"]
        assert {(*job(each), *key) for each in record.get("DependsOn", "").split()} <= edges
        own = [(str(sizes[r, at]), letters[mode]) for r, t, at, mode in accesses if (r, t) == key]
        assert own == list(zip(record["Sizes"].split(), record["Modes"].split(), strict=True))


@pytest.mark.parametrize("case", ["cpu_cholesky", "mpi2_cholesky_v13", "mpi2_cholesky_master"])
@pytest.mark.thorough
def test_worker_states_agree_with_starpus_converter(case):
    def totals(trace):
        time = Counter()
        for rank, worker, state, start, end in rows(trace.states, *trace.states.column_names):
            if worker >= 0:
                time[rank, worker, state] += end - start
        return time

    ours = totals(sample(case))
    theirs = totals(sl.trace.load(shared_data("starpu/fxt", case, "reference"), repair=False))
    for key in theirs:
        if key[2] in ("sleeping", "fetching input", "pushing output", "initializing"):
            assert ours[key] == pytest.approx(theirs[key], rel=0.02), key


def test_the_size_of_batches_changes_nothing(monkeypatch):
    whole = sample("opencl_vectors")
    tables = {name: whole.table(name).to_pylist() for name in ("tasks", "states", "accesses")}
    chunks = sl.trace.Source.chunks
    monkeypatch.setattr(sl.trace.Source, "chunks", lambda self, size=1001: chunks(self, size))
    monkeypatch.setattr(fxt_events, "_BATCH_BYTES", 3000)
    pieced = sample("opencl_vectors")
    for name, wanted in tables.items():
        assert sorted(pieced.table(name).to_pylist(), key=str) == sorted(wanted, key=str)


def test_every_message_of_a_cholesky_joins_two_tasks():
    for case in ("mpi2_cholesky", "mpi2_cholesky_v13", "mpi2_cholesky_master", "mpi11_cholesky"):
        trace = sl.trace.load(shared_data("starpu", "fxt", case))
        tasks, messages = trace.tasks.to_pylist(), trace.messages.to_pylist()
        carried = set()
        for before, after, at in rows(sl.trace.task_graph(trace), "before", "after", "message"):
            assert tasks[before]["end"] <= tasks[after]["start"]
            assert (at is None) == (tasks[before]["rank"] == tasks[after]["rank"])
            if at is not None:
                assert tasks[before]["end"] <= messages[at]["sent"]
                assert messages[at]["received"] <= tasks[after]["start"]
                carried.add(at)
        assert len(carried) == len(messages)


THREE_TASKS = [
    *fxt_opening(),
    *fxt_task(1, "eight_ch", 2000, 2500),
    fxt_event(2600, 0x7777, 1, 2, 3),
    fxt_event(2601, 0x123456789),
    *fxt_task(2, "é", 3000, 3100),
    *fxt_task(3, "last", 4000, 4700),
]


def test_a_small_file(load):
    trace = load(fxt_file(THREE_TASKS))
    assert rows(trace.tasks, "id", "name", "submitted", "start", "end", "priority", "bytes") == [
        (1, "eight_ch", 997, 1000, 1500, 5, 64),
        (2, "é", 1997, 2000, 2100, 5, 64),
        (3, "last", 2997, 3000, 3700, 5, 64),
    ]
    assert rows(trace.workers, "name", "kind") == [("CPU0", "cpu")]
    assert trace.notes == ()


def test_a_truncated_file_gives_what_it_holds(load):
    content = fxt_file(THREE_TASKS)
    ends = [content.index(event) + len(event) for event in THREE_TASKS if event[17:19] == b"\3Q"]
    for length in range(20, len(content), 13):
        trace = load(content[:length])
        assert len(trace.tasks) == sum(end <= length for end in ends)
        assert kinds(trace)[0] == "truncated"


def test_a_truncated_gzip_stream_gives_what_it_holds(load):
    content = shared_data("starpu/fxt/cpu_flushed/prof_file_user_0.gz").read_bytes()
    trace = load(content[: len(content) // 2])
    assert 100 < len(trace.tasks) < 680
    assert "is truncated" in trace.notes[0].message


def test_a_wrong_gzip_checksum_is_reported(load):
    content = bytearray(gzip.compress(fxt_file(THREE_TASKS)))
    content[-6] ^= 1
    assert "checksum" in load(content).notes[0].message


@pytest.mark.parametrize("declared", [0, 2**64 - 1])
@pytest.mark.parametrize("tail", [b"", bytes(4096)])
def test_a_killed_program_leaves_no_block_size(load, declared, tail):
    trace = load(fxt_file(THREE_TASKS, declared) + tail)
    assert (len(trace.tasks), kinds(trace)) == (3, ["truncated"])


def test_a_task_with_no_name_takes_its_models(load):
    events = [*fxt_task(1, "unknown", 2000, 2500), *fxt_task(2, "unknown", 3000, 3500)]
    trace = load(fxt_file([*fxt_opening(), *events, fxt_event(3600, 0x511C, 2, 77, "model")]))
    assert trace.tasks["name"].to_pylist() == ["unknown", "model"]


def test_a_job_that_runs_twice_is_two_tasks(load):
    events = [*fxt_task(1, "again", 2000, 2500), *fxt_task(1, "again", 3000, 3100)]
    trace = load(fxt_file([*fxt_opening(), *events]))
    assert rows(trace.tasks, "id", "start", "end") == [(1, 1000, 1500), (-2, 2000, 2100)]


def test_a_reused_handle_is_new_data(load):
    events = fxt_opening()
    for number, size in ((1, 80), (2, 800)):
        events.append(fxt_event(2000 * number, 0x517C, 0xBEEF, size, -1, 0, "V"))
        events.append(fxt_event(2000 * number + 1, 0x511B, number, 0xBEEF, size, 3))
    trace = load(fxt_file(events))
    assert rows(trace.data, "region", "bytes") == [(0, 80), (1, 800)]
    assert rows(trace.accesses, "task", "region", "mode") == [(1, 0, "inout"), (2, 1, "inout")]


def test_a_barriers_local_time_replaces_its_timestamp(load):
    trace = load(fxt_file([*fxt_opening(), fxt_event(5000, 0x5203, 0, 1, 9, 4321, 77)]))
    assert trace.clock_syncs["time"].to_pylist() == [4321]


@pytest.mark.parametrize(
    ("barrier", "send", "receive"),
    [
        ((77,), (0, 3, 64, 5, 77), (0, 3, 6, 77)),
        ((0, 77), (256, 0, 3, 64, 5, 9, 0, 77), (0, 3, 6, 77, 9)),
        ((0, 77), (256, 0, 3, 64, 5, -1, 9, 0, 77), (0, 3, 4, 6, 9, 77)),
    ],
    ids=["1.3", "1.4", "master"],
)
def test_a_rank_that_ran_no_task_has_its_messages(load, barrier, send, receive):
    events = [(1, 0x5203, 0, 1, 99, *barrier), (2, 0x5205, *send), (3, 0x521B, *receive)]
    trace = load(fxt_file([fxt_event(*event) for event in events]))
    assert rows(trace.messages, "tag", "bytes", "from_task", "to_task") == [(3, 64, 5, 6)]


def test_cuda_workers_are_named_by_device_and_stream(load):
    devices = (0, 0, 1)
    workers = [fxt_event(9, 0x5100, 0x101, at, d, 1 + d, 0, 1, 80) for at, d in enumerate(devices)]
    assert load(fxt_file(workers)).workers["name"].to_pylist() == ["CUDA0_0", "CUDA0_1", "CUDA1_0"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (struct.pack(">IQQ", 0x10002, 16, 1), "big-endian"),
        (fxt_file([]).replace(b"\1\2", b"\0\2"), "32-bit"),
        (fxt_file([fxt_event(1, 0x320)]), "no StarPU events"),
        (fxt_file([fxt_event(1, 0x5201, 7, 2, 0)]), "rank 7 of 2"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(load, content, cause):
    with pytest.raises(sl.trace.TraceError, match=cause):
        load(content)


def test_a_file_that_changes_after_loading_is_not_mixed_in(load, tmp_path):
    trace = load(fxt_file(THREE_TASKS))
    (tmp_path / "prof_file_me_0").write_bytes(fxt_file(THREE_TASKS[:6]))
    with pytest.raises(sl.trace.TraceError, match="changed after it was loaded"):
        trace.table("states")


def test_a_pause_in_profiling_does_not_count(tmp_path):
    pause = [
        fxt_event(2600, 0x513C, "stop_profiling"),
        fxt_event(90_000, 0x513C, "start_profiling"),
    ]
    tasks = fxt_task(1, "a", 2000, 2500), fxt_task(2, "b", 91_000, 91_300)
    (tmp_path / "f").write_bytes(fxt_file([*fxt_opening(), *tasks[0], *pause, *tasks[1]]))
    trace = sl.trace.load(tmp_path / "f")
    assert (sl.trace.explain(trace).makespan_s, trace.notes) == (800e-9, ())
