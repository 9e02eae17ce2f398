"""`starloom trace compare`, on runs whose differences were planted."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from in_process import invoke
from outside import shared_data
from planted_traces import Plan, Profile, mpi_paje
from simulated_toys import UNIT, datum, machine, simulate, step
from trace_samples import AWKWARD_NAMES

import starloom as sl
from starloom.cli import app
from starloom.trace import Metadata, Trace


def trace_of(tasks, workers=1, format="starloom", **tables):
    """Each task is its name, worker, start and end in ms, and a dict of further columns."""
    columns = {"id": range(len(tasks))}
    for at, key in enumerate(("name", "worker", "start", "end")):
        columns[key] = [round(t[at] * 1e6) if at > 1 else t[at] for t in tasks]
    for key in {key for task in tasks for more in task[4:] for key in more}:
        columns[key] = [task[4].get(key) for task in tasks]
    ranks = sorted(set(columns.get("rank", [0])))
    crew = {"rank": np.repeat(ranks, workers), "worker": [*range(workers)] * len(ranks)}
    crew["kind"] = ["cuda" if format == "kineto" else "cpu"] * len(crew["rank"])
    return Trace(Metadata(format, ranks=tuple(ranks)), tasks=columns, workers=crew, **tables)


def rounds(seed=0, jitter=0.1, count=40, workers=4, pause=0.0, scale=1.0, **changes):
    """Rounds of a `solve` for each worker and then one `reduce`, on a clock with noise."""
    generator, tasks, now = np.random.default_rng(seed), [], 0.0
    solves, takes = changes.pop("solves", 4), {"solve": 10, "reduce": 3} | changes

    def lasts(name):
        return scale * takes[name] * generator.lognormal(0, jitter)

    for _ in range(count):
        facts, free = {"submitted": round(now * 1e6)}, [now] * workers
        for _ in range(solves):
            worker = free.index(start := min(free))
            free[worker] += lasts("solve")
            tasks.append(("solve", worker, start, free[worker], facts))
        now = max(free) + lasts("reduce")
        tasks.append(("reduce", 0, max(free), now, facts))
        now += pause
    return trace_of(tasks, workers)


def compared(a, b, threshold=None):
    """Whatever the runs, the causes add up, and swapping the runs negates them."""
    result, back = sl.trace.compare(a, b, threshold), sl.trace.compare(b, a)
    assert result.change_s == pytest.approx(result.b["makespan_s"] - result.a["makespan_s"])
    assert sum(result.causes_s.values()) == pytest.approx(result.change_s, abs=1e-8)
    for cause, seconds in result.causes_s.items():
        assert back.causes_s[cause] == pytest.approx(-seconds, abs=0.1 * result.a["makespan_s"])
    json.dumps(result.to_dict(), allow_nan=False)
    return result


def assert_first(result, cause, name, share=1.0, within=0.2):
    assert result.outcome == "slower"
    first = result.changes[0]
    assert (first.cause, first.name) == (cause, name), result
    assert first.change_s == pytest.approx(share * result.change_s, rel=within), result
    assert first.title in result.verdict


@pytest.mark.parametrize(
    ("changes", "cause", "name"),
    [
        ({"solve": 13}, "slower_tasks", "solve"),
        ({"reduce": 6}, "slower_tasks", "reduce"),  # it runs alone, while three workers wait
        ({"solves": 8}, "more_tasks", "solve"),
        ({"pause": 3}, "waiting", "program"),
        ({"workers": 2}, "waiting", "parallelism"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_planted_change_comes_first_and_alone(changes, cause, name, seed):
    result = compared(rounds(seed), rounds(seed + 100, **changes))
    assert_first(result, cause, name)
    assert len(result.changes) == 1, result


def test_two_changes_each_get_their_own_share():
    result = compared(rounds(jitter=0), rounds(jitter=0, solve=15, pause=2))
    expected = {"slower_tasks": 0.2, "more_tasks": 0, "transfers": 0, "waiting": 0.078}
    assert result.causes_s == pytest.approx(expected, abs=1e-6)
    assert "from 10 ms to 15 ms, over 160 tasks" in result.changes[0].evidence


def test_slower_tasks_do_not_take_the_blame_for_fewer_workers():
    result = compared(rounds(jitter=0), rounds(jitter=0, workers=2, solve=11))
    assert result.causes_s["slower_tasks"] == pytest.approx(0.08)
    assert "workers from 4 to 2" in result.changes[0].evidence


@pytest.mark.parametrize("jitter", [0.02, 0.3])
@pytest.mark.parametrize("count", [5, 40])
def test_runs_that_differ_by_noise_alone_are_the_same(jitter, count):
    runs = [rounds(seed, jitter, count) for seed in range(13)]
    results = [sl.trace.compare(runs[0], other, threshold=0.0) for other in runs[1:]]
    assert [result.outcome for result in results] == ["same"] * 12
    assert all(result.passed for result in results)
    assert sum(bool(result.changes) for result in results) <= 1


def side_by_side(last_ms, others=7, count=20):
    """Rounds with a barrier, in which one task differs from the others' 10 ms."""
    length = max(10, last_ms)
    tasks = [("bulk", w, r * length, r * length + 10) for r in range(count) for w in range(others)]
    tasks += [("edge", others, r * length, r * length + last_ms) for r in range(count)]
    return trace_of(tasks, others + 2)


