import gzip
import json
import re

import pytest
from outside import shared_data
from trace_samples import KINETO_CASES, expected, kernel, kinds, kineto_file, rows

import starloom as sl
from starloom.trace.readers import json_stream

BASE = 1_711_964_646_000_000_000


def union(spans):
    total, reached = 0, 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


@pytest.mark.parametrize("case", KINETO_CASES)
def test_a_sample_matches_its_answers(case):
    trace, answers = sl.trace.load(shared_data("kineto", case)), expected("kineto")[case]
    report, metadata = sl.trace.summary(trace), trace.metadata
    spans = rows(trace.tasks, "start", "end")
    nccl = [each for name, each in report["tasks"].items() if name.startswith("nccl")]
    top, most = next(iter(report["tasks"].items()))
    places = [
        name.removeprefix("GPU").split(" stream ") for name in trace.workers["name"].to_pylist()
    ]
    del answers["sha256"]
    assert answers == {
        "rank": metadata.ranks[0] if metadata.names_rank else None,
        "world_size": metadata.world_size,
        "base_time_ns": metadata.extra["base_time_ns"],
        "event_count": sum(metadata.extra["events_by_phase"].values()),
        "events_by_phase": metadata.extra["events_by_phase"],
        "complete_events_by_category": metadata.extra["spans_by_category"],
        "kernel_count": len(spans),
        "kernel_total_ns": sum(end - start for start, end in spans),
        "kernel_busy_ns": union(spans),
        "first_kernel_start_unix_ns": metadata.unix_ns + min(spans)[0],
        "kernel_span_ns": round(report["makespan_s"] * 1e9),
        "kernel_devices": sorted({int(device) for device, _ in places}),
        "kernel_streams": sorted({int(stream) for _, stream in places}),
        "distinct_kernel_names": len(report["tasks"]),
        "kernels_with_launch": len(spans) - trace.tasks["submitted"].null_count,
        "nccl_kernel_count": sum(each["count"] for each in nccl),
        "nccl_kernel_total_ns": round(sum(each["total_s"] for each in nccl) * 1e9),
        "memcpy_count": len(trace.transfers),
        "memcpy_total_ns": sum(end - start for start, end in rows(trace.transfers, "start", "end")),
        "top_kernel": {
            "name": top,
            "count": most["count"],
            "total_ns": round(most["total_s"] * 1e9),
        },
    }


def test_host_events_are_marks_and_copies_know_their_ends():
    trace = sl.trace.load(shared_data("kineto", "mi250_rocm.json.gz"))
    assert trace.marks["category"].to_pylist().count("cpu_op") == 70
    assert len(trace.marks) == 96
    assert set(rows(trace.transfers, "from_memory", "to_memory", "bytes")) == {(0, 3, None)}
    assert trace.workers["kind"].to_pylist() == ["hip"]


def test_two_ranks_meet_on_unix_time():
    files = [shared_data("kineto", f"job128_rank{rank}.json.gz") for rank in (1, 0)]
    trace = sl.trace.load(*files)
    for rank in (0, 1):
        first = min(start for at, start in rows(trace.tasks, "rank", "start") if at == rank)
        answers = expected("kineto")[f"job128_rank{rank}.json.gz"]
        assert trace.metadata.unix_ns + first == answers["first_kernel_start_unix_ns"]
    assert [note.message for note in trace.notes] == ["Missing ranks 2-127 of 128."]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.mark.parametrize(
    ("written", "ns"),
    [
        ("1716423322422880.181", 1716423322422880181),
        ("1716423322422880.1", 1716423322422880100),
        ("1716423322422880.18149", 1716423322422880181),
        ("1.716423322422880181e15", 1716423322422880181),
        ('"1716423322422880"', 1716423322422880000),
    ],
)
def test_a_timestamp_keeps_every_digit(path, written, ns):
    path.write_text(json.dumps({"traceEvents": [kernel(ts=4321)]}).replace("4321", written))
    assert sl.trace.load(path).metadata.unix_ns == ns


