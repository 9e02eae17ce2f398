"""What a program sees and can do on the virtual clock."""

import asyncio
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from simulated_toys import SCHEDULERS, datum, machine, policy, simulate, step
from support import positive_definite, run_python

import starloom as sl
from starloom.models import Store, cpu_hardware

read, update = step(1, sl.In), step(1, sl.InOut)


@pytest.mark.parametrize("scheduler", [*SCHEDULERS, "python"])
def test_fork_and_join(scheduler):
    def program(rt):
        x = datum()
        update(x)
        for _ in range(8):
            read(x)
        update(x)

    stats = simulate(program, machine(4), scheduler=policy(scheduler))
    assert stats.makespan_s == 1 + 2 + 1
    assert stats.tasks_by_device == {"cpu": 10}
    assert (stats.bytes_moved, stats.messages_sent, stats.joules) == (0, 0, None)


@pytest.mark.parametrize(
    ("mode", "seconds"), [(sl.In, 1), (sl.Out, 4), (sl.InOut, 4), (sl.Commute, 4), (sl.Reduce, 1)]
)
def test_modes(mode, seconds):
    x, task = datum(), step(1, mode)
    assert simulate(lambda rt: [task(x) for _ in range(4)], machine(4)).makespan_s == seconds


def test_commuting_updates_overtake():
    def program(rt):
        x, late = datum(), datum()
        step(5, sl.Out)(late)
        step(1, sl.Commute, sl.In)(x, late)
        step(3, sl.Commute)(x)

    assert simulate(program, machine(2)).makespan_s == 6


def test_views_are_ordered_only_where_they_overlap():
    a = np.empty((8, 8))
    apart, crossing = (a[:, :4], a[:, 4:]), (a[:, :4], a[0])
    assert simulate(lambda rt: list(map(update, apart)), machine(2)).makespan_s == 1
    assert simulate(lambda rt: list(map(update, crossing)), machine(2)).makespan_s == 2


def test_array_memory_is_never_touched():
    source = """
    import ctypes, mmap
    from simulated_toys import machine, step
    sealed = mmap.mmap(-1, 256 * 256 * 8)
    a = np.frombuffer(sealed, np.float64).reshape(256, 256)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(a.ctypes.data), a.nbytes, 0) == 0
    with sl.Runtime(simulate=machine(2, ["cuda"])) as rt:
        for on in ("cpu", "cuda"):
            for mode in (sl.In, sl.Out, sl.InOut, sl.Commute, sl.Reduce):
                step(1, mode, on=on)(a[::2, ::-1])
                step(1, mode, on=on)([a[0], a[1]])
        rt.wait(a)
        with rt.acquire(a, sl.InOut):
            pass
    print(sum(rt.stats().tasks_by_device.values()))
    """
    assert run_python(source).stdout == "20\n"


def test_futures_order_tasks_and_give_none():
    with sl.Runtime(simulate=machine(4)) as rt:
        first = step(2)()
        second = step(3)(first)
        third = step(4).options(after=second)()
        assert first.result() is None
        assert rt.stats().makespan_s == 2
        assert third.exception() is None
    assert rt.stats().makespan_s == 9


@pytest.mark.parametrize("how", ["wait", "result", "acquire", "poll", "await"])
def test_waiting_for_one_task_holds_the_program_only_that_long(how):
    async def follow(future):
        return await future

    def program(rt):
        x = datum()
        step(10)()
        future = step(2, sl.Out)(x)
        if how == "wait":
            rt.wait(x)
        elif how == "result":
            future.result(timeout=20)
        elif how == "acquire":
            with rt.acquire(x, sl.In) as array:
                assert array.shape == x.shape
        elif how == "poll":
            while not future.done():
                pass
        else:
            assert asyncio.run(follow(future)) is None
        step(9)()

    assert simulate(program, machine(3)).makespan_s == 11


def test_waiting_for_what_an_acquire_blocks_raises():
    with sl.Runtime(simulate=machine()) as rt:
        x = datum()
        with rt.acquire(x), pytest.raises(sl.DeadlockError):
            update(x).result()
    assert rt.stats().makespan_s == 1


@pytest.mark.parametrize("scheduler", [*SCHEDULERS, "python"])
def test_a_cancelled_task_takes_no_time_and_stops_its_dependants(scheduler):
    anywhere = step(100, sl.InOut, on=("cpu", "cuda"))
    with sl.Runtime(simulate=machine(1, ["cuda"]), scheduler=policy(scheduler)) as rt:
        x = datum()
        update(x)
        doomed = anywhere(x)
        dependants = [anywhere(x), step(100)(doomed), step(100).options(after=doomed)()]
        assert doomed.cancel()
        with pytest.raises(CancelledError):
            doomed.result()
        assert all(isinstance(f.exception(), sl.DependencyError) for f in dependants)
        rt.wait()
        update(x)
    assert rt.stats().makespan_s == 2
    assert rt.stats().tasks_by_device == {"cpu": 2, "cuda": 0}
    assert rt.stats().bytes_moved == 0


def test_a_callback_runs_at_the_virtual_time_when_its_task_ends():
    left = iter(range(300))
    tick = step(1)

    def again(_):
        if next(left, None) is not None:
            tick().add_done_callback(again)

    def program(rt):
        step(100)()
        again(None)

    assert simulate(program, machine(2)).makespan_s == 300


def test_a_callback_may_wait():
    seen = []

    def program(rt):
        step(1)().add_done_callback(lambda _: seen.append(step(2)().result()))

    assert simulate(program, machine()).makespan_s == 3
    assert seen == [None]


