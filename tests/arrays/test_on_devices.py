"""Array kernels on a device: where the values are, and that every reader gets the current ones.

Compiling is what takes time here, so most tests share one kernel.
"""

import os
import pickle
import random
import threading
from unittest import mock

import numpy
import pytest
from arrays.on_devices import (
    check_random_programs,
    choosing,
    forced,
    late_warnings,
    launches,
    moved,
    queue_class,
)
from arrays.random_programs import bits, tiny_tiles
from device_tasks import require, require_played_gpus, runtime_with
from support import PATIENCE_S, STRESS, THREADS, add, on_all_threads, run_python, total

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.arrays import device_times, offload, report
from starloom.devices.kernels import source
from starloom.devices.kernels.description import Code, Description, Step, Target, Unsupported

N = 8192
BYTES = 8 * N
PLAIN = numpy.arange(N, dtype=float)
thorough = pytest.mark.thorough


def on_device(count=N):
    """An array of 1, 2, 3 and so on, whose values only the device has."""
    x = np.arange(count, dtype=float)
    x += 1
    sl.wait()
    assert native.is_pending(x)
    return x


def forked_sum(x):
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            x += 1
            os.write(write, pickle.dumps((x - 1).tolist()[-1]))
        finally:
            os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with open(read, "rb") as file:
        return pickle.load(file)


def from_checkpoint(x, folder):
    checkpoint = sl.Checkpoint(folder / "checkpoint")
    checkpoint.save({"x": x}).result()
    return checkpoint.load()["x"][-1]


def in_a_task(x, _):
    with sl.Runtime(2, 0, 0):
        return total(x[-1:]).result()