@pytest.mark.parametrize("spell", [float, str])
def test_whole_numbers_in_another_spelling(path, spell):
    event = kernel(stream=spell(7), correlation=spell(3), device=spell(1))
    trace = sl.trace.load(kineto_file(path, [event], distributedInfo={"rank": spell(2)}))
    assert rows(trace.workers, "rank", "name") == [(2, "GPU1 stream 7")]


def test_the_layout_of_2021(path):
    old = {"ph": "X", "cat": "Kernel", "name": "k", "pid": 1, "tid": "stream 7", "ts": 9, "dur": 2}
    launch = {"ph": "X", "cat": "Runtime", "name": "cudaLaunchKernel", "ts": 5, "dur": 1}
    trace = sl.trace.load(
        kineto_file(path, [{**e, "args": {"correlation": 3}} for e in (old, launch)])
    )
    assert rows(trace.tasks, "submitted", "start", "end") == [(0, 4000, 6000)]
    assert trace.workers["name"].to_pylist() == ["GPU1 stream 7"]


def test_kernels_follow_each_other_on_a_stream(path):
    events = [kernel("c", 30), kernel("a", 10), kernel("other", 15, stream=8), kernel("b", 20)]
    trace = sl.trace.load(kineto_file(path, events))
    names = trace.tasks["name"].to_pylist()
    edges = rows(sl.trace.task_graph(trace), "before", "after")
    assert [(names[before], names[after]) for before, after in edges] == [("a", "b"), ("b", "c")]


def test_counters_are_tracks(path):
    sample = {"ph": "C", "name": "sm", "ts": 1002, "args": {"active": 0.5, "unit": "%"}}
    trace = sl.trace.load(kineto_file(path, [kernel(), sample]))
    assert rows(trace.tracks, "name", "time", "value") == [("sm active", 2000, 0.5)]


def test_a_trace_with_no_span_says_so(path):
    trace = sl.trace.load(kineto_file(path, [{"ph": "i", "name": "tick", "ts": 5}]))
    assert (len(trace.tasks), len(trace.marks), kinds(trace)) == (0, 1, ["no_tasks"])


def test_what_kineto_writes_against_the_json_standard_is_read(path):
    text = json.dumps({"traceEvents": [kernel("NAME", occupancy=float("nan")), kernel("\ud800")]})
    path.write_bytes(text.encode().replace(b"NAME", b"a\tb\xff").replace(b"}]", b"},]"))
    assert sl.trace.load(path).tasks["name"].to_pylist() == ["a\tb\ufffd", "\\ud800"]


def test_malformed_events_are_counted(path):
    bad = [
        7,
        None,
        {},
        kernel(ts=None),
        kernel(dur=-1),
        kernel(ts=1e300),
        kernel(correlation=2**70),
    ]
    trace = sl.trace.load(kineto_file(path, [*bad, kernel()]))
    assert rows(trace.tasks, "start", "end") == [(0, 5000)]
    assert "7 malformed" in trace.notes[0].message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(path, encoding):
    text = kineto_file(path, [kernel("é")]).read_text()
    path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    trace = sl.trace.load(path)
    assert (trace.tasks["name"].to_pylist(), trace.notes) == (["é"], ())


def in_pieces(text, size):
    pieces = (text[at : at + size] for at in range(0, len(text), size))
    stream = json_stream.JsonStream(pieces, re.compile(r',\s*(?=\{"ph")'), re.compile("$"))
    assert stream.next_is("{")
    return {k: list(v) if k == "traceEvents" else v for k, v in stream.members("traceEvents")}


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_damage_is_skipped_whatever_the_size_of_pieces(size):
    good = json.dumps(kernel())
    found = in_pieces(f'{{"traceEvents": [{good}, {{"a": @}},\n{good}, [@]], "z": 1}}', size)
    damage = [json_stream.Damaged(1, '{"a": @},\n'), json_stream.Damaged(2, "[@]")]
    assert found == {"traceEvents": [kernel(), damage[0], kernel(), damage[1]], "z": 1}