@pytest.mark.parametrize(("window", "seconds"), [(1, 6), (100, 2)])
def test_the_window_limits_parallelism(window, seconds):
    task = step(1)
    stats = simulate(lambda rt: [task() for _ in range(12)], machine(6), window=window)
    assert stats.makespan_s == seconds


@pytest.mark.parametrize("scheduler", ["eager", "python"])
def test_several_threads_share_one_clock(scheduler):
    on_device = step(1, sl.InOut, on="cuda")

    def work():
        x = datum()
        for _ in range(200):
            on_device(x)
            update(x).result()
            rt.wait(x)

    with sl.Runtime(simulate=machine(1, ["cuda"]), scheduler=policy(scheduler)) as rt:
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert rt.stats().tasks_by_device == {"cpu": 600, "cuda": 600}
    assert rt.stats().bytes_moved == 1200 * 1000
    assert 800 <= rt.stats().makespan_s <= 2400


def test_ctrl_c_ends_a_simulation():
    source = """
    import signal
    from simulated_toys import datum, machine, step
    x, task = datum(), step(1, sl.InOut, on="cuda")
    try:
        with sl.Runtime(simulate=machine(1, ["cuda"])) as rt:
            futures = [task(x) for _ in range(5000)]
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            while True:
                task(x)
    except KeyboardInterrupt:
        print(all(future.done() for future in futures))
    """
    assert run_python(source).stdout == "True\n"


def test_runtime_arguments_narrow_the_machine():
    big, task = machine(4, ["cuda", "cuda"]), step(1, on=("cpu", "cuda"))

    def makespan(**options):
        return simulate(lambda rt: [task() for _ in range(8)], big, **options).makespan_s

    assert makespan(cuda=0) == 2
    assert makespan(cpus=2, cuda=0) == 4
    assert makespan(cpus=0, cuda=1) == 8
    assert makespan(cpus=8, cuda=0) == 1
    with pytest.raises(ValueError, match="cuda=3, but the simulated machine has 2"):
        makespan(cuda=3)


def test_overhead_is_added_to_each_task():
    x = datum()
    stats = simulate(lambda rt: [update(x) for _ in range(4)], machine(task_overhead_s=0.25))
    assert stats.makespan_s == 5


def test_noise_has_the_stated_mean_and_deviation(tmp_path):
    task = step(1)
    simulate(lambda rt: [task() for _ in range(4000)], machine(noise=0.2), trace=tmp_path)
    tasks = sl.trace.load(tmp_path).tasks
    seconds = (tasks["end"].to_numpy() - tasks["start"].to_numpy()) / 1e9
    assert (seconds.mean(), seconds.std()) == pytest.approx((1, 0.2), abs=0.015)


def test_sums_that_are_equal_on_paper_end_together():
    def program(rt):
        x, y = datum(), datum()
        step(0.1, sl.Out)(x)
        step(0.2, sl.InOut)(x)
        step(0.3, sl.Out)(y)
        rt.wait(y)
        assert rt.stats().tasks_by_device == {"cpu": 3}

    simulate(program, machine(2))


def test_joules_are_idle_power_plus_what_tasks_add():
    gpu = sl.MachineDevice("cuda", "gpu", sl.Link(0, 1), sl.Link(0, 1), None, 50, 200)
    powered = sl.Machine(2, [gpu], cpu_idle_watts=1, cpu_busy_watts=10)
    stats = simulate(lambda rt: (step(3)(), step(2, on="cuda")()), powered)
    assert stats.joules == pytest.approx(10 * 3 + 1 * 3 + 200 * 2 + 50 * 1)
    assert stats.device_time_s == {"cuda": 2}


def test_a_missing_cost_names_the_task_and_device():
    task = step(1, name="blur")
    task.on("cuda")(lambda *arguments: None)
    with sl.Runtime(simulate=machine(1, ["cuda"])) as rt:
        with pytest.raises(LookupError, match=r"blur\(\) on cuda0 \(cuda\), with uint8\[1000\]"):
            task(datum())
        task.options(on="cpu")(datum())
    assert rt.stats().makespan_s == 1


def test_a_local_machine_turns_flops_into_time_by_its_stored_rate():
    Store().add_rate(cpu_hardware(), "flops/float64", 2e9)
    task = sl.task(lambda x: None, flops=5e9)
    assert simulate(lambda rt: task(np.empty(3)), sl.Machine.local(1, 0, 0)).makespan_s == 2.5
    with pytest.raises(LookupError):
        simulate(lambda rt: task(np.empty(3)), machine())


def test_a_library_routine_is_simulated_unchanged():
    a = positive_definite(256)
    with sl.Runtime(1, 0, 0) as real:
        for _ in range(4):
            sl.linalg.cholesky(a, 64)
    stats = simulate(lambda rt: sl.linalg.cholesky(a, 64), sl.Machine.local(1, 0, 0))
    checks = 256 // 64  # of the pivots, which a simulation does not have
    assert (stats.tasks_by_device["cpu"] + checks) * 4 == real.stats().tasks_by_device["cpu"]
    assert stats.makespan_s > 0


def test_a_cost_beyond_the_clock_is_refused():
    with pytest.raises(ValueError, match=r"step\(\) would take 1e\+30 s on cpu"):
        simulate(lambda rt: step(1e30)(), machine())


def test_a_simulation_teaches_the_models_nothing(home):
    simulate(lambda rt: update(datum()), machine(1, ["cuda"]))
    assert list(home.iterdir()) == []
