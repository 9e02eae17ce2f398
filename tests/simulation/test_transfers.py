"""Links and device memory. A "cuda" and an "opencl" device let a test pin tasks to either."""

import numpy as np
import pytest
from device_tasks import bump, require
from simulated_toys import LINK, UNIT, datum, machine, simulate, step

import starloom as sl

BOTH = ("cuda", "opencl")
read, write, update = (step(1, mode, on="cuda") for mode in (sl.In, sl.Out, sl.InOut))
read_other, write_other = step(1, sl.In, on="opencl"), step(1, sl.Out, on="opencl")


def outcome(program, on, **options):
    stats = simulate(program, on, **options)
    return stats.makespan_s, stats.bytes_moved / UNIT


def test_a_round_trip_pays_latency_and_bandwidth_each_way():
    gpu = sl.MachineDevice("cuda", "gpu", sl.Link(0.25, UNIT), sl.Link(0.5, UNIT / 2))
    x = datum(3)
    result = outcome(lambda rt: (update(x), step(1, sl.In)(x)), sl.Machine(1, [gpu]))
    assert result == (3.25 + 1 + 6.5 + 1, 6)


def test_data_stays_on_the_device_until_it_is_handed_back():
    x = datum()
    gpu = machine(1, ["cuda"])
    assert outcome(lambda rt: [update(x) for _ in range(5)], gpu) == (6, 2)
    assert outcome(lambda rt: (write(x), read(x)), gpu) == (2, 1)
    assert outcome(lambda rt: (update(x), rt.drain(), update(x)), gpu) == (3, 2)
    assert outcome(lambda rt: (update(x), rt.wait(), update(x)), gpu) == (5, 4)
    assert outcome(lambda rt: (update(x), rt.wait(x), update(x)), gpu) == (5, 4)
    assert outcome(lambda rt: (read(x), rt.wait(x), read(x)), gpu) == (4, 2)


@pytest.mark.parametrize(("mode", "expected"), [(sl.In, (4, 2)), (sl.InOut, (5, 3))])
def test_acquire_keeps_the_device_copy_if_it_only_reads(mode, expected):
    def program(rt):
        x = datum()
        update(x)
        with rt.acquire(x, mode):
            pass
        read(x)

    assert outcome(program, machine(1, ["cuda"])) == expected


def test_uploads_queue_and_overlap_with_compute():
    data = [datum(2) for _ in range(3)]
    assert outcome(lambda rt: list(map(read, data)), machine(1, ["cuda"])) == (3 * 2 + 1, 6)


@pytest.mark.parametrize(("host_link", "seconds"), [(None, 5), (LINK, 9), (sl.Link(0, 2000), 7)])
def test_two_devices_contend_for_the_host_link(host_link, seconds):
    x, y = datum(4), datum(4)
    shared = machine(1, BOTH, host_link=host_link)
    assert outcome(lambda rt: (read(x), read_other(y)), shared) == (seconds, 8)


@pytest.mark.parametrize(("host_link", "seconds"), [(None, 6), (LINK, 10)])
def test_the_two_directions_share_only_the_host_link(host_link, seconds):
    def program(rt):
        write(x)
        rt.drain()
        read(y)
        step(1, sl.In)(x)

    x, y = datum(4), datum(4)
    assert outcome(program, machine(1, ["cuda"], host_link=host_link)) == (seconds, 8)


def test_a_direct_link_works_in_its_own_direction():
    x = datum(4)
    linked = machine(1, BOTH, peer_links={("cuda0", "opencl1"): sl.Link(0.5, 4 * UNIT)})
    assert outcome(lambda rt: (write(x), read_other(x)), linked) == (1 + 1.5 + 1, 4 + 4)
    assert outcome(lambda rt: (write_other(x), read(x)), linked) == (1 + 4 + 4 + 1, 4 + 4)
    shared = linked.replace(host_link=LINK, peers_share_host_link=True)
    assert outcome(lambda rt: (write(x), read_other(x)), shared) == (1 + 4.5 + 1, 4 + 4)


def test_a_cpu_does_not_overwrite_what_is_being_uploaded():
    x = datum(4)
    for written in (x, x[:10]):
        program = lambda rt, view=written: (read(x), step(3, sl.Out)(view))  # noqa: E731
        assert outcome(program, machine(1, ["cuda"])) == (4 + 3, 4)


def test_a_device_does_not_overwrite_what_is_being_downloaded():
    x = datum(4)
    program = lambda rt: (write(x), read_other(x), step(10, sl.InOut, on="cuda")(x))  # noqa: E731
    assert outcome(program, machine(1, BOTH))[0] == 1 + 4 + 10


def test_an_overlapping_view_goes_by_way_of_the_host():
    x = datum(4)
    assert outcome(lambda rt: (write(x), read(x[:UNIT])), machine(1, ["cuda"])) == (
        1 + 4 + 1 + 1,
        5,
    )


def test_a_reduction_is_combined_on_the_host():
    def program(rt):
        x = datum(2)
        write(x)
        step(10, sl.Reduce, on="opencl")(x)
        step(1, sl.Reduce)(x)
        read(x)

    # The first value and the device's private copy come down, and the sum goes up.
    assert outcome(program, machine(1, BOTH)) == (10 + 2 + 2 + 1, 6)


def test_a_full_device_evicts_and_writes_back(tmp_path):
    x, y = datum(), datum()
    gpu = machine(0, ["cuda"])
    program = lambda rt: [update(a) for a in (x, y, x)]  # noqa: E731
    assert outcome(program, gpu, scheduler="eager") == (4, 4)
    assert outcome(program, gpu, scheduler="eager", device_memory=UNIT, trace=tmp_path) == (8, 6)
    trace = sl.trace.load(tmp_path)
    assert trace.evictions["written_back"].to_pylist() == [True, True]
    assert max(trace.tracks["value"].to_pylist()) == UNIT


def test_a_task_that_does_not_fit_runs_on_a_cpu_or_is_refused():
    small = machine(1, ["cuda"], memory=UNIT)
    task = step(50, sl.In)
    task.on("cuda", cost=1)(lambda *arguments: None)
    assert outcome(lambda rt: task(datum(2)), small) == (50, 0)
    with pytest.raises(MemoryError, match="step"):
        simulate(lambda rt: read(datum(2)), small)


def test_a_new_array_at_a_freed_address_is_new_data():
    addresses = set()

    def program(rt):
        for _ in range(20):
            x = datum()
            addresses.add(x.ctypes.data)
            update(x).result()
            del x

    # Each goes up, and none comes back or takes the room of the next.
    assert outcome(program, machine(1, ["cuda"], memory=UNIT)) == (40, 20)
    assert len(addresses) < 20


@pytest.mark.parametrize("room", [2, 3, 8])
def test_bytes_moved_are_those_of_a_real_device(room):
    require("opencl")
    order = np.random.default_rng(room).integers(0, 6, 60)

    def program(rt, task):
        data = [np.zeros(512, np.uint64) for _ in range(6)]
        for number, index in enumerate(order):
            on = "cpu" if number % 7 == 6 else "opencl"
            task.options(on=on)(data[index], 1).exception()
            if number % 25 == 24:
                rt.wait(data[0])
        rt.wait()

    with sl.Runtime(1, 0, 1, device_memory=room * 4096) as real:
        program(real, bump)
    twin = step(1, sl.InOut, on=("cpu", "opencl"))
    stats = simulate(
        lambda rt: program(rt, twin), machine(1, ["opencl"]), device_memory=room * 4096
    )
    assert stats.bytes_moved == real.stats().bytes_moved
