import csv
import io
import json
import os
from collections import Counter, defaultdict
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import pytest
from outside import module, shared_data
from trace_samples import (
    ALL_SAMPLES,
    AWKWARD_NAMES,
    chain_of,
    rank,
    records,
    rows,
    run,
)

import starloom as sl
from starloom.text import printable
from starloom.trace import writing
from starloom.trace.paje_names import unescaped
from starloom.trace.schemas import SCHEMAS

QUICK = ("starpu/fxt/mpi11_cholesky", "kineto/mi250_rocm.json.gz")
SAMPLES = [
    pytest.param(case, marks=[] if case in QUICK else [pytest.mark.thorough])
    for case in ALL_SAMPLES
]


def untidy(seed):
    """Spans that overlap, touch, nest, have no length and begin before zero, on two ranks."""
    generator = np.random.default_rng(seed)

    def spans(count, **columns):
        starts = generator.integers(-20, 150, count).tolist()
        lengths = generator.choice([0, 0, 1, 2, 5, 20], count).tolist()
        return [
            {"start": start, "end": start + length, **{k: f(at) for k, f in columns.items()}}
            for at, (start, length) in enumerate(zip(starts, lengths, strict=True))
        ]

    def tables(peer):
        ran = spans(
            40,
            id=int,
            name=lambda at: f"t{at % 3}",
            worker=lambda at: at % 2,
            priority=lambda at: -at,
        )
        return {
            "workers": [
                {"worker": at, "name": f"gpu {at}", "kind": "cuda", "memory": 1} for at in (0, 1)
            ],
            "tasks": [*ran, {"id": 99, "name": "skipped"}],
            "dependencies": [{"from_task": 0, "to_task": 99}],
            "states": spans(
                40, worker=lambda at: at % 4 - 2, state=lambda at: ["idle", "odd", "idle"][at % 3]
            ),
            "marks": spans(20, name=str),
            "transfers": spans(
                9, from_memory=lambda at: at % 2, to_memory=lambda at: 1 - at % 2, bytes=int
            ),
            "evictions": [{"time": 7, "memory": 1, "bytes": 64}],
            "metrics": [{"task": 3, "name": "joules", "value": 1.5}],
            "tracks": [
                {"name": "power", "unit": "W", "time": t, "value": v}
                for t, v in ((3, 9.5), (4, np.nan))
            ],
            "sends": [{"time": time, "to_rank": peer, "tag": 1} for time in (10, 20, 30)],
            "receives": [{"time": time, "from_rank": peer, "tag": 1} for time in (10, 25)],
        }

    return sl.trace.merge([rank(at, **tables(1 - at)) for at in (0, 1)])


def spans_of(table, *columns, zero=0):
    found = rows(table, *columns, "start", "end")
    return Counter(
        (*head, start - zero, end - zero) for *head, start, end in found if end is not None
    )


def first_time(trace):
    names = ("tasks", "states", "marks", "transfers")
    return min([0, *(span[0] for name in names for span in spans_of(trace.table(name)))])


def whole_messages(trace, zero=0):
    found = rows(trace.messages, "from_rank", "to_rank", "sent", "received")
    return Counter((a, b, s - zero, r - zero) for a, b, s, r in found if None not in (s, r))


