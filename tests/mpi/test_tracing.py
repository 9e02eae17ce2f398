"""The traces of real ranks merge into one run."""

import json

import numpy as np
import pytest
from mpi.programs import add, filled, nap, runtime
from mpi.ranks import on_ranks, run_job
from typer.testing import CliRunner

import starloom as sl
from starloom.trace.recording import layout
from starloom.trace.recording.container import read_file
from starloom.trace.recording.writer import Writer
from starloom.trace.writers.paje_header import START_MESSAGE

LAPS, NAP_S = 4, 0.01
TIMES = {"time", "submitted", "ready", "taken", "start", "end"}


def record(comm, folder):
    """One chain of naps that visits every rank. Returns true on rank 0, once all is written."""
    with runtime(comm, trace=folder):
        tiles = [filled(1, owner, 5000) for owner in range(comm.size)]
        small = [filled(1, owner) for owner in range(comm.size)]
        for step in range(LAPS * comm.size):
            here, there = step % comm.size, (step + 1) % comm.size
            nap(tiles[here], NAP_S)
            add(tiles[here], tiles[there])
            add(small[here], small[there])
    comm.Barrier()
    return comm.rank == 0


def starloom(*arguments):
    from starloom.cli import app

    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def skew(path, offset_s, drift):
    """Rewrite a rank's file as if its clock had been wrong."""
    old = read_file(path)
    path.unlink()
    head = old.header
    with Writer(path.parent, head["rank"], head["ranks"], head["run_id"], old.metadata) as new:
        new.workers((w["name"], w["kind"], w["memory"]) for w in old.declared("worker").values())
        for entry in old.declared("entry").values():
            new.declare("entry", id=entry["id"], name=entry["name"])
        for kind in layout.RECORDS:
            rows = old.records(kind)
            for name in TIMES.intersection(rows.dtype.names):
                times = rows[name]
                times[times > 0] += (offset_s * 1e9 + drift * times[times > 0]).astype(np.int64)
            new.write_records(kind, rows)


@on_ranks(3)
def test_the_folder_shows_one_run(comm, tmp_path):
    if not record(comm, run := tmp_path / "run"):
        return
    hops = LAPS * 3
    summary = starloom("trace", "summary", run)
    assert (summary["ranks"], summary["tasks"]["nap"]["count"]) == (3, hops)
    assert set(summary["tasks"]) == {"fill", "nap", "add"}
    expected = {"count": 2 * hops, "bytes": hops * 40_032, "unmatched": 0, "non_causal": 0}
    assert expected.items() <= summary["messages"].items()

    trace = sl.trace.load(run)
    assert sl.trace.bandwidth(trace).num_rows > 0
    pairs = sl.trace.communication_matrix(trace).to_pydict()
    assert set(zip(pairs["from_rank"], pairs["to_rank"], strict=True)) == {(0, 1), (1, 2), (2, 0)}

    starloom("trace", "convert", run, "--to", "paje", "-o", tmp_path / "run.trace")
    lines = (tmp_path / "run.trace").read_text().splitlines()
    assert sum(line.startswith(f"{START_MESSAGE}\t") for line in lines) == 2 * hops  # the arrows

    # No rank has more than a third of the naps, so this path crosses ranks.
    assert starloom("explain", run)["critical_path_s"] >= hops * NAP_S


@on_ranks(3)
def test_clocks_that_are_offset_and_drift_are_repaired(comm, tmp_path):
    if not record(comm, tmp_path):
        return
    paths = sorted(tmp_path.glob("*.sltrace"))
    truth = sl.trace.load(tmp_path)
    true_s, true_tasks = sl.trace.summary(truth)["makespan_s"], truth.tasks.to_pydict()
    skew(paths[1], 12, 100e-6)
    skew(paths[2], -12, -100e-6)
    syncs = read_file(next(tmp_path.glob("*rank1.sltrace"))).records("syncs")
    assert np.allclose(syncs["time"] / (1 + 100e-6) - syncs["reference"], 12e9, rtol=0.05)

    merged = sl.trace.load(tmp_path)
    messages = merged.messages.to_pydict()
    assert len(messages["sent"]) == 2 * 3 * LAPS
    assert (np.subtract(messages["received"], messages["sent"]) >= 0).all()
    tasks = merged.tasks.to_pydict()
    durations = [np.subtract(found["end"], found["start"]) for found in (tasks, true_tasks)]
    assert np.allclose(*durations, rtol=0.01, atol=2)
    assert sl.trace.summary(merged)["makespan_s"] == pytest.approx(true_s, rel=0.01)


@on_ranks(2)
def test_a_run_that_fails_or_is_traced_on_one_rank_leaves_a_readable_trace(comm, tmp_path):
    def program():
        with runtime(comm, trace=tmp_path / "failed") as rt:
            add(filled(1, 0), filled(1, 1))
            rt.wait()
            assert comm.rank == 0

    with pytest.raises([sl.mpi.RankError, AssertionError][comm.rank]):
        program()
    with runtime(comm, trace=tmp_path / "one" if comm.rank else None):
        add(filled(1, 0), filled(1, 1))
    comm.Barrier()
    if comm.rank == 0:
        for folder in ("failed", "one"):
            assert starloom("trace", "summary", tmp_path / folder)["tasks"]["add"]["count"] == 1


@pytest.mark.thorough
def test_the_demo_traces_every_rank(tmp_path):
    arguments = ["demo", "cholesky", "--n", "512", "--tile", "64", "--trace", tmp_path, "--json"]
    ended = run_job(2, "-m", "starloom", *arguments)
    assert ended.returncode == 0, ended.stderr
    summary = starloom("trace", "summary", tmp_path)
    assert (summary["ranks"], summary["tasks"]["potrf"]["count"]) == (2, 8)
    assert summary["messages"]["count"] == json.loads(ended.stdout)["messages_sent"]
    assert starloom("explain", tmp_path, "-o", tmp_path / "report.html")["critical_path_s"] > 0
