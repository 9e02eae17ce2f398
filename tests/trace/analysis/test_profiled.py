"""Each cause of idle time, planted in another tool's trace whose every time is known."""

import json
import random
import time

import numpy as np
import pytest
from outside import module
from planted_traces import Profile, mpi_paje

import starloom as sl
from starloom.trace.analysis.stretches import Stretches
from starloom.trace.span_names import activity, is_collective_kernel

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"


def diagnosed(path, *kinds):
    result = sl.trace.explain(path)
    assert [finding.kind for finding in result.findings] == list(kinds), result
    for part, spent in result.worker_time_s.items():
        causes = sum(row["time_s"] for row in result.causes if row["part"] == part)
        assert causes == pytest.approx(0 if part == "computing" else spent)
    for worker in result.workers:
        assert sum(worker["time_s"].values()) == pytest.approx(result.makespan_s)
    assert result.lower_bound_s <= result.makespan_s
    json.dumps(result.to_dict(), allow_nan=False)
    assert "sl." not in str(result)
    return result


def ms(result, cause, **where):
    rows = [row for row in result.causes if row.items() >= {"cause": cause, **where}.items()]
    return pytest.approx(sum(row["time_s"] for row in rows) * 1e3, rel=0.01, abs=0.05)


def steps_with(pause, **options):
    """Five steps of 10 ms, with 20 ms between them."""
    profile = Profile(**options)
    for step in range(5):
        profile.host(f"ProfilerStep#{step}", 30 * step, 30)
        profile.kernel("gemm", 30 * step, 10)
        pause(profile, 30 * step + 10)
    return profile


@pytest.mark.parametrize(
    ("name", "category", "kind"),
    [
        (LOADER, "user_annotation", "data_loader"),
        ("torch/utils/data/dataloader.py(701): __next__", "python_function", "data_loader"),
        ("[pl][profile][_Loop].train_dataloader_next", "user_annotation", "data_loader"),
        ("cudaMalloc", "cuda_runtime", "allocation"),
        ("backend_compile (dynamo_timed)", "user_annotation", "compilation"),
        ("cudaStreamCreate", "cuda_runtime", "slow_driver"),
        ("save_checkpoint", "user_annotation", "io"),
        ("Python GC", "python_function", "garbage_collection"),
        ("<built-in function sleep>", "python_function", "sleep"),
        ("tokenize", "user_annotation", "slow_submitter"),
        ("aten::sort", "cpu_op", "slow_submitter"),
    ],
)
def test_a_pause_is_named_after_what_the_host_did(tmp_path, name, category, kind):
    def pause(profile, start):
        profile.host(name, start, 19.99, category)
        for k in range(10):
            profile.host("aten::stack", start + k, 0.1, "cpu_op")

    (finding,) = diagnosed(steps_with(pause).save(tmp_path / "t.json"), kind).findings
    assert finding.cost_s == pytest.approx(0.08, rel=0.01)
    assert name in finding.evidence


@pytest.mark.parametrize("name", ["## backward ##", "Optimizer.step#Adam.step", "tokenize"])
def test_only_the_programs_own_work_is_sent_to_the_loader(tmp_path, name):
    profile = steps_with(lambda profile, at: profile.host(name, at, 19.9))
    (finding,) = diagnosed(profile.save(tmp_path / "t.json"), "slow_submitter").findings
    assert ("DataLoader" in finding.remedy) == (name == "tokenize")


def test_a_loader_and_tiny_kernels_each_get_their_own_time(tmp_path):
    profile = Profile()
    for step in range(3):
        profile.host(LOADER, 20 * step, 9.99)
        for k in range(500):
            profile.kernel("add", 20 * step + 10 + k / 50, 0.004)
    result = diagnosed(profile.save(tmp_path / "t.json"), "small_tasks", "data_loader")
    assert [f.cost_s for f in result.findings] == pytest.approx([0.024, 0.02], rel=0.01)
    assert "num_workers" in result.findings[1].remedy


def test_only_the_launching_thread_is_blamed(tmp_path):
    def pause(profile, start):
        profile.host("tokenize", start, 19.9)
        profile.host(LOADER, start - 5, 29, thread=1)

    result = diagnosed(steps_with(pause).save(tmp_path / "t.json"), "slow_submitter")
    assert result.findings[0].facts["region"] == "tokenize"