class Perfetto:
    """A file as Perfetto's schema decodes it, with slices paired as its processor pairs them."""

    def __init__(self, trace, folder):
        schema = module("perfetto.protos.perfetto.trace.perfetto_trace_pb2")
        content = sl.trace.write(trace, folder / "a.pftrace", "perfetto")[0].read_bytes()
        file = schema.Trace.FromString(content)
        file.DiscardUnknownFields()
        assert file.ByteSize() == len(content)
        self.tracks, self.slices, self.counters = {}, [], defaultdict(list)
        self.flows = defaultdict(list)
        events = []
        for packet in file.packet:
            assert packet.trusted_packet_sequence_id
            if packet.HasField("track_descriptor"):
                self.tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            elif packet.HasField("track_event"):
                assert packet.track_event.track_uuid in self.tracks
                events.append((packet.timestamp, packet.track_event))
        stacks = defaultdict(list)
        for time, event in sorted(events, key=lambda each: each[0]):
            track = self.tracks[event.track_uuid]
            process = self.tracks[track.parent_uuid].process.pid - 1
            assert track.HasField("counter") == (event.type == event.TYPE_COUNTER)
            for ends, ids in enumerate((event.flow_ids, event.terminating_flow_ids)):
                for flow in ids:
                    self.flows[flow].append((ends, event.categories[0], process, time))
            if event.type == event.TYPE_COUNTER:
                key = process, track.name, track.counter.unit_name
                self.counters[key].append((time, event.double_counter_value))
            elif event.type == event.TYPE_SLICE_BEGIN:
                stacks[track.uuid].append((time, event))
            else:
                instant = event.type == event.TYPE_INSTANT
                start, begin = (time, event) if instant else stacks[track.uuid].pop()
                self.slices.append((begin, process, start, time))
        assert not any(stacks.values())

    def spans(self, category):
        return Counter(
            (r, e.name, *times) for e, r, *times in self.slices if category in e.categories
        )

    def arrows(self, category):
        found = Counter()
        for (first, kind, source, start), (second, _, target, end) in self.flows.values():
            assert (first, second) == (0, 1)
            if kind == category:
                found[source, target, start, end] += 1
        return found


def check_perfetto(trace, folder):
    file, zero = Perfetto(trace, folder), first_time(trace)
    assert file.spans("task") == spans_of(trace.tasks, "rank", "name", zero=zero)
    assert file.spans("state") == spans_of(trace.states, "rank", "state", zero=zero)
    assert file.spans("transfer").total() == len(trace.transfers)
    assert file.arrows("message") == whole_messages(trace, zero)
    tasks = rows(trace.tasks, "rank", "start")
    assert file.arrows("task") == Counter(
        (tasks[a][0], tasks[b][0], tasks[a][1] - zero, tasks[b][1] - zero)
        for a, b in rows(sl.trace.task_graph(trace), "before", "after")
        if tasks[b][1] is not None
    )
    for at, name, time, value in rows(sl.trace.bandwidth(trace), "rank", "name", "time", "value"):
        assert (time - zero, value) in file.counters[at, name, "B/s"]
    return file


def check_paje(trace, folder):
    main = sl.trace.write(trace, folder, "paje")[0]
    dump = [line.split(", ") for line in run("pj_dump", "--user-defined", main).split("\n")]
    zero = first_time(trace)

    def ns(text):
        return round(float(text) * 1e6)

    def rank_of(name):
        return int(name.split("_")[0]) if name[0].isdigit() else 0

    tasks = Counter(
        (rank_of(r[1]), unescaped(r[7].strip('"')), ns(r[3]), ns(r[4]))
        for r in dump
        if r[0] == "State" and r[2] == "Worker State" and len(r) > 8
    )
    assert tasks == spans_of(trace.tasks, "rank", "name", zero=zero)
    links = [r for r in dump if r[0] == "Link" and r[2] == "MPI communication"]
    found = Counter((rank_of(r[7]), rank_of(r[8]), ns(r[3]), ns(r[4])) for r in links)
    assert found == whole_messages(trace, zero)
    last = {}
    for r in dump:
        if r[0] == "Variable" and r[1].endswith("mpict"):
            assert 0 <= float(r[6]) < np.inf
            last[r[1], r[2]] = float(r[6])
    assert not any(last.values())
    assert len(last) == 2 * len(trace.metadata.ranks) * (trace.metadata.ranks != (0,))

    again = sl.trace.load(main)
    assert spans_of(again.tasks, "rank", "name") == tasks
    assert whole_messages(again) == found
    return dump


