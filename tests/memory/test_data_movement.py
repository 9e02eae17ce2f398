import gc
import random
import threading

import numpy as np
import pytest
from device_tasks import (
    blend,
    blend_task,
    bump,
    cl_queue,
    counting,
    identity,
    on_device,
    overwrite,
    require,
    runtime_with,
    update,
)
from support import Gate, total

import starloom as sl


@pytest.fixture
def calls(kind, monkeypatch):
    """Records the calls of a device method, and lets them through."""

    def spy(method):
        recorded = []
        for device in sl.devices.find(kind):
            original = getattr(device, method)

            def recording(*arguments, original=original):
                recorded.append(arguments)
                return original(*arguments)

            monkeypatch.setattr(device, method, recording)
        return recorded

    return spy


def test_100_updates_cost_one_upload_and_one_download(kind):
    x = counting(1000)
    with runtime_with(kind, min(require(kind), 2)) as rt:
        for step in range(100):
            future = bump.options(on=kind)(x[:])
            if step % 10 == 0:
                future.exception()
        rt.drain()
        assert (rt.stats().bytes_moved, x[0]) == (x.nbytes, 0)
    assert np.array_equal(x, counting(1000) + 100)
    assert rt.stats().bytes_moved == 2 * x.nbytes
    assert rt.stats().device_time_s[kind] > 0


@pytest.mark.parametrize(
    "hand_back", [lambda rt, x: rt.wait(x), lambda rt, x: rt.wait(x[3:4]), lambda rt, x: rt.wait()]
)
def test_a_change_on_the_host_after_wait_is_seen(kind, hand_back):
    x = counting(5)
    with runtime_with(kind) as rt:
        for task in (bump, identity):
            future = task.options(on=kind)(x)
            hand_back(rt, x)
            assert future.done()
            x[3] += 100
            assert identity.options(on=kind)(x).result()[3] == x[3]
    assert x[3] == 204


def test_acquire_for_reading_keeps_the_device_copy(kind):
    x = counting(8)
    with runtime_with(kind) as rt:
        bump.options(on=kind)(x)
        with rt.acquire(x, sl.In) as array:
            assert array[0] == 1
        bump.options(on=kind)(x).exception()
        assert rt.stats().bytes_moved == 2 * x.nbytes
        with rt.acquire(x, sl.InOut) as array:
            array[0] *= 10
        bump.options(on=kind)(x)
    assert x[0] == 21


def test_empty_data_is_not_uploaded(kind):
    seed, scratch = counting(1), sl.empty(1000, np.uint64)
    with runtime_with(kind) as rt:
        overwrite.options(on=kind)(seed, scratch, 0, 5).exception()
        moved = rt.stats().bytes_moved
    assert moved == seed.nbytes


def test_dropped_data_is_not_downloaded(kind):
    seed, kept = counting(1), counting(100)
    with runtime_with(kind) as rt:
        scratch = sl.empty(1000, np.uint64)
        overwrite.options(on=kind)(seed, scratch, 0, 5)
        overwrite.options(on=kind)(scratch, kept, 0, 0).exception()
        uploaded = rt.stats().bytes_moved
        del scratch
        rt.drain()
    assert rt.stats().bytes_moved == uploaded + kept.nbytes
    assert np.array_equal(kept, 5 * (2 * counting(100) + 1))