def test_a_loader_that_the_queue_hides_is_healthy(tmp_path):
    profile = Profile()
    for step in range(9):
        profile.host(LOADER, 8 * step, 7.9)
        profile.kernel("gemm", 8 + 10 * step, 10, launched=8 * step + 7.95)
    assert "Nothing stands out" in diagnosed(profile.save(tmp_path / "t.json")).verdict


def test_what_the_trace_does_not_show_is_unknown(tmp_path):
    silent = diagnosed(steps_with(lambda *_: None).save(tmp_path / "t.json"), "slow_submitter")
    assert "unknown" in silent.findings[0].evidence
    assert "with_stack" in silent.findings[0].remedy
    profile = Profile()
    profile.host(LOADER, 1, 100)
    for step in range(5):
        profile.kernel("gemm", 30 * step + 1, 10, launched=step / 10)
    queued = diagnosed(profile.save(tmp_path / "t.json"))
    assert ms(queued, "unknown") == 80
    assert "80 ms of 130 ms is unknown" in queued.verdict


@pytest.mark.parametrize(("waits", "blamed"), [(29, 20), (8, 8)])
def test_a_synchronisation_costs_the_lead_that_the_host_lost(tmp_path, waits, blamed):
    profile = Profile()
    for step in range(5):
        profile.kernel("gemm", 50 * step, 30)
        profile.host("aten::item", 50 * step + 30 - waits, waits, "cpu_op")
        profile.host("log", 50 * step + 30, 19.99)
    result = sl.trace.explain(profile.save(tmp_path / "t.json"))
    assert ms(result, "synchronisation", name="aten::item, then log") == 4 * blamed
    assert ms(result, "host", name="log") == 4 * (20 - blamed)


def test_copies_before_the_first_kernel_and_after_the_last_count(tmp_path):
    profile = Profile()
    profile.kernel("Memcpy HtoD (Pageable -> Device)", 0, 30, bytes=10**8)
    profile.kernel("gemm", 30, 10)
    profile.kernel("Memcpy DtoH (Device -> Pinned)", 40, 20, stream=8, bytes=10**8)
    result = diagnosed(profile.save(tmp_path / "t.json"), "transfer_bound")
    assert (result.makespan_s, result.findings[0].cost_s) == pytest.approx((0.06, 0.05))
    assert ms(result, "copy", name="Memcpy DtoH (Device -> Pinned)") == 20
    assert "pin_memory" in result.findings[0].remedy


def test_a_fill_counts_on_a_stream_that_runs_no_kernel(tmp_path):
    profile = Profile()
    profile.kernel("Memset (Device)", 0, 30, stream=9)
    profile.kernel("gemm", 30, 10)
    result = diagnosed(profile.save(tmp_path / "t.json"), "transfer_bound")
    assert ms(result, "copy", name="Memset (Device)") == 30


def test_a_loader_before_the_only_step_is_not_passed_over(tmp_path):
    profile = Profile()
    profile.host(LOADER, 0, 50)
    profile.kernel("gemm", 50.1, 10)
    notes = diagnosed(profile.save(tmp_path / "t.json")).notes
    assert any("spent 50 ms loading data" in note for note in notes)


def test_a_rank_that_lacks_a_cycle_has_not_less_work(tmp_path):
    for rank, cycle in ((0, 0), (0, 1), (1, 0)):
        profile = Profile(origin=cycle * 300_000)
        profile.kernel("gemm", 0, 20)
        profile.save(tmp_path / f"{rank}-{cycle}.json", rank, 2)
    assert ms(diagnosed(tmp_path), "unknown") == 20


def test_a_copy_in_the_background_is_not_blamed_for_a_slow_host(tmp_path):
    def pause(profile, start):
        profile.host("tokenize", start, 19.9)
        if start < 100:
            profile.kernel("Memcpy HtoD (Pinned -> Device)", start, 25, stream=8, thread=1)

    diagnosed(steps_with(pause).save(tmp_path / "t.json"), "slow_submitter")


def test_devices_of_one_process_that_take_turns(tmp_path):
    profile = Profile()
    for turn in range(10):
        profile.kernel("layer", 10 * turn, 10, device=turn % 2)
    assert ms(diagnosed(profile.save(tmp_path / "t.json"), "serial_chain"), "other_device") == 100