READERS = {
    "an element": lambda x, _: x[-1],
    "a loop over elements": lambda x, _: [x[i] for i in range(N - 40, N)][-1],
    "printing": lambda x, _: float(str(x)[:-1].split()[-1]),
    "a small view": lambda x, _: x[-3:].tolist()[-1],
    "a plain view": lambda x, _: numpy.asarray(x)[-1],
    "the buffer protocol": lambda x, _: memoryview(x)[N - 1],
    "a pickle": lambda x, _: pickle.loads(pickle.dumps(x))[-1],
    "NumPy's own code": lambda x, _: np.median(x[-5:]) + np.sort(x)[1],
    "a kernel on the CPUs": lambda x, _: np.logaddexp(x, -np.inf)[-1],
    "a plain operand": lambda x, _: (PLAIN * 0 + x).tolist()[-1],
    "a task": in_a_task,
    "a checkpoint": from_checkpoint,
    "a forked child": lambda x, _: forked_sum(x),
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_sees_the_devices_values(failures, reader, tmp_path):
    assert READERS[reader](on_device(), tmp_path) == N


def test_the_device_sees_what_the_host_writes(failures):
    x, expected = on_device(), PLAIN + 1
    writers = [
        lambda a: a.sort(),
        lambda a: numpy.asarray(a).__setitem__(5, -1),
        lambda a: a.put([7], [-2]),
        lambda a: add(a[100:200], 3),
        lambda a: np.logaddexp(a[:5000], -np.inf, out=a[:5000]),
        lambda a: np.nextafter(a[1::2], 0, out=a[1::2]),
    ]
    for write in writers:
        for each in (x, expected):
            write(each)
            each += 1
        sl.wait()
        assert native.is_pending(x)
    assert bits(x) == bits(expected)


def test_a_time_loop_moves_nothing_and_compiles_nothing(failures):
    x = on_device()
    before, kernels = moved(), len(offload._kernels)
    for step in range(50):
        x = x + step
        sl.wait()
    assert (moved(), len(offload._kernels)) == (before, kernels) == ((BYTES, 0), kernels)
    assert launches() == 51
    assert x[3] == 4 + sum(range(50))
    assert moved() == (BYTES, 8)


@thorough
def test_a_boundary_or_a_probe_moves_only_itself(failures):
    def program(np, flat):
        f = flat.reshape(4, 128, 128)
        f[[0, 2], -1, :] = f[[1, 3], -2, :]
        return f[:, :, 3].tolist(), f.ravel()[np.array([7, -9])].tolist(), f[f < 9].tolist()

    x, plain = on_device(8 * N), numpy.arange(1.0, 8 * N + 1)
    assert program(np, x) == program(numpy, plain)
    assert moved()[1] < BYTES // 8
    assert bits(x) == bits(plain)


@thorough
@pytest.mark.usefixtures("_many_kernels")
def test_a_mask_that_chooses_one_element_or_none_moves_no_array(failures):
    x = on_device(8 * N)
    for bound in (0, 2):
        x[x < bound] = x[x < bound] - 5
    with pytest.raises(ValueError, match="cannot assign 0 input values"):
        on_device()[PLAIN < 2] = np.zeros(0)
    assert (x[0], x[1]) == (-4, 2)
    assert moved()[1] < 2 * BYTES


def test_what_is_dead_or_overwritten_is_not_copied(failures):
    x, target = on_device(), np.arange(N, dtype=float)
    np.add(x, 1, out=target)
    assert launches() == 2
    np.logaddexp(PLAIN, PLAIN, out=x)
    del target
    assert bits(x) == bits(numpy.logaddexp(PLAIN, PLAIN))
    assert moved() == (BYTES, 0)


def test_a_freed_block_brings_nothing_to_its_next_array(failures):
    for value in range(20):
        on_device()
        assert bits(np.array(PLAIN * value) + 1) == bits(PLAIN * value + 1)


def test_more_and_larger_arrays_than_the_device_holds(kind):
    with forced(kind), runtime_with(kind, device_memory=2 * 4 * BYTES):
        arrays, large = [np.array(PLAIN) for _ in range(6)], np.arange(5.0 * N)
        for _ in range(3):
            for i, each in enumerate([*arrays, large]):
                each += i
                sl.wait()
        assert launches() == 18 + 3 * 4  # the large one goes in pieces
        assert moved()[1] >= 12 * BYTES
    assert [bits(each) for each in arrays] == [bits(PLAIN + 3 * i) for i in range(6)]
    assert bits(large) == bits(numpy.arange(5.0 * N) + 18)


@thorough
def test_random_turns_of_both_sides_on_a_small_device(kind):
    """Slices of unlike lengths are not fused, so it needs few kernels. `logaddexp` needs a CPU."""

    def program(np, seed):
        rng, seen = random.Random(seed), []
        arrays = [np.array(PLAIN[:4000]) for _ in range(5)]
        for length in rng.sample(range(60, 1300), 300):
            i, j = rng.sample(range(5), 2)
            a, b = (arrays[k][rng.randrange(100) :: rng.choice([1, 1, 3])][:length] for k in (i, j))
            action = rng.choice(["add"] * 4 + ["cpu"] * 2 + ["read", "element", "sort", "new"])
            if action == "add":
                np.add(rng.choice([a, b]), 1, out=a)
            elif action == "cpu":
                np.logaddexp(b, -np.inf, out=a)
            elif action == "sort":
                a[::-1].sort()
            elif action == "new":
                arrays[i] = arrays[j] + 1
                seen.append(arrays[i][0])
            else:
                seen.append(a[7] if action == "element" else a[:50].tolist())
        return seen, [each.tolist() for each in arrays]

    small = runtime_with(kind, cpus=2, device_memory=2 * 4 * 32768)
    with tiny_tiles(smallest=8, block=64, tile=256), forced(kind), small:
        for seed in range(4 * STRESS):
            assert program(np, seed) == program(numpy, seed)
        assert launches() > 200


def test_spilled_arrays(kind, tmp_path):
    count = 1 << 20
    with forced(kind), runtime_with(kind, memory=16 << 20, spill_dir=tmp_path) as rt:
        arrays = [on_device(count) for _ in range(4)]
        arrays = [np.nextafter(np.nextafter(each, 0), np.inf) + 1 for each in arrays]
        assert all(bits(each) == bits(numpy.arange(2.0, count + 2)) for each in arrays)
        assert rt.stats().disk_bytes_written


def test_a_runtime_decides_which_device_there_is(kind):
    with forced(kind):
        with runtime_with(kind):
            x = on_device()
        assert not native.is_pending(x)
        y = on_device()
        with sl.Runtime(2, 0, 0):
            y += 1
            assert launches() == 1
    assert (x[-1], y[-1]) == (N, N + 1)


def test_threads_share_the_device(failures):
    shared = on_device()

    def program(k):
        for step in range(15):
            own = shared + k
            assert own[step] == step + 1 + k
            own.sort()
            own += 1
        return own.tolist()[-1]

    assert on_all_threads(program) == [N + 1 + k for k in range(THREADS)]


@pytest.mark.parametrize("method", ["compile", "allocate", "upload", "launch"])
def test_the_cpus_take_over_from_a_device_that_refuses(kind, failures, method):
    x = on_device()
    broken = mock.patch.object(queue_class(kind), method, side_effect=RuntimeError("no luck"))
    with broken:
        y = np.arange(N, dtype=float)
        if method == "compile":
            x -= -y[::-1] - 1
        else:
            y += 1
            sl.wait()
            x += 1
        sl.wait()
    expected = (N + 1, PLAIN) if method == "compile" else (PLAIN + 2, PLAIN + 1)
    assert numpy.all(numpy.asarray(x) == expected[0])
    assert bits(y) == bits(expected[1])
    assert f"failed to {method}: no luck" in failures.pop()


@thorough
def test_values_that_died_with_the_device_raise(kind):
    done = run_python(
        f"""
        from arrays.test_on_devices import *
        with choosing("{kind}:always"), np.errstate(all="ignore"):
            safe, x = on_device(), on_device()
            safe.tolist()
            queue_class("{kind}").wait = mock.Mock(side_effect=RuntimeError("it fell off the bus"))
            x += 1
            sl.wait()
            for lost in (x, x + 1):
                with pytest.raises(sl.DataLostError, match="fell off the bus"):
                    lost.tolist()
            assert (safe + 1)[-1] == N + 1
        """
    )
    assert "fell off the bus" in done.stderr


def test_cuda_memory_that_something_else_has_taken(quiet):
    require_played_gpus()
    from doubles.played_cuda.connect import library

    count = 1 << 18
    with forced("cuda"):
        arrays = [on_device(count) for _ in range(2)]
        library().played_leave_free(0, 0)
        try:
            arrays.append(np.arange(count, dtype=float) + 1)
            sl.wait()
            arrays.append(on_device(count))
        finally:
            library().played_leave_free(0, 1 << 30)
        assert all(bits(each) == bits(numpy.arange(1.0, count + 1)) for each in arrays)


@thorough
def test_warnings_name_their_lines(failures):
    text = "y = 1 / x\nz = np.sqrt(y - 0.5) + 1\ny + np.nan"
    names = {"np": np, "x": np.array(PLAIN)}
    with late_warnings() as shown:
        exec(compile(text, "script", "exec"), names)
        assert launches() == 1
        names["x"] = on_device() / N
        exec(compile(text, "again", "exec"), names)
        sl.wait()
    assert shown == [
        ("divide by zero encountered in divide", "script", 1),
        ("invalid value encountered in sqrt", "script", 2),
    ]


def test_errors_that_no_value_shows_are_left_to_the_cpus(failures):
    x = on_device()
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="overflow"):
        x * 1e308
    with late_warnings() as shown, np.errstate(under="warn"):
        (x / 3e307 / 7).tolist()
    assert shown[0][0] == "underflow encountered in divide"
    assert launches() == 1


