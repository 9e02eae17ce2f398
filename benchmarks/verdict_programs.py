"""Programs that really run, with a planted fault or none. Each returns what `explain` should say.

What a fault costs never comes from its trace. It is the difference from the same program without
the fault or, for PyTorch, a stopwatch around the planted lines.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import starloom as sl

Expected = dict[str, Any]
_GLOO_STEP_S = 0.08


@sl.task
def nap(seconds: float, x: sl.InOut = None) -> None:
    time.sleep(seconds)


@sl.task
def nap_by_thread(seconds: float, slowdown: float, first: dict[str, int]) -> None:
    me = threading.get_ident()
    time.sleep(seconds * (slowdown if first.setdefault("thread", me) == me else 1))


@sl.task
def spin(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for _ in range(2000):
            pass


@sl.task
def empty(times: int) -> None:
    for _ in range(times):
        pass


def _difference(program: Callable[[bool, Path | None], float], folder: Path) -> float:
    sound = program(False, None)
    return program(True, folder) - sound


def starloom(fault: str | None, rng: random.Random, folder: Path) -> Expected:
    workers = rng.choice([4, 5] if fault == "window" else [2, 3, 4])
    count, takes = workers * rng.randint(6, 10), rng.uniform(0.006, 0.012)
    pause, slowdown = takes * rng.uniform(1.5, 4), rng.uniform(3, 5)
    if fault == "straggling_worker":
        workers, count = 2, 48

    def program(planted: bool, trace: Path | None) -> float:
        this = fault if planted else None
        shared, first = np.zeros(4), sl.opaque({})
        window = {"window": 1} if this == "window" else {}
        with sl.Runtime(workers, 0, 0, trace=trace, calibrate="freeze", **window) as runtime:
            for at in range(count):
                if this == "slow_submitter" and at:
                    with sl.region("read input"):
                        time.sleep(pause)
                if fault == "straggling_worker":
                    nap_by_thread(takes, slowdown if this else 1, first)
                elif fault == "small_tasks":
                    for _ in range(1000 if this else 1):
                        empty(1 if this else 1000)
                elif this == "gil":
                    spin(takes)
                elif this == "early_wait":
                    nap(takes).result()
                else:
                    nap(takes, shared if this == "serial_chain" else None)
        return float(runtime.stats().makespan_s)

    says = "read input" if fault == "slow_submitter" else ""
    return {"kind": fault, "says": says, "cost_s": _difference(program, folder)}


def starloom_on_ranks(fault: str | None, rng: random.Random, folder: Path) -> Expected:
    count, takes = 2 * rng.randint(10, 16), rng.uniform(0.008, 0.014)
    culprit, share = rng.randrange(2), rng.uniform(0.75, 0.9)

    def program(planted: bool, trace: Path | None) -> float:
        this = fault if planted else None
        with sl.Runtime(1, 0, 0, trace=trace, calibrate="freeze", comm=sl.mpi.world()) as runtime:
            owners = [at % 2 for at in range(count)]
            if this == "straggling_rank":
                owners = [culprit if at < share * count else 1 - culprit for at in range(count)]
            parts = [sl.empty(4, owner=owner) for owner in owners]
            start = time.perf_counter()
            for before, part in zip([None, *parts], parts, strict=False):
                _step(takes, part, before if this == "serial_chain" else None)
            runtime.wait()
            sl.mpi.world().Barrier()
            return time.perf_counter() - start

    rank = culprit if fault == "straggling_rank" else None
    return {"kind": fault, "rank": rank, "cost_s": _difference(program, folder)}


@sl.task
def _step(seconds: float, x: sl.Out, before: sl.In) -> None:
    time.sleep(seconds)
    x[...] = 0


_PAJE = {
    "DefineContainerType": "Alias Type Name",
    "DefineStateType": "Alias Type Name",
    "DefineLinkType": "Alias Type StartContainerType EndContainerType Name",
    "CreateContainer": "Time Alias Type Container Name",
    "PushState": "Time Type Container Value",
    "PopState": "Time Type Container",
    "StartLink": "Time Type Container Value StartContainer Key",
    "EndLink": "Time Type Container Value EndContainer Key",
}


def mpi(fault: str | None, rng: random.Random, folder: Path) -> Expected:
    """Plain MPI, with each call written to a Paje file as MPI's tracers do."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    me, other = world.rank, 1 - world.rank
    steps, takes = rng.randint(6, 10), rng.uniform(0.012, 0.02)
    culprit, delay = rng.randrange(2), takes * rng.uniform(0.5, 2)
    call = rng.choice(
        ["Allreduce", "Sendrecv", "Bcast", "Barrier"][: 3 if fault == "network" else 4]
    )
    root = culprit  # or nobody would wait for it in a broadcast
    large = rng.randint(8, 14) << 20

    def program(planted: bool, trace: Path | None) -> float:
        this, lines = fault if planted else None, []
        mine, theirs = np.ones((2, large if this == "network" else 16))
        calls = {
            "Allreduce": lambda: world.Allreduce(mine, theirs),
            "Sendrecv": lambda: world.Sendrecv(mine, other, recvbuf=theirs, source=other),
            "Bcast": lambda: world.Bcast(mine, root),
            "Barrier": world.Barrier,
        }
        world.Barrier()
        began = time.monotonic()
        lines += [(began, f"4 S r{me} MPI_Init"), (began + 1e-6, f"5 S r{me}")]
        for step in range(steps):
            time.sleep(takes + delay * (this == "late_rank" and me == culprit))
            start = time.monotonic()
            calls[call]()
            end = time.monotonic()
            lines += [(start, f"4 S r{me} MPI_{call}"), (end, f"5 S r{me}")]
            if call == "Sendrecv":
                lines.append((start, f"6 L 0 {mine.nbytes} r{me} {me}_{step}"))
                lines.append((end, f"7 L 0 {mine.nbytes} r{me} {other}_{step}"))
        everyone = world.allgather(lines)
        if trace and me == 0:
            _write_paje(trace / "run.paje", sorted(line for each in everyone for line in each))
        return max(each[-1][0] for each in everyone) - began

    expected = {
        "late_rank": {"kind": "straggling_rank", "rank": culprit},
        "network": {"kind": "transfer_bound", "says": "moving data"},
    }.get(fault or "", {"kind": None})
    return {**expected, "cost_s": _difference(program, folder)}