@pytest.mark.parametrize(("api", "says", "not_"), [("cuda", "CUDA", "HIP"), ("hip", "HIP", "CUDA")])
def test_advice_fits_the_device(tmp_path, api, says, not_):
    profile = Profile(api=api)
    for k in range(100):
        profile.kernel("add", k / 50, 0.004)
    (finding,) = diagnosed(profile.save(tmp_path / "t.json"), "small_tasks").findings
    assert f"{says} graph" in finding.remedy
    assert not_ not in finding.remedy


def ranks_of(folder, arrivals, moving, name=NCCL, skew=0, world=None, loads=False, **args):
    """Six steps, in which each rank computes or loads until its arrival, and then they meet."""
    period = max(arrivals) + moving
    for rank, arrival in enumerate(arrivals):
        profile = Profile(origin=skew * rank)
        for start in np.arange(6) * period:
            waits = arrival - min(arrivals) if loads else 0
            profile.host(LOADER, start, waits)
            profile.kernel("gemm", start + waits, arrival - waits)
            profile.kernel(name, start + arrival, period - arrival, stream=20, **args)
        profile.save(folder / f"{rank}.json", rank, world or len(arrivals))
    return folder


@pytest.mark.parametrize("skew", [0, 0.3, -4])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        (NCCL, {}),
        ("ncclKernel_SendRecv", {}),
        ("void rocshmem_alltoall_kernel<8>()", {}),
        ("k", {"Collective name": "gather"}),
    ],
)
def test_waiting_for_a_rank_is_told_from_moving_data(tmp_path, name, args, skew):
    args = {key: f"all{value}" for key, value in args.items()}
    result = diagnosed(ranks_of(tmp_path, [10, 10, 30], 1, name, skew, **args), "straggling_rank")
    assert ms(result, "late_rank", late_rank=2) == 2 * 6 * 20
    assert ms(result, "network") == 3 * 6
    (finding,) = result.findings
    assert finding.cost_s == pytest.approx(0.12, rel=0.01)
    assert (finding.facts["rank"], finding.facts["slowdown"]) == (2, pytest.approx(3))


def test_a_slow_network_has_no_late_rank_though_clocks_differ(tmp_path):
    result = diagnosed(ranks_of(tmp_path, [10, 10], 20, skew=6), "transfer_bound")
    assert ms(result, "network") == 240
    assert "No rank was late" in result.findings[0].evidence


def test_a_late_rank_is_reported_once_with_what_delayed_it(tmp_path):
    result = diagnosed(ranks_of(tmp_path, [30, 10], 1, loads=True), "straggling_rank")
    (finding,) = result.findings
    assert (finding.facts["rank"], finding.facts["names"]) == (0, [LOADER])
    assert "num_workers" in finding.remedy


@pytest.mark.parametrize("arrivals", [[10], [10, 10]])
def test_without_every_rank_the_two_are_not_told_apart(tmp_path, arrivals):
    result = diagnosed(ranks_of(tmp_path, arrivals, 20, world=8), "transfer_bound")
    assert ms(result, "communication") == 120 * len(arrivals)
    assert "all ranks" in result.findings[0].remedy