@thorough
def test_a_rounded_value_is_computed_once(failures):
    """Otherwise the device and the CPUs could each have their own."""
    x = on_device()
    for _ in range(3):
        y = np.sin(x)
        z = y + 1
        z.tolist()
        assert native.is_stored(y)


@pytest.mark.parametrize(
    ("types", "name", "lack"),
    [("dd->d", "add", "has_float64"), ("ff->f", "add", "has_float32"),
     ("ff->f", "divide", "divides_float32"), ("ee->e", "add", "parameter_bytes")],
)  # fmt: skip
def test_what_a_device_cannot_do_faithfully_is_refused(types, name, lack):
    size = numpy.dtype(types[0]).itemsize
    load = Step(Code.LOAD, size, (), 0, 10, -1, "", "", 0, False)
    call = Step(Code.CALL, size, (0, 0), -1, -1, -1, name, types, 0, False)
    description = Description(1, False, False, 1, 11, (load, call))
    if types[0] != "e":
        assert name in source.generate(description, Target("opencl"))
    with pytest.raises(Unsupported, match=f"{name} for {types}"):
        source.generate(description, Target("opencl")._replace(**{lack: 4096 * (types[0] == "e")}))


@thorough
@pytest.mark.parametrize("is_wide", [False, True])
def test_reductions_masks_rolls_and_gathers_of_awkward_shapes(kind, failures, is_wide):
    if (is_wide or kind == "opencl") and STRESS == 1:
        pytest.skip("it compiles for too long; STARLOOM_TEST_STRESS=2 runs it")

    def program(np, shape):
        rng = numpy.random.default_rng(2)
        a = np.array(rng.integers(-9, 9, shape))
        mask, indices = np.array(rng.random(shape) < 0.3), np.array(rng.integers(-99, 99, shape))
        sl.wait()
        for axis in (0, 1):
            yield a.sum(axis, keepdims=True).tolist()
        yield a.sum()
        b = np.roll(a, (1, -2), (0, 1)) + a[::-1].ravel()[:99].copy()[indices]
        yield b.tolist()
        b[mask] = a[mask][::-1].copy()
        yield b.tolist()

    old = native.set_most_narrow(0 if is_wide else 1 << 30)
    try:
        with tiny_tiles(block=1024, tile=1024, window=1024):
            for shape in [(3, 2501), (2501, 3), (97, 101)][: 1 + STRESS]:
                assert list(program(np, shape)) == list(program(numpy, shape))
    finally:
        native.set_most_narrow(old)
    assert launches() >= 5


