"""`starloom simulate`."""

import gzip
import json
import time

import numpy as np
import pytest
from device_tasks import bump, require
from simulated_toys import (
    LINK,
    SCHEDULERS,
    UNIT,
    EarliestFinish,
    datum,
    machine,
    never_run,
    random_program,
    simulate,
    step,
)
from typer.testing import CliRunner

import starloom as sl
from starloom.cli import app
from starloom.trace.recording.writer import Writer

update = step(1, sl.InOut)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, ["simulate", *map(str, arguments)])
    assert result.exit_code == status, (result.stderr, result.exception)
    return result


def replayed(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def refusal(*arguments):
    result = command(*arguments, "--json", status=2)
    assert result.stdout == ""
    return result.stderr


@pytest.fixture
def record(tmp_path):
    def record(program, on=None, **options):
        simulate(program, on or machine(), trace=tmp_path / "run", **options)
        return tmp_path / "run"

    return record


def eight_tasks(rt):
    for _ in range(8):
        update(datum())


def timetable(folder):
    columns = ["name", "worker", "start", "end", "bytes", "footprint", "priority", "outcome"]
    return sl.trace.load(folder).tasks.select(columns).to_pylist()


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("seed", range(2))
def test_a_simulated_run_is_repeated_exactly(tmp_path, seed, scheduler):
    fast = sl.Link(0.01, 7 * UNIT)
    box = machine(
        3,
        ["cuda", "cuda"],
        fast,
        6 * UNIT,
        peer_links={("cuda0", "cuda1"): LINK},
        host_link=fast,
        peers_share_host_link=seed == 1,
        task_overhead_s=0.01 * seed,
    )
    first, second = tmp_path / "first", tmp_path / "second"
    window = 10 if seed == 3 else 1000
    program = random_program(seed, 150, waits=seed > 0)
    stats = simulate(program, box, scheduler=scheduler, window=window, trace=first)
    report = replayed(first, "--trace", second)
    assert report["makespan_s"] == report["recorded_makespan_s"] == pytest.approx(stats.makespan_s)
    assert report["tasks_by_device"] == stats.tasks_by_device
    assert report["bytes_moved"] == stats.bytes_moved
    assert timetable(second) == timetable(first)


@pytest.mark.parametrize("seed", range(3))
def test_a_what_if_equals_simulating_the_program_that_way(record, seed):
    box = machine(2, ["cuda"], sl.Link(0.01, 7 * UNIT))
    program = random_program(seed, 150, waits=True)
    run = record(program, box, scheduler="eager")
    direct = simulate(program, box, scheduler="dmdas", cpus=5, device_memory=6 * UNIT)
    report = replayed(run, "--scheduler", "dmdas", "--cpus", 5, "--device-memory", "6kB")
    assert report["makespan_s"] == pytest.approx(direct.makespan_s)
    assert report["bytes_moved"] == direct.bytes_moved
    assert (report["scheduler"], report["workers"]) == ("dmdas", {"cpu": 5, "cuda": 1})


def test_each_task_keeps_its_own_duration(record):
    report = replayed(record(random_program(0), machine(3, noise=0.5)))
    assert report["makespan_s"] == pytest.approx(report["recorded_makespan_s"], rel=1e-6)


@pytest.mark.parametrize(("cpus", "seconds"), [(1, 8), (3, 3), (100, 1)])
def test_more_workers(record, cpus, seconds):
    assert replayed(record(eight_tasks), "--cpus", cpus)["makespan_s"] == seconds


def test_more_devices_and_more_memory(record):
    task, data = step(10, sl.In, on="cuda"), [datum() for _ in range(2)]
    run = record(lambda rt: list(map(task, data * 2)), machine(1, ["cuda"], memory=UNIT))
    assert replayed(run, "--scheduler", "eager")["makespan_s"] == 44
    assert replayed(run, "--device-memory", "1MiB")["makespan_s"] == 41
    assert replayed(run, "--cuda", 4, "--scheduler", "dmda")["makespan_s"] <= 21
    assert "step() runs only on cuda" in refusal(run, "--cuda", 0)
    assert "had no opencl device" in refusal(run, "--opencl", 1)
    assert "step" in refusal(run, "--device-memory", 10)


@pytest.mark.parametrize("how", ["wait", "drain", "wait for one", "result", "acquire"])
def test_the_programs_waits_limit_the_speed_up(record, how):
    def program(rt):
        for _ in range(4):
            x = datum()
            future = update(x)
            update(datum())
            if how == "acquire":
                with rt.acquire(x, sl.In):
                    continue
            waits = {"wait": rt.wait, "drain": rt.drain, "result": future.result}
            waits[how]() if how in waits else rt.wait(x)

    assert replayed(record(program), "--cpus", 100)["makespan_s"] == 4


def test_a_wait_that_cost_nothing_when_recorded_still_counts(record):
    def program(rt):
        step(10)()
        short, other = step(1)(), step(2)()
        other.result()
        short.result()
        step(20)()

    run = record(program, machine(3), scheduler="eager")
    assert replayed(run)["makespan_s"] == 22
    assert replayed(run, "--cpus", 2)["makespan_s"] == 23


def test_freed_arrays_are_not_written_back(record):
    task = step(1, sl.InOut, on="cuda")
    run = record(lambda rt: [task(datum()) for _ in range(5)], machine(1, ["cuda"]))
    assert replayed(run)["bytes_moved"] == 5 * UNIT


def test_overlapping_views_are_freed_together(record):
    box = machine(3, ["cuda"] * 3, sl.Link(0.01, 7 * UNIT), 6 * UNIT, host_link=LINK)
    box = box.replace(peer_links={("cuda0", "cuda1"): LINK})
    report = replayed(record(random_program(47, 200, True), box, scheduler="eager", window=40))
    assert report["makespan_s"] == report["recorded_makespan_s"]


def test_futures_objects_and_cancellation(record):
    def program(rt):
        shared = []
        second = step(2)(step(1)())
        update(shared)
        step(5, sl.InOut).options(after=second)(shared)
        doomed = step(100, sl.InOut)(shared)
        step(100)(doomed)
        doomed.cancel()

    report = replayed(record(program), "--cpus", 8)
    assert (report["makespan_s"], report["tasks_by_device"]) == (8, {"cpu": 4})


def test_a_machine_file_adds_a_device_and_its_costs(record, tmp_path):
    def program(rt):
        x = np.empty((10, 25), np.float32)
        for _ in range(3):
            step(5, sl.InOut, name="blur")(x)
        step(2, sl.In, name="save")(x)

    (tmp_path / "box.toml").write_text("""
        version = 1
        cpu = { workers = 1, idle_watts = 0, busy_watts = 10 }
        device = [{ kind = "cuda", link = { bytes_per_s = 1000 }, busy_watts = 100 }]
        [[cost]]
        task = "blur"
        on = "cuda"
        entries = [
            { arrays = ["float32[10,25]"], seconds = 0.5 },
            { arrays = ["float32[25,10]"], seconds = 99 },
        ]
    """)
    report = replayed(record(program), "--machine", tmp_path / "box.toml")
    assert report["makespan_s"] == 1 + 1.5 + 1 + 2
    assert report["tasks_by_device"] == {"cpu": 1, "cuda": 3}
    assert report["joules"] == pytest.approx(150 + 20)
    assert report["notes"][0].endswith("recorded time: blur() on cpu, save() on cpu.")
    assert "save() on cuda0" in refusal(
        tmp_path / "run", "--machine", tmp_path / "box.toml", "--cpus", 0
    )


def test_a_call_that_was_kept_off_a_device_stays_off(record):
    task = step(10)
    task.on("cuda", cost=1)(never_run)
    run = record(lambda rt: task.options(on="cpu")(), machine(1, ["cuda"]))
    assert replayed(run)["makespan_s"] == 10


@sl.task
def nap(x: sl.InOut, fails=False):
    time.sleep(0.02)
    if fails:
        raise ValueError("planted")


def test_a_real_run_keeps_its_durations_and_the_programs_own_time(tmp_path):
    with sl.Runtime(1, 0, 0, trace=tmp_path) as rt:
        for _ in range(2):
            for _ in range(4):
                nap(datum())
            rt.wait()
            time.sleep(0.1)
        nap(x := datum(), True).exception()
        nap(x)
    tasks = sl.trace.load(tmp_path).tasks.to_pylist()[:9]
    seconds = [(task["end"] - task["start"]) / 1e9 for task in tasks]
    same, wider = replayed(tmp_path), replayed(tmp_path, "--cpus", 4)
    assert same["makespan_s"] == pytest.approx(same["recorded_makespan_s"], rel=0.3)
    assert same["tasks_by_device"] == {"cpu": 9}
    least = max(seconds[:4]) + max(seconds[4:8]) + seconds[8] + 0.2
    assert least <= wider["makespan_s"] < same["makespan_s"]


def test_a_real_run_with_results_as_data(tmp_path):
    make, accumulate = sl.task(lambda: np.zeros(9)), sl.task(lambda x: None, modes={0: sl.Reduce})
    with sl.Runtime(2, 0, 0, trace=tmp_path), sl.region("all"):
        for _ in range(3):
            nap(datum())
            nap(future := make())
            accumulate(future)
            nap(future.result()[2:])
            sl.task(len)([datum() for _ in range(300)])
    assert replayed(tmp_path, "--cpus", 3)["tasks_by_device"] == {"cpu": 18}


def test_a_real_device_moves_the_same_bytes(tmp_path):
    require("opencl")
    data = [np.zeros(4096, np.uint64) for _ in range(3)]
    with sl.Runtime(1, 0, 1, trace=tmp_path) as rt:
        for wait in (rt.drain, rt.wait, lambda: rt.wait(data[0]), rt.drain):
            for x in data:
                bump.options(on="opencl")(x)
            wait()
    report = replayed(tmp_path)
    assert report["bytes_moved"] == rt.stats().bytes_moved
    assert report["tasks_by_device"] == {"cpu": 0, "opencl": 12}


def test_the_text_compares_both_runs(record, home):
    assert command(record(eight_tasks), "--cpus", 4).stdout.splitlines() == [
        "Recorded       8.000 s  auto on 1 cpu",
        "Simulated      2.000 s  auto on 4 cpu",
        "",
        "The replay takes 0.25 times as long as the recorded run.",
        "Tasks: 8 cpu. Moved: 0 B.",
    ]
    assert list(home.iterdir()) == []


def test_the_environment_does_not_make_a_replay_record_itself(record, monkeypatch):
    run = record(eight_tasks)
    monkeypatch.setenv("STARLOOM_TRACE", str(run))
    replayed(run)
    assert len(list(run.iterdir())) == 1


def test_a_python_policy_gives_way_to_auto(record):
    result = command(record(eight_tasks, scheduler=EarliestFinish()))
    assert "policy, EarliestFinish, is not in the trace" in result.stderr


def test_gzipped_and_truncated_files(record, tmp_path):
    content = next(record(eight_tasks).iterdir()).read_bytes()
    (tmp_path / "packed").write_bytes(gzip.compress(content))
    assert replayed(tmp_path / "packed")["makespan_s"] == 8
    for length in range(0, len(content), 151):
        (tmp_path / "cut").write_bytes(content[:length])
        result = CliRunner().invoke(app, ["simulate", str(tmp_path / "cut")])
        assert result.exit_code == 2 or "truncated" in result.stderr, result.exception


def test_what_can_not_be_replayed_is_refused(record, tmp_path):
    run = record(eight_tasks)
    assert "No such file" in refusal(tmp_path / "absent")
    assert "No such file" in refusal(run, "--machine", tmp_path / "absent")
    assert "choose from 'auto'" in refusal(run, "--scheduler", "best")
    assert "such as 8e9" in refusal(run, "--device-memory", "lots")
    assert "cpus must be" in refusal(run, "--cpus", 0)
    machine(nodes=2, network=LINK).save(tmp_path / "two.toml")
    assert "has 2 nodes" in refusal(run, "--machine", tmp_path / "two.toml")
    assert "not a trace" in refusal(tmp_path / "two.toml")

    event = {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1, "dur": 2}
    (tmp_path / "torch.json").write_text(json.dumps({"traceEvents": [event]}))
    assert "is a kineto trace" in refusal(tmp_path / "torch.json")
    for rank in range(2):
        Writer(tmp_path / "ranks", rank, 2, "run").close()
    assert "on 2 ranks" in refusal(tmp_path / "ranks")
    assert "no finished task" in refusal(record(lambda rt: None))
