"""Runs that spill to the disk."""

import pytest
from planted_traces import Plan
from support import add, fill

import starloom as sl
from starloom.trace.recording import layout


def planted(folder, wait, note=True, steps=40):
    """Each task takes 3 ms, after its worker has waited `wait` ms for its pages."""
    with Plan(folder) as plan:
        for step in range(steps):
            delay = wait * (step // 2 % 2)
            plan.task("sweep" if delay else "small", 3, worker=step % 2, delay=delay + 0.002)
            if delay:
                plan.wait(layout.TRANSFER_WAIT, plan.taken, plan.taken + delay, step % 2)
        if note is True:
            note = {"written_bytes": 3 * 10**9, "read_bytes": 2 * 10**9, "seconds": wait / 50}
        plan.writer.note("spill", note)
    return folder


def test_a_run_that_the_disk_held_back(tmp_path):
    result = sl.trace.explain(planted(tmp_path, 10))
    (finding,) = result.findings
    assert (finding.kind, finding.facts["tasks"]) == ("spilling", ["sweep"])
    assert finding.cost_s == pytest.approx(0.1, rel=0.01)
    assert "Runtime(memory=)" in finding.remedy
    assert "on the device" not in finding.remedy
    assert result.causes[0]["cause"] == "disk"
    assert result.causes[0]["time_s"] == pytest.approx(0.2) == result.worker_time_s["transfers"]
    assert result.to_dict()["disk"] == {"written_bytes": 3e9, "read_bytes": 2e9, "seconds": 0.2}
    for shown in (str(result), result.html()):
        assert "for 3.0 GB written and 2.0 GB read back" in shown
        assert "waiting for the disk" in shown


def test_spilling_that_costs_little_is_shown_and_is_no_finding(tmp_path):
    result = sl.trace.explain(planted(tmp_path, 0.1))
    assert not result.findings
    assert "3.0 GB written" in str(result)


@pytest.mark.parametrize("note", [None, "much", {"written_bytes": "3"}])
def test_without_a_whole_note_no_wait_is_for_the_disk(tmp_path, note):
    result = sl.trace.explain(planted(tmp_path, 10, note))
    assert result.disk is None
    assert "disk" not in str(result)


def test_a_comparison_counts_the_disk_as_transfers(tmp_path):
    runs = planted(tmp_path / "a", 1e-6, None, 400), planted(tmp_path / "b", 10, True, 400)
    first = sl.trace.compare(*runs).changes[0]
    assert (first.cause, first.change_s) == ("transfers", pytest.approx(1, rel=0.01))
    assert "Run B spilled to the disk, with 3.0 GB written" in first.evidence


def test_a_real_run_shows_what_its_statistics_say(tmp_path):
    with sl.Runtime(2, 0, 0, memory=8 << 20, spill_dir=tmp_path, trace=tmp_path / "trace") as rt:
        tiles = [sl.empty(1 << 18) for _ in range(12)]
        for task in (fill, add):
            for tile in tiles:
                task(tile, 1)
            rt.wait()
    result, stats = sl.trace.explain(tmp_path / "trace"), rt.stats()
    assert result.disk["written_bytes"] == stats.disk_bytes_written > 0
    assert result.disk["read_bytes"] == stats.disk_bytes_read > 0
    assert result.disk["seconds"] == pytest.approx(stats.disk_s)
    assert any(row["cause"] == "disk" for row in result.causes)
    assert "Disk traffic so far" in result.html()
