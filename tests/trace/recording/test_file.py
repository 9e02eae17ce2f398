import gzip
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from outside import GIL_IS_OFF
from planted_traces import records

import starloom as sl
from starloom.trace.recording import layout, reader
from starloom.trace.recording.container import latest_run, read_file
from starloom.trace.recording.writer import Writer
from starloom.trace.schemas import SCHEMAS

SAMPLE = Path(__file__).with_name("version1.sltrace")


def some_tasks(first, count):
    ids = np.arange(first, first + count)
    return records("tasks", count, id=ids, start=10 * ids, end=10 * ids + 5)


def read(path):
    return reader.read(sl.trace.Source(path))


def write_everything(folder):
    with Writer(folder, 1, 2, "sample", {"scheduler": "dmda"}) as writer:
        writer.write_records(
            "tasks",
            records(
                "tasks",
                4,
                id=[2, 1, 3, 4],
                submitted=[110, 100, 120, 130],
                ready=[200, 100, 0, 300],
                taken=[210, 140, 0, 310],
                start=[220, 150, 0, 310],
                end=[2**53 + 1, 200, 0, 320],
                priority=[-7, 0, 0, 0],
                predicted_s=[0.5, np.nan, np.nan, np.nan],
                cpu_s=[0.25, np.nan, np.nan, np.nan],
                sleeps=[3, 0, 0, 0],
                entry=[9, 8, 8, 0],
                site=[5, 5, 5, 0],
                worker=[1, 0, 0, 0],
                outcome=[layout.FAILED, layout.RAN, layout.SKIPPED, layout.INTERNAL],
                flags=[layout.NEEDS_GIL, 0, 0, 0],
            ),
        )
        writer.write_records(
            "accesses",
            records(
                "accesses",
                3,
                task_and_mode=[1 << 3 | layout.OUT, 2 << 3 | layout.IN, 3 << 3 | layout.AFTER],
                value=[40, 41, 1],
            ),
        )
        writer.write_records("regions", records("regions", 2, region=[40, 41], bytes=[64, 8]))
        writer.write_records("overlaps", records("overlaps", 1, first=40, second=41))
        writer.write_records(
            "waits",
            records("waits", 2, start=[1, 3], end=[2, 4], thread=[1, layout.PROGRAM], what=[1, 3]),
        )
        writer.write_records("metrics", records("metrics", 1, task=2, metric=6, value=12.0))
        writer.workers([("cpu0", "cpu", 0), ("cuda0", "cuda", 1)])
        writer.memories([("host", None), ("cuda0", 4096)])
        writer.declare("entry", id=8, name="fill")
        sizes = {"footprint": "8xf8", "bytes": 64, "flops": 1e9}
        writer.declare("entry", id=9, name='a "b"\n\udc80é', implementation="cuda", **sizes)
        writer.declare("site", id=5, where="main.py:3")
        writer.metric(6, "page-faults")
        writer.transfer(0, 1, 64, 201, 209, task=2)
        writer.eviction(1, 64, 400, True)
        writer.region("solve", 90, 500)
        writer.sent(0, 2**40, 64, 205, 4)
        writer.received(0, 7, 8, 305)
        writer.sync(0, 50, 55)
        writer.track("power", "W", 100, 42.5)
        writer.memory_used(1, 209, 64)
        writer.note("window", np.int64(16))
    return writer.path


