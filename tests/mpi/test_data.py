"""Where tasks run, and what is sent."""

import threading
import time
import tracemalloc

import numpy as np
import pytest
from mpi.programs import (
    add,
    fill,
    filled,
    messages,
    my_rank,
    nap,
    read,
    runtime,
    still_works,
    total,
)
from mpi.ranks import on_ranks

import starloom as sl

MB = 1 << 20


@sl.task
def sign(first: sl.Out, second: sl.Out = None, source: sl.In = None):
    for target in (first, second):
        if target is not None:
            target[...] = my_rank()


@sl.task
def add_first(source: sl.In, target: sl.InOut):
    target += source.flat[0]


@on_ranks(3)
def test_a_task_runs_on_the_owner_of_its_first_written_argument(comm):
    with runtime(comm) as rt:
        first, second = sl.empty(2, owner=2), sl.empty(2, owner=1)
        sign(source=filled(7, 0), second=second, first=first)
        assert (read(rt, first)[0], read(rt, second)[0]) == (2, 2)
        sign(second, first)
        assert (read(rt, first)[0], read(rt, second)[0]) == (1, 1)
    assert (rt.rank, rt.ranks, first.owner) == (comm.rank, 3, 2)
    assert rt.stats().tasks_by_device["cpu"] == 1


@on_ranks(3)
def test_a_task_that_writes_a_plain_array_runs_on_every_rank(comm):
    def append(items, item):
        items.append(item)

    plain, log = np.zeros(4), []
    with runtime(comm) as rt:
        add(filled(5, 1), plain)
        sign(unowned := sl.empty(1))
        sl.task(append, modes={0: sl.InOut})(log, "ran")
        assert read(rt, unowned)[0] == comm.rank
    assert (list(plain), log) == ([5] * 4, ["ran"])
    assert messages(comm, rt) == 2


@on_ranks(2)
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tile_read_by_50_tasks_on_another_rank_is_sent_once(comm, size):
    with runtime(comm) as rt:
        tile, sums = filled(1, 0, size), filled(0, 1, size)
        for step in range(50):
            add(tile, sums)
            if step == 25:
                rt.wait()
        rt.wait()
        assert rt.stats().messages_sent == [1, 0][comm.rank]
        assert rt.stats().bytes_moved == [8 * size, 0][comm.rank]
        fill(tile, 2)
        for _ in range(50):
            add(tile, sums)
        rt.wait()
        assert messages(comm, rt) == 2
        assert (read(rt, sums) == 150).all()


@on_ranks(2)
def test_a_copy_beyond_the_bound_is_still_reused_until_another_comes(comm):
    with runtime(comm, comm_memory=1) as rt:
        first, second, sums = filled(1, 0), filled(2, 0), filled(0, 1)
        for tile in (first, first, second, second, first):
            add(tile, sums)
        rt.wait()
        assert messages(comm, rt) == 3
        assert read(rt, sums)[0] == 7


@sl.task
def note_address(source: sl.In, target: sl.InOut, step: int):
    target[step] = source.ctypes.data


@on_ranks(2)
@pytest.mark.parametrize("answers", [False, True])
def test_a_copy_has_a_second_buffer_only_if_the_next_version_could_come_early(comm, answers):
    with runtime(comm) as rt:
        question, addresses = filled(1, 0, 5000), filled(0, 1, 5000)
        nap(addresses, 0.3)  # so that no copy is freed before all calls are made
        for step in range(6):
            note_address(question, addresses, step)
            add(addresses, question) if answers else fill(question, step)
        assert len(set(read(rt, addresses)[:6])) == (1 if answers else 2)