def test_a_straggler_is_blamed_for_the_waiting_that_it_causes():
    assert_first(compared(side_by_side(10), side_by_side(15)), "slower_tasks", "edge", within=1e-6)


def test_a_slower_task_that_the_run_hides_costs_nothing():
    result = compared(side_by_side(4), side_by_side(9))
    assert (result.outcome, set(result.causes_s.values())) == ("same", {0})
    assert [(change.name, change.change_s) for change in result.changes] == [("edge", 0)]


def chain(*lengths, name="step", **facts):
    ends = np.cumsum(lengths)
    return trace_of([(name, 0, e - n, e, facts) for e, n in zip(ends, lengths, strict=True)])


def test_one_long_task_is_a_change_and_one_short_stall_is_not():
    result = compared(chain(*[1] * 100), chain(*[1] * 50, 60, *[1] * 49))
    assert_first(result, "slower_tasks", "step")
    assert "in one task" in result.changes[0].evidence
    assert compared(chain(*[1] * 100), chain(*[1] * 50, 9, *[1] * 49)).outcome == "same"


def test_one_of_a_few_tasks_is_a_change():
    assert_first(compared(chain(50, 50, 50, 50), chain(50, 200, 50, 50)), "slower_tasks", "step")


def test_a_slowdown_of_half_the_run_is_not_taken_for_scatter():
    assert_first(compared(chain(*[5] * 96), chain(*[5] * 48, *[7] * 48)), "slower_tasks", "step")


def test_cores_that_others_took_are_noise_and_a_sleep_is_not():
    usual = chain(*[10] * 40, cpu_s=0.01, sleeps=0)
    crowded = compared(usual, chain(*[13] * 40, cpu_s=0.0099, sleeps=0), threshold=0.1)
    assert (crowded.outcome, crowded.passed, crowded.changes) == ("same", True, [])
    assert "In run B, tasks were kept off their cores for 24%" in crowded.notes[0]
    for facts in ({"cpu_s": 0.01, "sleeps": 1}, {"cpu_s": 0.013, "sleeps": 0}):
        assert_first(compared(usual, chain(*[13] * 40, **facts)), "slower_tasks", "step")


def test_more_of_a_large_size_is_not_a_slower_task():
    def mix(large):
        sizes = [1] * (60 - large) + [9] * large
        ends = np.cumsum(sizes)
        return trace_of(
            [("f", 0, e - n, e, {"bytes": n}) for e, n in zip(ends, sizes, strict=True)]
        )

    assert_first(compared(mix(10), mix(30)), "more_tasks", "f", within=1e-6)
    result = compared(chain(*[5] * 30, bytes=8), chain(*[9] * 30, bytes=16))
    assert_first(result, "slower_tasks", "step")
    assert "other sizes" in result.changes[0].evidence


def test_repeats_narrow_the_noise_or_widen_it():
    def repeats(scales, first_seed):
        return [rounds(first_seed + at, 0.02, scale=scale) for at, scale in enumerate(scales)]

    usual, slower = repeats([1] * 4, 0), repeats([1.03] * 4, 10)
    one = sl.trace.compare(usual[0], slower[0], threshold=0.02)
    assert (one.outcome, one.passed) == ("same", True)
    assert "noise is larger than the threshold" in one.verdict
    several = compared(usual, slower, threshold=0.02)
    assert (several.outcome, several.passed, several.changes[0].name) == ("slower", False, "solve")
    restless = compared(repeats([1, 1.3, 1, 1.1], 0), repeats([1.4, 1, 1.2, 1.15], 10))
    assert (restless.outcome, restless.changes) == ("same", [])