def test_ranks_meet_only_in_their_own_group_and_may_miss_steps(tmp_path):
    for rank, arrival in enumerate([10, 30, 30, 30]):
        profile, period = Profile(origin=rank // 2 * 12), 31
        for start in np.arange(rank == 0, 10) * period:
            profile.kernel("gemm", start, arrival)
            profile.kernel(NCCL, start + arrival, period - arrival)
        profile.save(tmp_path / f"{rank}.json", rank, 4)
    result = sl.trace.explain(tmp_path)
    assert [row["late_rank"] for row in result.causes if row["cause"] == "late_rank"] == [1]
    assert ms(result, "late_rank") == 9 * 20


def test_a_rank_whose_profiler_starts_late_is_no_straggler(tmp_path):
    for rank, start in enumerate([0, 50]):
        profile = Profile()
        profile.host("PyTorch Profiler (0)", start, 100 - start, "Trace")
        profile.kernel(NCCL, start + 0.01, 51 - start)
        profile.kernel("gemm", 51.01, 48)
        profile.save(tmp_path / f"{rank}.json", rank, 2)
    assert ms(diagnosed(tmp_path), "late_rank", late_rank=1) == 50


def test_ranks_that_take_turns_to_be_late(tmp_path):
    late = [
        [("MPI_Allreduce", 4 * k + (3 if k % 3 == r else 1), 4 * k + 3.1) for k in range(9)]
        for r in range(3)
    ]
    (finding,) = diagnosed(mpi_paje(tmp_path / "t", late), "straggling_rank").findings
    assert "take turns" in finding.title
    assert finding.cost_s == pytest.approx(18, rel=0.12)


def test_between_mpi_calls_a_rank_computes(tmp_path):
    states = [[("PMPI_Init", 0, 0), ("PMPI_Allreduce", 9.9, 10)]] * 2
    result = diagnosed(mpi_paje(tmp_path / "t", states))
    assert result.worker_time_s["computing"] == pytest.approx(19.8)


@pytest.mark.parametrize(
    "call",
    ["PMPI_Recv", "MPI_ALLREDUCE", "mpi_win_fence", "mpi_ialltoallw_", "smpi_replay_run_init"],
)
def test_time_blocked_in_mpi_is_not_computing(tmp_path, call):
    states = [[(name, t, t + 0.99) for t in range(5)] for name in ("PMPI_Barrier", call)]
    result = sl.trace.explain(mpi_paje(tmp_path / "t", states))
    assert result.worker_time_s["computing"] == pytest.approx(0.08)
    assert result.findings


def test_a_wait_is_followed_along_a_chain_of_messages(tmp_path):
    states = [
        [("MPI_Init", 0, 0), ("MPI_Recv", 1, 9)],
        [("MPI_Init", 0, 0), ("MPI_Recv", 1, 8.5), ("MPI_Send", 8.5, 9)],
        [("MPI_Init", 0, 0), ("MPI_Send", 8, 8.5)],
    ]
    path = mpi_paje(tmp_path / "t", states, [(2, 1, 8, 8.5), (1, 0, 8.5, 9)])
    result = diagnosed(path, "straggling_rank")
    assert ms(result, "late_rank", late_rank=1, name="MPI_Recv") == 7500
    assert (result.findings[0].facts["ranks"], result.findings[0].cost_s) == ([2], 7)


def test_a_sender_waits_for_a_late_receiver(tmp_path):
    states = [[("MPI_Ssend", 0, 9)], [("sleeping", 0, 8), ("MPI_Recv", 8, 9)]]
    result = diagnosed(mpi_paje(tmp_path / "t", states, [(0, 1, 0, 9)]), "straggling_rank")
    assert result.findings[0].facts.items() >= {"rank": 1, "doing": "sleep"}.items()
    assert ms(result, "network") == 2000


def test_a_broadcast_waits_for_its_root_and_not_the_other_way(tmp_path):
    states = [[("MPI_Init", 0, 0), ("MPI_Bcast", *times)] for times in ((5, 5.1), (1, 6), (7, 7.1))]
    result = sl.trace.explain(mpi_paje(tmp_path / "t", states))
    assert (
        ms(result, "late_rank", name="MPI_Bcast")
        == ms(result, "late_rank", late_rank=0).expected
        == 4000
    )


def test_mpi_calls_inside_other_states(tmp_path):
    states = [[("main", 0, 10), ("MPI_Barrier", arrival, 9.5)] for arrival in (2, 9.5)]
    assert diagnosed(mpi_paje(tmp_path / "t", states), "straggling_rank").findings[0].cost_s == 7.5


def test_pytorch_on_cpus_with_gloo(tmp_path):
    for rank, takes in enumerate([10, 30]):
        profile = Profile()
        for start in range(0, 155, 31):
            profile.host("aten::linear", start, takes, "cpu_op")
            profile.host("aten::addmm", start + 1, takes - 2, "cpu_op")
            profile.host("c10d::allreduce_", start + takes, 0.01, "cpu_op")
            profile.host("gloo:all_reduce", start + takes, 31 - takes, thread=1)
        profile.save(tmp_path / f"{rank}.json", rank, 2)
    result = diagnosed(tmp_path, "straggling_rank")
    assert result.findings[0].cost_s == pytest.approx(0.1, rel=0.01)
    assert result.worker_time_s["computing"] == pytest.approx(0.2, rel=0.01)


def calls(path, *spans, **header):
    events = [
        {"ph": "X", "name": name, "pid": 1, "tid": tid, "ts": start * 1000, "dur": takes * 1000}
        for name, start, takes, tid in spans
    ]
    path.write_text(json.dumps({"traceEvents": events, **header}))
    return path


def test_a_thread_that_joins_busy_ones_is_healthy_and_one_that_waits_alone_is_not(tmp_path):
    join = "Thread.join (/usr/lib/python3.12/threading.py:1115)", 1, 99, 1
    main = "main (a.py:1)", 0, 100, 1
    diagnosed(calls(tmp_path / "t", main, join, ("work (a.py:5)", 1, 99, 2)))
    diagnosed(calls(tmp_path / "t", main, join), "blocked")
    sleeper = ("work (a.py:5)", 1, 99, 2), ("time.sleep", 10, 60, 2)
    result = diagnosed(calls(tmp_path / "t", main, join, *sleeper, viztracer_metadata={}), "sleep")
    assert result.findings[0].cost_s == pytest.approx(0.06)


def test_advice_for_another_tool_does_not_speak_of_pytorch(tmp_path):
    path = calls(tmp_path / "t", ("load_batch", 0, 50, 1), ("train", 50, 50, 1))
    assert "DataLoader" not in str(diagnosed(path, "data_loader"))


def test_names_stay_text_in_the_table_of_causes(tmp_path):
    profile = steps_with(lambda p, start: p.host("<b>\x1b[2J", start, 19.9))
    result = diagnosed(profile.save(tmp_path / "t.json"), "slow_submitter")
    assert "<td>&lt;b&gt;\\x1b[2J</td>" in result.html()
    assert "\x1b" not in str(result)


@pytest.mark.parametrize(
    "name",
    [
        "CheckpointFunction",
        "torch/utils/checkpoint.py(343): checkpoint",
        "Torch-Compiled Region: 0/0",
        "CompiledFunctionBackward",
        "test_dataloader.py(3): <module>",
        "train_with_dataloader",
        "read (/home/me/parser.py:7)",
        "generator.send",
        "str.join",
        "nccl:all_reduce",
        "aten::select",
        "action_selection",
        "mpi_main (/home/me/a.py:1)",
        "mpi::solver::run",
    ],
)
def test_names_that_only_sound_like_a_cause(name):
    assert activity(name) is None


@pytest.mark.parametrize(
    "name", ["small_reduce_kernel", "triton_poi_fused_all_reduce_0", "void f<ncclHalf>(ncclComm*)"]
)
def test_kernels_that_only_sound_like_a_collective(name):
    assert not is_collective_kernel(name)


@pytest.mark.parametrize("seed", range(10))
def test_stretches_against_each_instant(seed):
    rng = random.Random(seed)
    starts = np.array(rng.sample(range(60), 9))
    ends = starts + [rng.randrange(25) for _ in starts]
    for flatten, choose in ((Stretches.outermost, min), (Stretches.innermost, max)):
        flat = flatten(starts, ends, starts).cut(np.array([5, 40]), np.array([30, 90]))[0]
        found = {t: at for a, b, at in zip(*vars(flat).values(), strict=True) for t in range(a, b)}
        open_at = {t: starts[(starts <= t) & (t < ends)] for t in (*range(5, 30), *range(40, 90))}
        assert found == {t: choose(some) for t, some in open_at.items() if len(some)}


@pytest.mark.thorough
# Raised as an error inside step(), this warning makes the profiler crash when it stops.
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_cycles_from_pytorchs_own_profiler(tmp_path):
    torch = module("torch")

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, _):
            time.sleep(0.03)
            return torch.ones(64, 64)

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    save = torch.profiler.tensorboard_trace_handler(str(tmp_path))
    with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profiler:
        for batch in torch.utils.data.DataLoader(Slow()):
            batch @ batch
            profiler.step()
    result = sl.trace.explain(tmp_path)
    assert (len(list(tmp_path.iterdir())), len(result.workers)) == (2, 1)
    assert result.findings[0].kind == "data_loader"
    assert 0.12 <= result.findings[0].cost_s <= result.makespan_s
