import gzip
import os
import re
import shutil
from types import SimpleNamespace

import pytest
from outside import shared_data
from support import ROOT, run_python
from trace_samples import (
    chain_of,
    damaged_copies,
    fxt_event,
    fxt_file,
    fxt_opening,
    fxt_task,
    kernel,
    kinds,
    kineto_file,
    rows,
)

import starloom as sl
from starloom.trace import loading
from starloom.trace.recording.writer import Writer
from starloom.trace.schemas import SCHEMAS


def fxt(case, rank=0):
    return shared_data("starpu", "fxt", case, f"prof_file_user_{rank}.gz")


@pytest.mark.parametrize(
    ("files", "why"),
    [
        (lambda: [fxt("mpi2_cholesky"), fxt("mpi2_cholesky_master", 1)], "their run ids are"),
        (lambda: [fxt("cpu_cholesky"), fxt("cpu_flushed")], "both hold rank 0"),
        (lambda: [fxt("cpu_cholesky"), fxt("mpi2_cholesky", 1)], "their rank counts are 1 and 2"),
        (
            lambda: [fxt("mpi2_cholesky"), shared_data("kineto/job128_rank1.json.gz")],
            "their formats are fxt and kineto",
        ),
    ],
)
def test_files_of_different_runs_are_refused(files, why):
    first, second = files()
    with pytest.raises(sl.trace.TraceError) as error:
        sl.trace.load(first, second)
    assert f"{first} and {second} are from different runs: {why}" in str(error.value)


def test_a_missing_rank_is_named_and_its_messages_are_unmatched():
    trace = sl.trace.load(*(fxt("mpi4_same_tag", rank) for rank in (3, 0, 1)))
    assert trace.notes[0].message == "Missing rank 2 of 4."
    messages = sl.trace.summary(trace)["messages"]
    assert (messages["count"], messages["unmatched"]) == (10, 5)
    assert {each["from_rank"] for each in messages["unmatched_list"]} == {2}


@pytest.mark.parametrize("kept", [100, 300, 50_000])
def test_a_truncated_rank_still_merges(tmp_path, kept):
    cut = tmp_path / "prof_file_user_1"
    cut.write_bytes(gzip.decompress(fxt("mpi2_cholesky", 1).read_bytes())[:kept])
    trace = sl.trace.load(fxt("mpi2_cholesky"), cut)
    assert trace.metadata.ranks == (0, 1)
    assert {"truncated", "unmatched"} <= set(kinds(trace))
    assert trace.tasks["rank"].to_pylist().count(0) == 34
    assert min(trace.tasks["start"].to_pylist()) == pytest.approx(432e6, rel=0.01)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "is empty"),
        (b"hello\n", "not a trace of a known format"),
        (bytes(1000), "not a trace of a known format"),
        (b'{"a": 1}', "JSON without `traceEvents`"),
        (b'{"distributedInfo": {}}', "JSON without `traceEvents`"),
        (b"PAR1....", "a Parquet file"),
        (b"PK\3\4....", "an archive"),
        (b"####\n# Performance Model Version\n45\n", "starloom models"),
        (gzip.compress(b"digraph G {}", mtime=0), "Graphviz"),
        (b"\x1f\x8b\x08", "truncated or damaged"),
    ],
)
def test_a_file_of_another_kind_says_what_it_is(tmp_path, content, says):
    (tmp_path / "paje.trace").write_bytes(content)
    with pytest.raises(sl.trace.TraceError, match=rf"paje\.trace .*{says}"):
        sl.trace.load(tmp_path / "paje.trace")