def test_a_slower_link_to_a_device_is_transfers(tmp_path):
    def program(rt):
        for _ in range(6):
            step(1, sl.InOut, on="cuda")(x := datum())
            step(0.5, sl.InOut)(x)
            rt.wait()

    for name, speed in (("a", 4), ("b", 1)):
        simulate(program, machine(2, ["cuda"], sl.Link(0, speed * UNIT)), trace=tmp_path / name)
    result = compared(tmp_path / "a", tmp_path / "b")
    assert_first(result, "transfers", None, within=1e-6)
    assert result.noise_s == 0


def two_ranks(folder, wire=1):
    with Plan(folder, ranks=2) as first, Plan(folder, rank=1, ranks=2) as second:
        task = first.task("ping", 5)
        for _ in range(20):
            task = second.task("pong", 5, [first.send(task, second, 1, 0, wire)], worker=0)
            task = first.task("ping", 5, [second.send(task, first, 0, 1, wire)], worker=0)
    return folder


def test_slower_messages_are_transfers(tmp_path):
    result = compared(two_ranks(tmp_path / "a"), two_ranks(tmp_path / "b", wire=4))
    assert_first(result, "transfers", None)
    assert (result.b["ranks"], result.b["bytes"]) == (2, 40 * 8000)


def test_a_message_that_nobody_has_asked_for_is_not_a_transfer():
    def run(late):
        tasks = [("f", 0, 0, 50, {"rank": 0, "submitted": 0})]
        tasks += [("g", 0, 51 + late, 99 + late, {"rank": 1, "submitted": (50 + late) * 10**6})]
        ends = {"from_rank": [0], "to_rank": [1], "sent": [50 * 10**6]}
        return trace_of(tasks, messages=ends | {"received": [(51 + late) * 10**6]})

    assert_first(compared(run(0), run(80)), "waiting", "program")


def training(loading=0, kernel=10, network=2):
    """Rank 1 loads data and runs its kernel, while rank 0 waits inside the collective."""
    tasks, now = [], 0
    for _ in range(20):
        end = now + loading + kernel + network
        for rank, start, takes in ((0, now, 10), (1, now + loading, kernel)):
            facts = {"rank": rank, "submitted": start * 10**6}
            tasks += [("gemm", 0, start, start + takes, facts)]
            tasks += [("ncclKernel_AllReduce", 1, start + takes, end, facts)]
        now = end
    return trace_of(tasks, 2, "kineto")


@pytest.mark.parametrize(
    ("changes", "cause", "name"),
    [
        ({"network": 8}, "transfers", None),
        ({"kernel": 16}, "slower_tasks", "gemm"),
        ({"loading": 40}, "waiting", None),
    ],
)
def test_waiting_inside_a_collective_is_not_moving_data(changes, cause, name):
    result = compared(training(), training(**changes))
    assert result.causes_s[cause] == pytest.approx(result.change_s)
    if name:
        assert "Most of the difference is on rank 1" in result.changes[0].evidence