@on_ranks(2)
@pytest.mark.parametrize("pattern", ["many tiles", "many versions", "dropped tiles"])
def test_copies_stay_within_their_bound_however_far_the_program_runs_ahead(comm, pattern):
    tracemalloc.start()
    with runtime(comm, comm_memory=4 * MB) as rt:
        sums, kept, tile = filled(0, 1), [], sl.empty(MB // 8, owner=0)
        nap(sums, 0.1)
        for step in range(60):
            if pattern != "many versions":
                tile = sl.empty(MB // 8, owner=0)
            if pattern != "dropped tiles":
                kept.append(tile)
            fill(tile, step)
            add_first(tile, sums)
        assert read(rt, sums)[0] == sum(range(60))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert comm.rank == 0 or peak < 12 * MB


@on_ranks(2)
def test_copies_of_many_shapes_arrive_only_as_earlier_ones_are_used(comm, tmp_path):
    """These can't share memory, and tracemalloc would count addresses that have no pages yet."""
    with runtime(comm, comm_memory=MB, trace=tmp_path) as rt:
        sums, tiles = filled(0, 1), [filled(step, 0, MB // 32 + step) for step in range(40)]
        nap(sums, 0.1)
        for tile in tiles:
            add_first(tile, sums)
    comm.Barrier()
    if rt.rank == 0:
        trace = sl.trace.load(tmp_path)
        used = sorted(
            task["end"] for task in trace.tasks.to_pylist() if task["name"] == "add_first"
        )
        arrived = sorted(trace.messages["received"].to_pylist())
        held = np.arange(1, 41) - np.searchsorted(used, arrived, side="right")
        assert 1 < held.max() <= 8  # of a quarter of the bound each, and as many again waiting


@on_ranks(3)
def test_a_rank_holds_no_memory_for_tiles_that_it_never_touches(comm):
    still_works(comm)  # so that imports don't count
    tracemalloc.start()
    with runtime(comm) as rt:
        tiles = [filled(1, step % 2, MB // 8) for step in range(10)]
        for source, target in zip(tiles, tiles[1:], strict=False):  # noqa: RUF007
            add(source, target)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (peak < MB) == (comm.rank == 2)
    assert (rt.stats().tasks_by_device["cpu"] == 0) == (comm.rank == 2)


@on_ranks(2)
def test_messages_move_while_every_worker_computes(comm):
    started, release = threading.Event(), threading.Event()

    @sl.task
    def compute(x: sl.InOut):
        started.set()
        assert release.wait(60)

    with runtime(comm) as rt:
        tile = filled(3, 0, MB)
        for owner in range(2):
            compute(filled(0, owner))
        assert started.wait(60)
        assert (read(rt, tile) == 3).all()
        comm.Barrier()
        release.set()


@on_ranks(2, 4)
def test_the_smallest_window_does_not_deadlock(comm):
    with runtime(comm, window=1, comm_memory=1) as rt:
        tiles = [filled(1, owner, 2000, np.uint64) for owner in range(comm.size)]
        expected = np.ones(comm.size, np.uint64)
        for source, target in np.random.default_rng(0).integers(comm.size, size=(100, 2)):
            add(tiles[source], tiles[target])
            expected[target] += expected[source]
        assert [read(rt, tile)[-1] for tile in tiles] == list(expected)


@pytest.mark.thorough
@on_ranks(2)
def test_more_messages_than_mpi_has_tags(comm):
    """The standard promises 32,768. Here all of them are under way at once."""
    count = 33_000
    with runtime(comm, window=4 * count) as rt:
        sums = filled(0, 1, 1)
        if comm.rank == 1:
            time.sleep(0.2)
        for step in range(count):
            add(filled(step, 0, 1), sums)
        assert read(rt, sums)[0] == sum(range(count))
    assert rt.stats().messages_sent == [count, 1][comm.rank]


@on_ranks(2)
def test_small_messages_wait_at_the_sender_once_the_receiver_is_far_behind(comm):
    with runtime(comm) as rt:
        sums = filled(0, 1, 400)
        if comm.rank == 1:
            time.sleep(0.1)
        for step in range(600):
            add(filled(step, 0, 400), sums)
        assert (read(rt, sums) == sum(range(600))).all()


@on_ranks(2)
def test_a_message_in_several_chunks(comm):
    from starloom.mpi import progress

    values = np.arange(30_001.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "CHUNK_BYTES", 10_000)
        rt = runtime(comm).open()
        tiles = [filled(values * k, 0, len(values)) for k in range(5)]
        with rt.acquire(tiles, sl.In) as arrays:
            assert all(np.array_equal(array, values * k) for k, array in enumerate(arrays))
        rt.close()


@pytest.mark.thorough
@on_ranks(2)
def test_a_message_over_2_gib(comm):
    size, stride = 2**31 + 4099, 4099

    @sl.task
    def mark(x: sl.Out):
        x[::stride] = np.arange(len(x[::stride])) % 251
        x[-1] = 255

    @sl.task
    def compare(x: sl.In, same: sl.Out):
        same[...] = x[-1] == 255 and (x[::stride] == np.arange(len(x[::stride])) % 251).all()

    with runtime(comm) as rt:
        mark(huge := sl.empty(size, np.uint8, owner=0))
        compare(huge, same := sl.empty((), bool, owner=1))
        assert read(rt, same)
    assert comm.rank == 1 or rt.stats().bytes_moved == size


@on_ranks(2)
def test_any_plain_type_travels(comm):
    values = [
        np.array(["2024-01-01"], "datetime64[s]"),
        np.array([(1, 2.5)], "i2, >f8"),
        np.array(["né"]),
        np.array(1 + 2j),
        np.ones((2, 0), np.float16),
        np.array([True]),
    ]
    with runtime(comm) as rt:
        for value in values:
            copy = read(rt, filled(value, 1, value.shape, value.dtype))
            assert (copy.dtype, copy.shape, copy.tobytes()) == (
                value.dtype,
                value.shape,
                value.tobytes(),
            )


@on_ranks(3)
def test_a_reduction_runs_where_its_inputs_are_and_sends_one_part_from_each_rank(comm):
    @sl.task
    def count(x: sl.In, sums: sl.Reduce):
        sums[my_rank()] += x.sum()

    @sl.task(modes={"best": sl.reduction(np.maximum, -np.inf)})
    def peak(x: sl.In, best):
        np.maximum(best, x.max(), out=best)

    with runtime(comm, cpus=2) as rt:
        sums, best = filled(1, 0, 3), filled(-100, 1, ())
        for step in range(30):
            count(tile := filled(-step - 1, step % 3, 1), sums)
            peak(tile, best)
    assert messages(comm, rt) == 4
    with runtime(comm) as rt:
        assert list(read(rt, sums)) == [1 - sum(range(1 + rank, 31, 3)) for rank in range(3)]
        assert read(rt, best) == -1


@on_ranks(3)
def test_gather_gives_the_root_a_copy_and_the_others_none(comm):
    with runtime(comm) as rt:
        data = filled(4, 1)
        for root in range(3):
            found = rt.gather({"data": data, "sum": total(data), "plain": np.ones(1)}, root=root)
            if comm.rank == root:
                assert (list(found["data"]), found["sum"], found["plain"]) == ([4] * 4, 16, 1)
                found["data"][...] = 0
            else:
                assert found is None
        with pytest.raises(ValueError, match="root=3 is not a rank"):
            rt.gather(data, root=3)


@on_ranks(2)
def test_an_acquired_array_is_not_reused_for_other_data(comm):
    with runtime(comm, comm_memory=1) as rt:
        kept = [read(rt, filled(value, 0, 5000)) for value in range(5)]
    assert [array[0] for array in kept] == list(range(5))


@on_ranks(2)
def test_acquire_writes_and_a_rank_may_acquire_plain_arrays_alone(comm):
    with runtime(comm) as rt:
        with rt.acquire(data := sl.empty(4, owner=1), sl.Out) as array:
            array[...] = 5
        add(data, plain := np.ones(4))
        if comm.rank == 0:
            assert read(rt, plain)[0] == 6


@on_ranks(2)
def test_data_may_be_a_default_or_come_from_before_the_runtime(comm):
    early = filled(3, 1)

    @sl.task
    def add_early(target: sl.InOut, source: sl.In = early):
        target += source

    with runtime(comm) as rt:
        add_early(data := filled(1, 0))
        assert read(rt, data)[0] == 4


@on_ranks(2)
def test_misuse_raises_at_the_call_on_every_rank_and_the_run_goes_on(comm):
    far, objects = sl.empty(1, owner=2), sl.empty(1, object, owner=0)
    with runtime(comm) as rt:
        with pytest.raises(ValueError, match="owner=2 is not a rank of this run, which has 2"):
            sl.empty(1, owner=2)
        with pytest.raises(ValueError, match=r"argument 'x' has owner 2.* it has 2"):
            fill(far, 0)
        with pytest.raises(TypeError, match="Python objects"):
            fill(objects, 0)
        with pytest.raises(sl.AccessError, match="nothing has written"):
            total(sl.empty(1, owner=1))
        with pytest.raises(sl.AccessError, match="read-only"):
            add(filled(1, 1), np.broadcast_to(np.ones(4), 4))
        with pytest.raises(TypeError, match="missing"):
            add(filled(1, 1))
        assert read(rt, filled(2, 1))[0] == 2
    with pytest.raises(TypeError, match="comm must be"):
        sl.Runtime(comm="world")


@on_ranks(4)
def test_two_halves_of_a_job_run_different_programs(comm):
    half = comm.Split(comm.rank % 2)
    with runtime(half) as rt:
        data = filled(1, 1)
        for _ in range(1 + comm.rank % 2):
            add(filled(1, 0), data)
        assert read(rt, data)[0] == 2 + comm.rank % 2
    half.Free()