@pytest.mark.parametrize("origin", ["written now", "stored sample", "gzipped"])
def test_everything_that_is_recorded_is_read_back(tmp_path, origin):
    path = SAMPLE if origin == "stored sample" else write_everything(tmp_path)
    if origin == "gzipped":
        path.write_bytes(gzip.compress(path.read_bytes()))
    trace = read(path)

    def rows(table, columns):
        return [
            tuple(row.values()) for row in trace.table(table).select(columns.split()).to_pylist()
        ]

    assert not trace.notes
    facts = trace.metadata
    assert (facts.ranks, facts.world_size, facts.run_id) == ((1,), 2, "sample")
    assert (facts.scheduler, facts.extra["window"], facts.start_ns) == ("dmda", 16, 90)
    assert rows("tasks", "id name worker submitted ready taken start end outcome") == [
        (1, "fill", 0, 100, 100, 140, 150, 200, "done"),
        (2, 'a "b"\n\\udc80é', 1, 110, 200, 210, 220, 2**53 + 1, "failed"),
        (3, "fill", None, 120, None, None, None, None, "skipped"),
    ]
    assert rows("tasks", "predicted_s cpu_s priority source flops bytes interpreted")[:2] == [
        (None, None, 0, "main.py:3", None, None, False),
        (0.5, 0.25, -7, "main.py:3", 1e9, 64, True),
    ]
    assert rows("dependencies", "from_task to_task kind") == [(1, 2, "data"), (2, 3, "after")]
    assert rows("accesses", "task region mode") == [(1, 40, "out"), (2, 41, "in")]
    assert rows("data", "region bytes") == [(40, 64), (41, 8)]
    assert rows("workers", "name kind memory") == [("cpu0", "cpu", 0), ("cuda0", "cuda", 1)]
    assert rows("memories", "name capacity") == [("host", None), ("cuda0", 4096)]
    assert rows("states", "worker state start end") == [
        (1, "bookkeeping" if GIL_IS_OFF and path != SAMPLE else "waiting for the GIL", 1, 2),
        (-1, "held back", 3, 4),
        (0, "bookkeeping", 310, 320),
    ]
    assert rows("transfers", "from_memory to_memory bytes start end task") == [
        (0, 1, 64, 201, 209, 2)
    ]
    assert rows("evictions", "memory bytes time written_back") == [(1, 64, 400, True)]
    assert rows("marks", "name start end worker") == [("solve", 90, 500, -1)]
    assert rows("sends", "rank to_rank tag bytes time task") == [(1, 0, 2**40, 64, 205, 4)]
    assert rows("receives", "from_rank tag bytes time task") == [(0, 7, 8, 305, None)]
    assert rows("clock_syncs", "barrier time reference") == [(0, 50, 55)]
    assert rows("tracks", "name unit time value") == [
        ("power", "W", 100, 42.5),
        ("cuda0 memory", "B", 209, 64.0),
    ]
    assert rows("metrics", "task name value") == [(2, "page-faults", 12.0)]