def profile(path, loading=1, upload=1, origin=0):
    made = Profile(origin)
    made.kernel("Memcpy HtoD (Pageable -> Device)", 0, upload, bytes=8)
    for number in range(20):
        start = upload + number * (loading + 10)
        made.host("train_step", start, loading + 10)
        made.host("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start, loading)
        made.kernel("gemm", start + loading, 10)
    path.parent.mkdir(exist_ok=True)
    return made.save(path, 0, 1)


def test_a_profile_names_what_the_host_did_and_counts_its_first_copy(tmp_path):
    usual = profile(tmp_path / "a.json")
    result = compared(usual, profile(tmp_path / "b.json", loading=5))
    assert_first(result, "waiting", "program")
    assert "inside enumerate(DataLoader)" in result.changes[0].evidence
    assert_first(compared(usual, profile(tmp_path / "c.json", upload=90)), "transfers", None)


def test_the_time_between_a_profilers_cycles_does_not_count(tmp_path):
    for name, pause in (("a", 1000), ("b", 9000)):
        for cycle in range(2):
            profile(tmp_path / name / f"{cycle}.json", origin=cycle * pause)
    result = compared(tmp_path / "a", tmp_path / "b")
    assert (result.change_s, result.changes) == (0, [])


@pytest.mark.parametrize("work", ["solve", None])
def test_time_inside_mpi_is_not_a_slower_task(tmp_path, work):
    def run(name, slow=1, network=0.5):
        ranks, length = [[], []], slow + network
        for lap in range(20):
            for calls, takes in zip(ranks, (1, slow), strict=True):
                start = lap * length
                calls += [(work, start, start + takes) if work else ("MPI_Wait", start, start)]
                calls += [("MPI_Allreduce", start + takes, start + length)]
        return mpi_paje(tmp_path / name, ranks)

    slower = compared(run("a"), run("b", slow=2))
    assert_first(slower, "slower_tasks", work or "computing", within=1e-6)
    assert_first(compared(run("a"), run("c", network=2)), "transfers", None, within=1e-6)


@pytest.mark.parametrize(
    "path",
    [
        "starpu/fxt/mpi4_cholesky",
        "starpu/paje/opencl_vectors.raw.trace",
        pytest.param("kineto/mi250_rocm.json.gz", marks=pytest.mark.thorough),
    ],
)
def test_another_tools_trace_equals_itself(path):
    trace = sl.trace.load(shared_data(path))
    result = compared(trace, trace, threshold=0.0)
    assert (result.outcome, result.changes, result.passed) == ("same", [], True)
    assert set(result.causes_s.values()) == {0}


def test_starpu_on_a_larger_matrix_has_more_tasks():
    small, large = (shared_data("starpu/fxt", case) for case in ("cpu_cholesky", "cpu_flushed"))
    result = compared(small, large)
    counts = {task["name"]: (task["count_a"], task["count_b"]) for task in result.tasks}
    assert counts["tile_gemm"] == (56, 455)
    assert "more_tasks" in {change.cause for change in result.changes}


def record(folder, takes):
    with Plan(folder) as plan:
        for _ in range(40):
            plan.task("work", takes)
    return folder


def command(*arguments, status=0):
    return invoke(app, "trace", "compare", *arguments, status=status)


@pytest.mark.parametrize(("threshold", "status"), [("10%", 1), ("0.1", 1), ("10", 1), ("25%", 0)])
def test_a_threshold_sets_the_exit_status(tmp_path, threshold, status):
    a, b = record(tmp_path / "a", 10), record(tmp_path / "b", 12)
    result = command(a, b, "--threshold", threshold, "--json", status=status)
    assert json.loads(result.stdout)["passed"] is (status == 0)
    assert ("beyond the threshold of 10%" in result.stderr) == bool(status)
    assert "B is faster" in command(b, a, "--threshold", threshold).stdout


def test_the_text_and_the_report_name_the_change(tmp_path):
    a, b, page = record(tmp_path / "a", 10), record(tmp_path / "b", 12), tmp_path / "x.html"
    lines = command(a, b, "-o", page).stdout.splitlines()
    assert lines[0].startswith("B is slower than A: 240 ms against 200 ms, or +20.0%.")
    assert "  1. work is slower (+40 ms)" in lines
    assert "work is slower" in page.read_text()


def test_a_folders_last_runs_are_repeats(tmp_path):
    for folder, times in (("a", [99, 10, 10, 10]), ("b", [10.3] * 3)):
        for takes in times:
            record(tmp_path / folder, takes)
    report = json.loads(command(tmp_path / "a", tmp_path / "b", "--runs", 3, "--json").stdout)
    assert (report["outcome"], report["a"]["runs"]) == ("slower", 3)
    assert report["change"] == pytest.approx(0.03, rel=0.01)


def test_bad_input_names_its_cause(tmp_path):
    a, cut = record(tmp_path / "a", 10), tmp_path / "cut.sltrace"
    [file] = a.iterdir()
    cut.write_bytes(file.read_bytes()[:-300])
    Plan(tmp_path / "empty").writer.close()
    for arguments, cause in (
        ([tmp_path / "absent"], "No such file"),
        ([tmp_path / "empty"], "Run B holds no task"),
        ([a, "--threshold", "nan"], "such as 10%"),
        ([a, "--threshold=-5%"], "such as 10%"),
        ([a, "--runs", 3], "holds 1 run(s), and not 3"),
        ([a, "-o", file], "one of the traces"),
        ([a, "-o", tmp_path / "no" / "x.html"], "No such file"),
        ([cut, "--threshold", "5%"], "Run B is not whole"),
    ):
        result = command(a, *arguments, "--json", status=2)
        assert (result.stdout, cause in result.stderr) == ("", True), result.stderr
    assert "truncated" in command(a, cut).stdout


def test_names_stay_text():
    def run(takes):
        names = [name for name in AWKWARD_NAMES[:7] for _ in range(4)]
        return trace_of([(name, 0, i * takes, (i + 1) * takes) for i, name in enumerate(names)])

    result = sl.trace.compare(run(10), run(30))
    assert len(result.changes) == 7
    assert not set(str(result)) & set("\x00\x1b\r\x07")
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(result.html())
    assert not tags & {"script", "label"}
    assert "&lt;script&gt;alert(1)" in result.html()