@pytest.mark.parametrize("case", SAMPLES)
def test_every_sample_converts(case, tmp_path):
    trace = sl.trace.load(shared_data(case))
    check_perfetto(trace, tmp_path)
    check_paje(trace, tmp_path)
    edges = run("gvpr", 'BEG_G { printf("%d", nEdges($G)); }', tmp_path / "dag.dot")
    assert int(edges) >= len(sl.trace.task_graph(trace)) * (not len(trace.messages))
    table = list(csv.DictReader(io.StringIO(run("rec2csv", tmp_path / "tasks.rec"))))
    assert len(table) == len(trace.tasks)
    sl.trace.write(trace, tmp_path / "tables", "parquet")
    for name in SCHEMAS:
        back = pq.read_table(tmp_path / "tables" / f"{name}.parquet")
        assert back.schema.equals(SCHEMAS[name])
        assert back.to_pylist() == trace.table(name).to_pylist()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2, 3))]
)
def test_untidy_spans_keep_their_times(seed, tmp_path, monkeypatch):
    for each in ("perfetto", "paje_file", "columns"):
        monkeypatch.setattr(f"starloom.trace.writers.{each}.BATCH_ROWS", 1 << 16 if seed else 32)
    monkeypatch.setattr("starloom.trace.writers.paje_file._FEW", 20 * seed)
    trace = untidy(seed)
    zero = first_time(trace)
    file = check_perfetto(trace, tmp_path)
    assert file.spans("mark") == spans_of(trace.marks, "rank", "name", zero=zero)
    assert file.counters[1, "power", "W"] == [(3 - zero, 9.5)]
    assert file.spans("eviction").total() == 2
    details = [
        {a.name: a.int_value or a.double_value for a in e.debug_annotations}
        for e, *_ in file.slices
    ]
    assert details.count({"id": 3, "priority": -3, "joules": 1.5}) == 2

    dump = check_paje(trace, tmp_path)
    assert Counter(r[2] for r in dump if r[0] == "State")["Mark"] == 40
    assert {"0_CUDA0_0", "1_CUDA0_1"} <= {r[-1] for r in dump if r[0] == "Container"}


def test_paje_speaks_starpus_vocabulary(tmp_path):
    folder = shared_data("starpu/fxt/mpi2_cholesky")
    trace = sl.trace.load(folder)
    files = sl.trace.write(trace, tmp_path / "out", "paje")
    assert [f.name for f in files] == [
        "paje.trace",
        "tasks.rec",
        "data.rec",
        "comms.rec",
        "dag.dot",
    ]
    text = files[0].read_text()
    lines = [line.split("\t") for line in text.splitlines() if line[0] not in "%#"]
    times = [float(line[1]) for line in lines if int(line[0]) >= 7]
    assert times == sorted(times)
    assert '""' not in text
    assert ["7", "0.0", "1_w0", "W", "1_t0", "1_CPU0"] in lines
    assert Counter(line[2] for line in lines if line[0] == "23") == {"MPIL": 20}
    assert {"bwi_mpi", "bwo_mpi", "nready"} <= {line[3] for line in lines if line[0] == "13"}
    first = next(line for line in lines if line[0] == "20")
    assert first[1:6] == ["432.062314", "0_w0", "WS", '"tile_potrf"', "294912"]
    assert first[7:13] == ["a485fbc2", "0" * 16, "0_1", "0_1", "2", "0.002359"]
    peak = max(float(line[4]) for line in lines if line[0] == "13" and line[3] == "bwo_mpi")
    assert peak == pytest.approx(max(sl.trace.bandwidth(trace)["value"].to_pylist()) / 1e6)

    again = sl.trace.load(files[0])
    columns = "rank", "worker", "state"
    assert spans_of(trace.states, *columns) - spans_of(again.states, *columns) == Counter()

    tasks, data, comms = (records(file.read_text()) for file in files[1:4])
    gemm = next(task for task in tasks if task["JobId"] == "0_15")
    assert (gemm["Name"], gemm["Modes"], gemm["StartTime"]) == ("tile_gemm", "R R RW", "509.234152")
    names = {task["JobId"]: (task["MPIRank"], task["Name"]) for task in tasks}
    assert [names[job] for job in gemm["DependsOn"].split()] == [("1", "tile_trsm")] * 2
    assert set(gemm["Handles"].split()) <= {each["Handle"] for each in data}
    assert (len(tasks), len(data), len(comms)) == (56, 42, 20)
    edges = [line.strip() for line in files[4].read_text().splitlines() if "->" in line]
    assert {'"task_0_1"->"mpi_0_0"', '"task_0_1"->"task_0_4"'} <= set(edges)


def test_names_stay_text_in_perfetto(tmp_path):
    file = check_perfetto(chain_of(AWKWARD_NAMES), tmp_path)
    assert {name for _, name, _ in file.counters} == set(AWKWARD_NAMES)


