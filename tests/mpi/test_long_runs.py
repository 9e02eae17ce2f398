"""Checkpoints and retries on ranks."""

import os

import numpy as np
import pytest
from mpi.programs import fill, runtime
from mpi.ranks import on_ranks

import starloom as sl
import starloom.numpy as snp

WHOLE = np.arange(77.0).reshape(7, 11)


@on_ranks(3)
def test_a_job_restarts_on_another_number_of_ranks(comm, tmp_path):
    checkpoint = sl.Checkpoint(tmp_path)
    for step, ranks in enumerate([3, 2, 1, 3]):
        part = comm.Split(comm.rank < ranks)
        if comm.rank < ranks:
            with runtime(part) as rt:
                state = checkpoint.load() or {
                    "tiled": sl.mpi.scatter(WHOLE, 3),
                    "half": sl.TiledArray(4, 2),
                    "plain": [np.zeros(3), snp.zeros(5000)],
                    "rng": np.random.default_rng(0),
                }
                tiled = state["tiled"]
                assert {tiled[at].owner for at in tiled.indices()} == set(range(ranks))
                found = rt.gather(tiled)
                assert rt.rank or (found == WHOLE + step).all()
                assert state["plain"][0][0] == state["plain"][1][0] == step
                assert state["rng"].random() == np.random.default_rng(0).random(step + 1)[-1]
                if step:
                    with rt.acquire(state["half"][1], sl.In) as tile:
                        assert tile[0] == step - 1
                fill(state["half"][1], step)
                for array in state["plain"]:
                    array += 1
                for at in tiled.indices():
                    increase(tiled[at], sl.opaque(lambda: None))
                saving = checkpoint.save(state)
                fill(tiled[0, 0], -1)
            saving.result()
        part.Free()
        comm.Barrier()
        newest = max(tmp_path.iterdir())
        assert len([*newest.glob(f"rank-*-of-{ranks}.json")]) == ranks
        comm.Barrier()
    assert len(os.listdir(tmp_path)) == 2


@on_ranks(2)
def test_all_ranks_go_back_if_one_share_is_damaged_or_missing(comm, tmp_path):
    checkpoint = sl.Checkpoint(tmp_path)
    with runtime(comm) as rt:
        for step in (1, 2):
            checkpoint.save([step, sl.mpi.scatter(WHOLE, 4)]).result()
        rt.wait()
        if rt.rank == 0:
            (tmp_path / "save-00000002" / "0.1.1.npy").write_bytes(b"")
        with pytest.warns(UserWarning, match="older"):
            assert checkpoint.load()[0] == 1
        if rt.rank == 0:
            (tmp_path / "save-00000002" / "rank-1-of-2.json").unlink()
        assert checkpoint.load()[0] == 1


@on_ranks(2)
def test_plain_values_that_differ_by_rank_are_refused(comm, tmp_path):
    for value in (comm.rank, np.full(3, comm.rank)):
        with pytest.raises(sl.mpi.DivergenceError), runtime(comm):
            sl.Checkpoint(tmp_path).save([value])
    assert not os.listdir(tmp_path)


@sl.task(retries=2)
def increase(tile: sl.InOut, fail):
    tile += 1
    fail()


@on_ranks(2)
def test_a_task_is_retried_on_its_own_rank(comm):
    failures = [OSError("first"), OSError("second")]

    def fail():
        if failures:
            raise failures.pop(0)

    with runtime(comm) as rt:
        tiled = sl.mpi.scatter(WHOLE, 4)
        for at in tiled.indices():
            increase(tiled[at], sl.opaque(fail))
        found = rt.gather(tiled)
        assert not failures
        assert rt.rank or (found == WHOLE + 1).all()
        failures += [OSError(word) for word in ("first", "second", "third")]
        increase(tiled[0, 1], sl.opaque(fail))
        with pytest.raises(OSError, match=r"(?s)third.*first.*second"):
            rt.wait()