@pytest.mark.parametrize("size", [1, 2, 7, 64])
def test_the_size_of_pieces_changes_nothing(size):
    whole = {"a": [1, 'x\\"é😀', True, None], "traceEvents": [kernel(), {}, 12345], "z": BASE}
    text = json.dumps(whole, indent=2).replace(":", " :")
    assert in_pieces(text, size) == whole


def test_a_truncated_file_gives_what_it_holds(path):
    events = [kernel(f"k{at}", 1000 + 10 * at) for at in range(3)]
    text = json.dumps({"traceEvents": events, "baseTimeNanoseconds": BASE})
    ends = [text.index(json.dumps(event)) + len(json.dumps(event)) for event in events]
    for length in range(len(text) - 1, 15, -7):
        path.write_text(text[:length])
        trace = sl.trace.load(path)
        assert len(trace.tasks) == sum(end <= length for end in ends)
        assert "is truncated" in trace.notes[0].message
        assert trace.metadata.unix_ns is None  # part of a base is no base


def test_a_truncated_gzip_stream_gives_what_it_holds(path):
    content = gzip.compress(
        json.dumps({"traceEvents": [kernel(ts=n) for n in range(999)]}).encode()
    )
    path.write_bytes(content[: len(content) // 2])
    trace = sl.trace.load(path)
    assert 100 < len(trace.tasks) < 999
    assert kinds(trace) == ["truncated"]


@pytest.mark.parametrize("damage", ["@", "[" * 100_000, "1" * 10_000], ids=["sign", "deep", "long"])
def test_damage_is_reported_with_its_line(path, damage):
    good = json.dumps(kernel())
    path.write_text(f'{{"traceEvents": [\n{good},\n{damage},\n{good}]}}')
    trace = sl.trace.load(path)
    assert len(trace.tasks) == 2
    assert "not valid JSON at line 3" in trace.notes[0].message


def test_a_value_has_a_size_limit(path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_VALUE_CHARACTERS", 1000)
    trace = sl.trace.load(kineto_file(path, [kernel(), kernel("x" * (3 << 20)), kernel()]))
    assert (len(trace.tasks), kinds(trace)) == (2, ["malformed"])


def test_files_that_name_no_rank_are_numbered_in_order(tmp_path):
    for number in (2, 10):
        kineto_file(tmp_path / f"w{number}.json", [kernel(f"k{number}")], baseTimeNanoseconds=BASE)
    trace = sl.trace.load(tmp_path)
    assert rows(trace.tasks, "rank", "name") == [(0, "k2"), (1, "k10")]
    assert kinds(trace) == ["numbered"]


def test_ranks_of_different_times_are_of_different_runs(tmp_path):
    def pair(seconds):
        for rank in (0, 1):
            header = {"distributedInfo": {"rank": rank}, "baseTimeNanoseconds": BASE}
            kineto_file(tmp_path / f"{rank}.json", [kernel(ts=rank * seconds * 10**6)], **header)
        return sl.trace.load(tmp_path)

    assert kinds(pair(0)) == []
    assert kinds(pair(60)) == ["disjoint"]
    with pytest.raises(sl.trace.TraceError, match=r"different runs.*24 hour"):
        pair(86400)


@pytest.mark.parametrize("run", [1, 20, 300])
def test_a_wrong_guess_at_where_events_end_changes_nothing(monkeypatch, run):
    monkeypatch.setattr(json_stream, "_RUN", run)
    events = [{"a": 1}, {"name": "}, {"}, {"b": 2}, {"args": [{"c": 3}, {"d": 4}]}] * 9
    whole = {"traceEvents": events, "after": events}
    assert in_pieces(json.dumps(whole), 500) == whole