def test_names_stay_text_in_paje_and_its_companions(tmp_path):
    check_paje(chain_of(AWKWARD_NAMES), tmp_path)
    for name in ("tasks.rec", "data.rec"):
        table = csv.DictReader(io.StringIO(run("rec2csv", tmp_path / name)))
        assert [unescaped(row["Name"]) for row in table] == AWKWARD_NAMES
    for file in tmp_path.iterdir():
        assert file.read_text().replace("\n", "").replace("\t", "").isprintable()


def test_names_stay_text_in_graphviz(tmp_path):
    (file,) = sl.trace.write(chain_of(AWKWARD_NAMES), tmp_path / "a.dot", "dot")
    assert sum("->" in line for line in file.read_text().split("\n")) == len(AWKWARD_NAMES) - 1
    picture = ElementTree.fromstring(run("dot", "-Tsvg", file))
    groups = [group for group in picture.findall(".//{*}g") if group.get("class") == "node"]
    drawn = [group.findtext("{*}text", "").replace("\xa0", " ") for group in groups]
    assert drawn == [*map(printable, AWKWARD_NAMES[:-1]), AWKWARD_NAMES[-1][:197] + "..."]


def test_a_parquet_file_holds_one_table_and_says_where_it_is_from(tmp_path):
    trace = chain_of(AWKWARD_NAMES)
    for name, column in (("run", "source"), ("tracks", "unit")):
        (file,) = sl.trace.write(trace, tmp_path / f"{name}.parquet", "parquet")
        table = pq.read_table(file)
        assert table[column].to_pylist() == AWKWARD_NAMES
        about = json.loads(table.schema.metadata[b"starloom"])
        assert (about["version"], about["run_id"], about["ranks"]) == (1, "run", [0])


def test_a_simulated_run_stays_labelled_and_a_gz_name_compresses(tmp_path):
    trace = sl.trace.Trace(sl.trace.Metadata("test", simulated=True))
    main = sl.trace.write(trace, tmp_path / "paje.trace.gz", "paje")[0]
    assert main.read_bytes()[:2] == b"\x1f\x8b"
    assert sl.trace.summary(sl.trace.load(main))["simulated"]
    assert Perfetto(trace, tmp_path).tracks[1].process.process_name == "rank 0 (simulated)"


def test_an_empty_trace_converts(tmp_path):
    check_perfetto(rank(0, 1), tmp_path)
    check_paje(rank(0, 1), tmp_path)
    assert "digraph" in run("dot", "-Tcanon", tmp_path / "dag.dot")


def test_what_is_not_ours_to_replace_is_kept(tmp_path):
    trace = chain_of(["a", "b"])
    main = sl.trace.write(trace, tmp_path / "one.paje", "paje")[0]
    sl.trace.write(trace, tmp_path / "two.paje", "paje")
    with pytest.raises(sl.trace.TraceError, match="one of the traces being converted"):
        sl.trace.write(sl.trace.load(main), main, "dot")
    (tmp_path / "dag.dot").write_text("digraph G {}")
    with pytest.raises(sl.trace.TraceError, match="would be lost"):
        sl.trace.write(trace, tmp_path, "paje")
    assert (tmp_path / "dag.dot").read_text() == "digraph G {}"


def test_an_outside_writer_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def content():
        yield b"half"
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(writing, "_writers", {**writing._writers})
    sl.trace.register_writer("mine", lambda trace, path: {path: content()})
    (tmp_path / "out").write_text("old")
    with pytest.raises(sl.trace.TraceError, match="No space left"):
        sl.trace.write(rank(0), tmp_path / "out", "mine")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("names", [["a", "b"], AWKWARD_NAMES[:7]], ids=["plain", "awkward"])
def test_a_recorded_run_converts(tmp_path, names):
    def add(x: sl.InOut):
        x += 1

    x = np.zeros(4)
    with sl.Runtime(2, 0, 0, trace=tmp_path / "run") as rt:
        for name in names * 3:
            sl.task(name=name)(add)(x)
    trace = sl.trace.load(tmp_path / "run")
    report = sl.trace.summary(trace)
    assert {name: each["count"] for name, each in report["tasks"].items()} == dict.fromkeys(
        names, 3
    )
    assert 0 < report["makespan_s"] == pytest.approx(rt.stats().makespan_s, abs=0.5)
    assert check_perfetto(trace, tmp_path).arrows("task").total() == 3 * len(names) - 1
    check_paje(trace, tmp_path)