@thorough
def test_random_programs_agree(kind):
    size = 10 if kind == "cuda" else 1  # PoCL compiles several times as slowly
    batches = [check_random_programs(kind, range(at, at + size)) for at in (3000, 3101)]
    assert [failures for failures, _ in batches] == [[], []]
    assert sum(count for _, count in batches) > 2 * size


def test_compiling_does_not_hold_up_the_program(kind):
    gate, started = threading.Event(), threading.Event()

    def compile_slowly(*_):
        started.set()
        gate.wait(PATIENCE_S)
        raise Unsupported("anything")

    x = np.arange(8.0 * N)
    with (
        choosing(kind),
        mock.patch.object(offload.source, "generate", compile_slowly),
        mock.patch.dict(offload._kernels, clear=True),
    ):
        x *= 1
        sl.wait()
        offload.background.join()  # so it is open
        for _ in range(5):
            x *= 2
            sl.wait()
        assert started.wait(PATIENCE_S)
        assert (x[1], launches()) == (32, 0)
        gate.set()


def test_the_hosts_own_cores_are_no_device_unless_asked_for(quiet):
    require("opencl")
    if not all(device.is_cpu for device in sl.devices.find("opencl")):
        pytest.skip("there is a real one")
    with (
        mock.patch("starloom.devices.built_in._has_driver", return_value=True),
        mock.patch.object(native, "open_device", return_value=False) as open_device,
    ):
        for is_asked in (False, True):
            offload.close()
            offload.open_default(["opencl"], is_asked, is_forced=False)
            offload.background.join()
            assert open_device.called == is_asked
    offload.close()


def test_a_short_script_looks_for_no_device():
    run_python(
        """
        import starloom.numpy as np
        from starloom.devices import built_in
        built_in._has_driver = lambda: os._exit(1)
        assert (np.ones(1 << 20) * 2).sum() == 1 << 21
        assert "starloom.arrays.offload" not in sys.modules
        """
    )


@thorough
def test_a_long_script_finds_a_cuda_device_and_moves_there():
    """The CPUs are made to seem slow, since a played GPU is no faster than they are."""
    require_played_gpus()
    run_python(
        """
        import starloom.numpy as np
        from starloom._core import arrays as native
        from starloom.devices.kernels.cuda_queue import CudaQueue
        CudaQueue.seconds_between = lambda *_: 1e-6
        x, steps = np.zeros(1 << 18), 0
        while native.device_counts()[0] < 100:
            x += 1
            sl.wait()
            steps += 1
        assert native.device_counts()[1:] == (x.nbytes, 0)
        assert set(x.tolist()) == {steps}
        """
    )


def test_one_rank_of_several_takes_no_device(failures, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "1")
    assert (np.array(PLAIN) + 1)[1] == 2
    assert not launches()


def test_waiting_for_an_array_leaves_it_on_the_device(failures):
    sl.wait(x := on_device(8 * N))
    assert moved() == (x.nbytes, 0)


def test_a_bad_choice_is_named(quiet):
    with choosing("gpu"):
        x = np.ones(N)
        with pytest.raises(ValueError, match=r"STARLOOM_ARRAY_DEVICE must be one of .* not 'gpu'"):
            x.tolist()


def test_traces_and_explain_name_the_users_lines(kind, tmp_path):
    device_times.seconds_by_site.clear()
    with forced(kind), runtime_with(kind, trace=tmp_path / "trace"):
        x = on_device()
        np.nextafter(x, 0).tolist()
        assert "A device ran 1 of its kernels: 0.1 MB went there" in (text := report.text())
    name = f"test_on_devices.py:{on_device.__code__.co_firstlineno + 3}"
    assert "Device" in text
    assert name in text
    trace = sl.trace.load(tmp_path / "trace")
    workers = dict(zip(*trace.workers.select(["worker", "name"]).to_pydict().values(), strict=True))
    (task,) = (each for each in trace.tasks.to_pylist() if each["name"] == name)
    assert workers[task["worker"]] == f"{kind} arrays"
    assert name in task["source"]
    assert trace.transfers["bytes"].to_pylist().count(BYTES) == 2
    assert name in str(sl.trace.explain(trace))
