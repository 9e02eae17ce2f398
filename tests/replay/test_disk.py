"""Replays of runs that spilled."""

import pytest
from planted_traces import Plan

from starloom.replay.simulate import replay
from starloom.trace.recording import layout


def test_waits_for_the_disk_stay_in_a_replay(tmp_path):
    with Plan(tmp_path) as plan:
        for step in range(20):
            plan.task("sweep", 3, worker=step % 2, delay=5)
            plan.wait(layout.TRANSFER_WAIT, plan.taken, plan.start, step % 2)
        plan.writer.note("spill", {"written_bytes": 1, "read_bytes": 1, "seconds": 0.1})
        way = {"profile": 0, "kind": "cpu", "hardware": 0, "seconds": None, "implementation": ""}
        plan.writer.declare("way", id=0, **way, arrays=[], scalars=[], terms=[])
    result = replay(tmp_path)
    assert result.stats.makespan_s == pytest.approx(0.08, rel=0.01)
    assert "spilled to the disk" in result.notes[0]