def _write_paje(path: Path, lines: list[tuple[float, str]]) -> None:
    text = ""
    for number, (kind, fields) in enumerate(_PAJE.items()):
        rows = "".join(f"% {f} {'date' if f == 'Time' else 'string'}\n" for f in fields.split())
        text += f"%EventDef Paje{kind} {number}\n{rows}%EndEventDef\n"
    text += "0 P 0 MPI\n1 S P MPI_STATE\n2 L 0 P P MPI_LINK\n3 0 r0 P 0 rank-0\n3 0 r1 P 0 rank-1\n"
    for when, line in lines:
        text += f"{line[0]} {when - lines[0][0]:.9f} {line[2:]}\n"
    path.write_text(text)


def pytorch(fault: str | None, rng: random.Random, folder: Path) -> Expected:
    """A training loop on the CPU, alone or with others over Gloo, under PyTorch's profiler."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    me = dist.get_rank() if dist.is_initialized() else None
    steps, batch, width = rng.randint(5, 8), rng.choice([256, 384]), rng.choice([512, 640])
    delay, culprit = rng.uniform(0.015, 0.05), rng.randrange(2)
    delay += _GLOO_STEP_S / 3 * (me is not None)
    cycles = me is None and rng.random() < 0.3
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    optimiser = torch.optim.SGD(model.parameters(), 0.001)
    gradients = torch.ones(rng.randint(16, 28) << 20 if fault == "network" else 64)
    inputs, spent = torch.ones(batch, width), [0.0]

    @contextmanager
    def stopwatch() -> Iterator[None]:
        start = time.perf_counter()
        yield
        spent[0] += time.perf_counter() - start

    class Batches(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return steps

        def __getitem__(self, _: int) -> Any:
            if fault == "data_loader" or (fault == "rank_with_slow_loader" and me == culprit):
                with stopwatch():
                    time.sleep(delay)
            return inputs

    def multiply_until(end: float) -> None:
        while time.perf_counter() < end:
            inputs @ layers[0].weight.detach()

    def train(rows: Any) -> None:
        began = time.perf_counter()
        if fault == "slow_submitter":
            with torch.profiler.record_function("tokenize"), stopwatch():
                for k in range(int(delay * 2e7)):  # no calls, which with_stack would record
                    _ = k * k
        optimiser.zero_grad()
        model(rows).square().mean().backward()
        if me is not None:  # by the clock, so that other programs on the machine make no rank late
            multiply_until(began + _GLOO_STEP_S)
        if fault == "late_rank" and me == culprit:
            with stopwatch():
                multiply_until(time.perf_counter() + delay)
        if fault == "network":
            dist.barrier()
            with stopwatch():
                dist.all_reduce(gradients)
        elif me is not None:
            dist.all_reduce(gradients)
        optimiser.step()

    train(inputs)
    spent[0] = 0.0
    options = {
        "with_stack": rng.random() < 0.3,
        "on_trace_ready": torch.profiler.tensorboard_trace_handler(str(folder), f"rank{me or 0}"),
    }
    for _ in range(1 + cycles):
        with torch.profiler.profile(**options):
            if me is not None:
                dist.barrier()
            for rows in torch.utils.data.DataLoader(Batches(), batch_size=None):
                train(rows)
    if me is not None:
        total = torch.tensor(spent)
        dist.all_reduce(total)
        spent[0] = float(total) / (2 if fault == "network" else 1)
    expected = {
        "slow_submitter": {"kind": "slow_submitter", "says": "tokenize"},
        "late_rank": {"kind": "straggling_rank", "rank": culprit, "says": "computing"},
        "rank_with_slow_loader": {
            "kind": "straggling_rank",
            "rank": culprit,
            "says": "loading data",
        },
        "network": {"kind": "transfer_bound", "says": "moving data"},
    }.get(fault or "", {"kind": fault})
    return {**expected, "cost_s": spent[0]}


def join_gloo(folder: Path) -> None:
    import torch.distributed as dist
    from mpi4py import MPI

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", init_method=store, rank=MPI.COMM_WORLD.rank, world_size=2)