def test_paths_that_hold_no_trace(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, says in (("absent", "No such file"), ("pipe", "is a pipe"), ("", "holds no trace")):
        with pytest.raises(sl.trace.TraceError, match=says):
            sl.trace.load(tmp_path / name)


def test_a_folder_of_folders_names_one_that_holds_traces(tmp_path):
    for name in ("logs", "rank0"):
        (tmp_path / name).mkdir()
    (tmp_path / "rank0" / "t.json").write_text('{"traceEvents": []}')
    with pytest.raises(sl.trace.TraceError, match=r"but .*rank0 does"):
        sl.trace.load(tmp_path)


def test_a_folder_with_starpus_output_beside_its_input_gives_the_input(tmp_path):
    shutil.copy(fxt("cpu_cholesky"), tmp_path / "renamed.json")
    for file in shared_data("starpu/fxt/cpu_cholesky/reference").iterdir():
        shutil.copy(file, tmp_path)
    trace = sl.trace.load(tmp_path, tmp_path / "renamed.json")
    assert (trace.metadata.format, len(trace.tasks), kinds(trace)) == ("fxt", 120, ["skipped"])


def test_a_folder_of_our_runs_gives_the_latest(tmp_path):
    for name in ("old", "new"):
        with Writer(tmp_path) as writer:
            writer.region(name, 5, 9)
    assert rows(sl.trace.load(tmp_path).marks, "name") == [("new",)]


def test_an_outside_reader(tmp_path, monkeypatch):
    def read(source):
        start, end = map(int, source.head.split()[1:])
        tasks = {"id": [1], "name": ["job"], "start": [start], "end": [end]}
        return sl.trace.Trace(sl.trace.Metadata("mine", start_ns=100), tasks=tasks)

    monkeypatch.setattr(loading, "_readers", [*loading._readers])
    sl.trace.register_reader(SimpleNamespace(recognises=lambda s: s.head[:4] == b"mine", read=read))
    (tmp_path / "a").write_bytes(gzip.compress(b"mine 110 150"))
    assert rows(sl.trace.load(tmp_path).tasks, "rank", "start", "end", "worker") == [
        (0, 10, 50, None)
    ]


def test_a_table_is_made_once_and_only_when_used():
    calls = []
    trace = sl.trace.Trace(sl.trace.Metadata("x"), states=lambda: calls.append(1) or {})
    merged = sl.trace.merge([trace])
    sl.trace.summary(merged)
    assert calls == []
    assert merged.states is merged.states
    assert calls == [1]


def test_an_unknown_table_or_column_is_refused():
    with pytest.raises(TypeError, match="no table named 'task'"):
        sl.trace.Trace(sl.trace.Metadata("x"), task={})
    with pytest.raises(TypeError, match="no column named 'begin'"):
        sl.trace.Trace(sl.trace.Metadata("x"), tasks={"begin": []}).table("tasks")


def small_file(kind, folder):
    if kind == "fxt":
        events = [
            *fxt_opening(),
            fxt_event(1100, 0x5203, 0, 1, 99, 0, 77),
            fxt_event(1200, 0x517C, 5, 80, -1, 0, "V"),
            fxt_event(1300, 0x5133, 0, 1, 80, 1, 0, 5),
            fxt_event(1400, 0x5134, 0, 1, 80, 1, 0),
            fxt_event(1500, 0x5118, 77),
            *fxt_task(1, "a", 2000, 2500),
            fxt_event(2600, 0x5205, 256, 0, 3, 8, 1, 0, 0, 77),
            fxt_event(2700, 0x521B, 0, 3, 2, 77, 0),
            fxt_event(2800, 0x5113, 1, 2, 0, 1, "task"),
            fxt_event(2900, 0x511B, 2, 5, 80, 3),
            *fxt_task(2, "b", 3000, 3500),
        ]
        return fxt_file(events)
    if kind == "kineto":
        copy = {**kernel("Memcpy HtoD", bytes=9), "cat": "gpu_memcpy"}
        events = [kernel(), kernel(ts=2000), copy, {**kernel(), "cat": "cpu_op"}]
        return kineto_file(folder / "k", events, distributedInfo={"rank": 0}).read_bytes()
    return sl.trace.write(chain_of(list("abcdefgh")), folder / "p", "paje")[0].read_bytes()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["fxt", "kineto", "paje"])
def test_random_damage_gives_a_trace_or_a_trace_error(tmp_path, kind):
    loaded = 0
    for content in damaged_copies(small_file(kind, tmp_path), 100, seed=100):
        (tmp_path / "damaged").write_bytes(content)
        try:
            trace = sl.trace.load(tmp_path / "damaged")
            sl.trace.summary(trace)
            for name in SCHEMAS:
                trace.table(name).validate(full=True)
            for to in ("perfetto", "paje"):
                sl.trace.write(trace, tmp_path / to, to)
            loaded += 1
        except sl.trace.TraceError:
            pass
    assert loaded


@pytest.mark.thorough
def test_recording_does_not_load_arrow():
    program = "import starloom.trace.recording.writer, starloom.cli; print(*sys.modules)"
    assert "pyarrow" not in run_python(program).stdout.split()


def test_every_table_and_column_is_in_the_manual():
    page = (ROOT / "docs" / "reference" / "trace-files.md").read_text()
    for name, schema in SCHEMAS.items():
        columns = re.search(
            rf"^\| `{name}` \|([^|]*)\|", page.split("### Tables")[1], re.MULTILINE
        )[1]
        assert re.findall(r"\w+", columns) == schema.names
