"""The trace of real ranks can be replayed."""

import pytest
from mpi.programs import add, filled, nap, runtime
from mpi.ranks import on_ranks

from starloom.replay.simulate import replay


@on_ranks(3)
def test_a_replay_has_the_runs_tasks_messages_and_time(comm, tmp_path):
    with runtime(comm, trace=tmp_path) as rt:
        tiles = [filled(1, i % comm.size, 5000) for i in range(6)]
        for _ in range(3):
            for tile in tiles:
                nap(tile, 0.01)
            for source, target in zip(tiles[::2], tiles[1::2], strict=True):
                add(source, target)
            rt.drain()
    comm.Barrier()
    if comm.rank:
        return
    same = replay(tmp_path)
    assert (same.stats.tasks_by_device, same.stats.messages_sent) == ({"cpu": 33}, 9)
    assert same.stats.makespan_s == pytest.approx(same.recorded.makespan_s, rel=0.3)
    assert replay(tmp_path, nodes=1).stats.makespan_s >= 18 * 0.01