def first_half(x):
    x[: x.size // 2].fill(np.uint64(99))


@pytest.mark.parametrize("earlier", ["cpu", "device", "device, in parts", "device, read"])
@pytest.mark.parametrize("place", ["cpu", "device", "acquire"])
def test_what_an_out_leaves_unwritten_keeps_its_values(kind, earlier, place):
    x = counting(8)
    with runtime_with(kind, min(require(kind), 2)) as rt:
        for part in (x[:5], x[5:]) if "parts" in earlier else (x,):
            bump.options(on="cpu" if "cpu" in earlier or "read" in earlier else kind)(part)
        if "read" in earlier:
            sl.task(lambda x: None, on=kind)(x)
        if place == "acquire":
            with rt.acquire(x, sl.Out) as array:
                first_half(array)
        else:
            sl.task(first_half, on="cpu" if place == "cpu" else kind, modes={"x": sl.Out})(x)
    assert list(x) == [99] * 4 + [5, 6, 7, 8]


def test_a_result_hands_what_its_task_wrote_to_the_host(kind):
    x, other = counting(8), counting(8)
    with runtime_with(kind):
        bump.options(on=kind)(other)
        bump.options(on=kind)(x).result()
        assert list(x) == list(counting(8) + 1)
        assert other[0] == 0
        x[0] = 50
        assert identity.options(on=kind)(x).result()[0] == 50
    assert other[0] == 1


def test_asking_for_a_result_loses_no_update_of_later_tasks(kind):
    x = counting(8)
    with runtime_with(kind, min(require(kind), 2)):
        places = ["cpu" if step % 500 == 499 else kind for step in range(3000)]
        futures = [bump.options(on=place)(x) for place in places]
        for step in range(0, 3000, 10):
            futures[step].result()
            assert x[0] > step
    assert list(x) == list(counting(8) + 3000)


def test_a_new_array_at_a_freed_address_is_not_mistaken_for_the_old(kind):
    with runtime_with(kind):
        for value in range(50):
            assert identity.options(on=kind)(np.full(16, value)).result()[0] == value


def test_a_temporary_view_of_borrowed_memory_is_written_back(kind):
    memory = bytearray(64)
    with runtime_with(kind) as rt:
        bump.options(on=kind)(np.frombuffer(memory, np.uint64))
        rt.drain()
        gc.collect()
    assert list(np.frombuffer(memory, np.uint64)) == [1] * 8


def test_a_cpu_task_that_reads_and_overwrites_one_array_sees_the_device_value(kind):
    @sl.task
    def double(out: sl.Out, source):
        out[...] = source * 2

    x = counting(2)
    with runtime_with(kind):
        bump.options(on=kind)(x)
        double(x, x)
    assert list(x) == [2, 4]


def test_a_nested_runtime_sees_what_the_outer_left_on_a_device(kind):
    x = counting(1)
    with runtime_with(kind):
        bump.options(on=kind)(x)
        with sl.Runtime(1, 0, 0):
            bump(x, 10)
        bump.options(on=kind)(x, 100)
    assert x == 111


def test_a_tile_moves_by_one_2d_copy_each_way(kind, calls):
    a = np.zeros((2100, 2100), np.uint64)  # large enough to be pinned in place
    tile = a[100:400, 200:600]
    with runtime_with(kind):
        copies = calls("upload"), calls("download")
        bump.options(on=kind)(tile)
    for [(_, rows, _)] in copies:
        assert (rows.width, rows.height, rows.pitch) == (400 * 8, 300, 2100 * 8)
        assert rows.memory.ctypes.data == tile.ctypes.data
    assert a.sum() == tile.sum() == tile.size


def test_data_goes_directly_from_device_to_device(kind, calls):
    if require(kind) < 2:
        pytest.skip("needs two devices")
    x, outputs = counting(64), [counting(64), counting(64)]
    with runtime_with(kind, 2) as rt:
        first, second, *_ = sl.devices.find(kind)
        if not first.reaches(second):
            pytest.skip("the devices can't reach each other")
        direct, downloads = calls("copy_from"), calls("download")
        bump.options(on=kind)(x)
        barrier = threading.Barrier(2)

        @sl.task(on=kind)
        def on_both(source, target: sl.Out):
            barrier.wait(20)
            blend(source, target, 0, 0)

        for output in outputs:
            on_both(x, output)
        rt.drain()
        assert (len(direct), len(downloads)) == (1, 0)
    assert np.array_equal(outputs, [(counting(64) + 1) * (2 * counting(64) + 1)] * 2)


def test_data_four_times_the_cap(kind, calls):
    rows = counting(32, 128)
    with runtime_with(kind, device_memory=rows.nbytes // 4):
        allocations = calls("allocate")
        for _ in range(3):
            for row in rows:
                bump.options(on=kind)(row)
    assert np.array_equal(rows, counting(32, 128) + 3)
    assert sum(nbytes for (nbytes,) in allocations) == rows.nbytes // 4


def test_200_three_tile_tasks_on_a_device_that_holds_three_tiles(kind):
    def combine(a, b, c: sl.InOut):
        blend(a, c, 3, 0), blend(b, c, 1, 0)

    def program(combine):
        rng = np.random.default_rng(0)
        matrix = counting(15, 15)
        tiles = [matrix[i : i + 5, j : j + 5] for i in (0, 5, 10) for j in (0, 5, 10)]
        for _ in range(200):
            combine(*(tiles[i] for i in rng.choice(9, 3, replace=False)))
        return matrix

    with runtime_with(kind, device_memory=3 * 25 * 8):
        matrix = program(sl.task(combine, on=kind))
    assert np.array_equal(matrix, program(combine))


def test_eviction_prefers_clean_data_that_no_queued_task_needs(kind, calls):
    dirty, needed, spare, newcomer, held = counting(5, 16)
    with runtime_with(kind, device_memory=3 * 128) as rt:
        bump.options(on=kind)(dirty)
        read = sl.task(lambda *arrays: None, on=kind)
        read(needed), read(spare)
        rt.drain()
        with Gate(held) as gate:
            read.options(after=gate.future)(needed)
            read(newcomer).result()
        read(dirty)
        rt.drain()
        assert rt.stats().bytes_moved == 4 * 128


def test_a_reduction_moves_each_private_copy_and_not_its_target(kind):
    x, one = counting(32), np.ones(1, np.uint64)
    with runtime_with(kind) as rt:
        with Gate(x):
            for _ in range(50):
                blend_task(sl.Reduce).options(on=kind)(one, x, 1, 0)
        assert total(x).result() == counting(32).sum() + 50 * 32 * 32
    assert rt.stats().bytes_moved == 50 * 2 * x.nbytes + one.nbytes


@pytest.mark.parametrize("place", ["device", "cpu", None])
def test_an_array_that_lives_on_a_device(kind, place):
    resident, host = on_device(kind, counting(8)), counting(8)
    expected = counting(8)
    on = {"device": kind, "cpu": "cpu", None: None}[place]
    with runtime_with(kind) as rt:
        resident += np.uint64(10)  # on the user's own queue, perhaps still running
        bump.options(on=on)(resident[2:6])
        update.options(on=on)(resident, host, 1, 0)
        with rt.acquire(resident, sl.InOut) as same:
            assert same is resident
            resident += np.uint64(200)
        bump.options(on=on)(resident)
        rt.wait(resident)
        values = resident.get()
    expected += 10
    expected[2:6] += 1
    assert np.array_equal(host, counting(8) + expected * (2 * counting(8) + 1))
    assert np.array_equal(values, expected + 201)
    bump(resident)
    assert np.array_equal(resident.get(), values + 1)


def test_a_task_goes_to_where_its_array_lives_and_moves_nothing(kind):
    with runtime_with(kind, min(require(kind), 2)) as rt:
        if kind == "opencl":
            import pyopencl.array

            last = cl_queue(min(require(kind), 2) - 1)
            queue = pyopencl.CommandQueue(last.context, last.device)
            resident = pyopencl.array.to_device(queue, counting(8))
        else:
            resident = on_device(kind, counting(8))
        for _ in range(20):
            bump(resident)
        with pytest.raises(sl.AccessError, match="partly overlaps"):
            update(resident[:5], resident[3:], 1, 0)
    assert (rt.stats().tasks_by_device, rt.stats().bytes_moved) == ({"cpu": 0, kind: 20}, 0)
    assert np.array_equal(resident.get(), counting(8) + 20)


def test_a_host_tensor_is_an_array_like_any_other(kind):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros((4, 4), dtype=torch.uint64)
    with runtime_with(kind):
        bump.options(on=kind)(tensor[:, :2])
        bump.options(on="cpu")(tensor[1:3])
        assert total(tensor).result() == 16
    assert tensor.numpy().sum() == 16


@pytest.mark.parametrize("seed", range(4))
def test_long_runs_of_short_tasks_with_interruptions(kind, seed):
    """Such runs take a fast path, which every other use of their arrays has to interrupt."""
    rng = random.Random(seed)
    data, expected, seen = counting(4, 8), counting(4, 8), []
    with runtime_with(kind, min(require(kind), 2), device_memory=3 * 64) as rt:
        for _ in range(60):
            a, b = rng.sample(range(4), 2)
            for step in range(rng.choice([1, 5, 100])):
                update.options(on=kind)(data[a], data[b], 3, step)
                blend(expected[a], expected[b], 3, step)
                a, b = (b, a) if rng.random() < 0.2 else (a, b)
                if rng.random() < 0.03:
                    reader = identity.options(on=rng.choice(["cpu", kind]))
                    seen.append((reader(data[b]), expected[b].copy()))
            if rng.random() < 0.3:
                rt.wait(data[a])
                data[a] += 1
                expected[a] += 1
    assert np.array_equal(data, expected)
    assert all(np.array_equal(future.result(), values) for future, values in seen)


def test_another_threads_waits_lose_no_update(kind):
    x, done = counting(8), threading.Event()
    with runtime_with(kind) as rt:

        def keep_waiting():
            while not done.is_set():
                rt.wait()

        waiter = threading.Thread(target=keep_waiting)
        waiter.start()
        for step in range(5000):
            future = bump.options(on=kind)(x)
            if step % 250 == 0:
                future.result()
        done.set()
        waiter.join()
    assert x[0] == 5000