def test_a_file_cut_anywhere_gives_what_it_holds_and_says_so(tmp_path):
    whole, path, counts = SAMPLE.read_bytes(), tmp_path / "cut", []
    for size in range(len(layout.MAGIC), len(whole), 17):
        path.write_bytes(whole[:size])
        try:
            trace = read(path)
        except sl.trace.TraceError as error:
            assert "truncated" in str(error)  # noqa: PT017
            assert not counts
            continue
        assert [note.kind for note in trace.notes] == ["truncated"]
        counts.append({name: len(trace.table(name)) for name in SCHEMAS}["tasks"])
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", layout.RECORDS)
def test_any_bytes_survive_packing_in_order(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(layout, "MAX_CHUNK_BYTES", 3000)
    rng, size = np.random.default_rng(0), layout.RECORDS[kind][1].itemsize
    batches = [rng.bytes(count * size) for count in (1, 1000, 2, 3)]
    batches.append(np.array([0, 2**31, 2**32 - 1, 2**31 - 1, 0] * size, "<u4").tobytes())
    with Writer(tmp_path) as writer:
        for batch in batches:
            writer.write_records(kind, batch)
    assert read_file(writer.path).records(kind).tobytes() == b"".join(batches)


def test_packing_is_as_documented(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write_records("overlaps", records("overlaps", 2, first=[3, 2], second=[0, 150]))
    assert writer.path.read_bytes()[:-12].endswith(bytes([6, 0, 1, 0xAC, 0x02]))


def test_damage_is_never_read_as_data(tmp_path):
    with Writer(tmp_path) as writer:
        for first in (1, 4, 7):
            writer.write_records("tasks", some_tasks(first, 3))
            writer.flush()
    whole = writer.path.read_bytes()
    second = whole.index(b"TASK", whole.index(b"TASK") + 1)
    for position in range(second + 4, whole.index(b"TASK", second + 1), 3):
        damaged = bytearray(whole)
        damaged[position] ^= 0x10
        path = tmp_path / f"{position}"
        path.write_bytes(damaged)
        trace = read(path)
        assert trace.tasks["id"].to_pylist() == [1, 2, 3]
        assert "truncated" in trace.notes[0].message


def test_a_later_version_is_refused_and_an_unknown_chunk_is_skipped(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "trace"
    path.write_bytes(whole[:8] + b"\x02" + whole[9:])
    with pytest.raises(sl.trace.TraceError, match=r"version 2.*Upgrade"):
        read(path)
    path.write_bytes(
        whole[:-12] + layout.CHUNK.pack(b"NEWS", 3, zlib.crc32(b"abc")) + b"abc" + whole[-12:]
    )
    trace = read(path)
    assert (len(trace.tasks), trace.notes) == (3, ())


def test_an_earlier_run_is_kept_and_the_latest_is_chosen(tmp_path):
    paths = []
    for run_id, rank in [("a", 1), ("a", 0), ("b", 0), ("a", 1), ("a", 0)]:
        with Writer(tmp_path, rank, 2, run_id) as writer:
            writer.write_records("tasks", some_tasks(1, len(paths) + 1))
        paths.append(writer.path)
    assert [path.name[:6] for path in paths] == ["run001", "run001", "run002", "run003", "run003"]
    assert [len(read(path).tasks) for path in paths] == [1, 2, 3, 4, 5]
    files, note = latest_run(sorted(tmp_path.iterdir()))
    assert set(files) == set(paths[3:])
    assert "3 runs" in note.message


def test_threads_record_and_flush_at_once_without_loss(tmp_path):
    def record(thread):
        for k in range(3000):
            writer.region(f"{thread} {k}", k, k + 1, thread)
            if k % 100 == 0:
                writer.flush()

    with Writer(tmp_path) as writer:
        threads = [threading.Thread(target=record, args=(n,)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    marks = read(writer.path).marks.to_pylist()
    assert len(marks) == 12000
    assert all(mark["name"] == f"{mark['worker']} {mark['start']}" for mark in marks)


def test_the_buffer_is_bounded_without_a_flush(tmp_path, monkeypatch):
    monkeypatch.setattr("starloom.trace.recording.writer._BUFFER_BYTES", 8000)
    with Writer(tmp_path) as writer:
        for first in range(1, 1000, 10):
            writer.write_records("tasks", some_tasks(first, 10))
        assert len(read_file(writer.path).records("tasks")) >= 900


@pytest.mark.parametrize("warnings", ["default", "error"])
@pytest.mark.thorough
def test_a_full_disk_warns_once_and_keeps_what_was_written(tmp_path, warnings):
    program = """if True:
        import resource, sys
        from starloom.trace.recording.writer import Writer
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with Writer(sys.argv[1]) as writer:
            for _ in range(200):
                writer.write_records("tasks", bytes(800))
                writer.flush()
        print("finished", "pyarrow" in sys.modules)
    """
    done = subprocess.run(
        [sys.executable, "-B", "-W", warnings, "-c", program, tmp_path],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.stdout == "finished False\n"
    assert done.stderr.count("TraceWarning") == 1
    assert 800 < len(read(next(tmp_path.iterdir())).tasks) < 1000


def test_more_regions_than_the_recorder_remembers_are_noted(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write_records("regions", records("regions", 600_000, region=np.arange(600_000)))
    assert [note.kind for note in read(writer.path).notes] == ["many_regions"]


def test_misuse_raises_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        Writer(tmp_path / "file")
    with Writer(tmp_path) as writer, pytest.raises(ValueError, match="not whole tasks records"):
        writer.write_records("tasks", bytes(81))
