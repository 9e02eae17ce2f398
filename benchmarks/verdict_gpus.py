"""Kineto traces of training loops that never ran, from a model of hosts that queue work on GPUs.

The model knows nothing of `explain`. What a fault costs is the difference between the same job
with it and without. Times are in microseconds.
"""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

_QUEUE = 1024  # launches that a host can be ahead
_LATENCY = 4
_COLLECTIVES = (
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    "ncclKernel_AllGather_RING_LL_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)",
    "mscclKernel_Sum_float_Simple(ncclDevComm*, mscclAlgo*, mscclWork*)",
    "void vllm::cross_device_reduce_2stage<__half, 4>(vllm::RankData*)",
    "void c10d::two_shot_all_reduce_kernel<float, 16>(float**)",
)
# The span that each pause of the host shows as.
_PAUSES = {
    "data_loader": "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
    "compilation": "_compile.compile_inner (dynamo_timed)",
    "io": "torch/serialization.py(944): save",
    "garbage_collection": "Python GC",
    "slow_submitter": "tokenize",
}
FAULTS = (
    *_PAUSES,
    *("small_tasks", "early_wait", "allocation", "copies", "network"),
    *("slow_rank", "rank_with_slow_loader"),
)


@dataclass(frozen=True)
class Job:
    seed: int
    ranks: int
    steps: int
    kernels: int  # in a step
    kernel: float
    call: float  # the host's time for each
    python: float  # the host's other work in a step
    copy: float
    collective: float
    overlapped: bool  # the first half of the gradients is sent during the backward pass
    pageable: bool = False
    synchronises: bool = False
    frees: float = 0
    tiny: int = 0  # further kernels of 3 µs in a step
    fused: bool = True  # those are one kernel
    pause: tuple[str, float, int] | None = None  # its kind and length, and every how many steps
    only_rank: int | None = None  # the one with the pause or the slower GPU
    slowdown: float = 1


@dataclass
class _Rank:
    api: str
    host: float = 0
    streams: dict[int, float] = field(default_factory=lambda: {7: 0.0, 20: 0.0})
    ends: list[float] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    first: float = float("inf")

    def span(self, category: str, name: str, start: float, thread: int = 1, **args: Any) -> None:
        event = {"ph": "X", "cat": category, "name": name, "pid": 4242, "tid": 4241 + thread}
        self.events.append(event | {"ts": start, "dur": self.host - start, "args": args})

    def spend(self, category: str, name: str, time: float, thread: int = 1) -> None:
        self.host += time
        self.span(category, name, self.host - time, thread)

    def launch(self, call: str, thread: int = 1) -> int:
        start = self.host
        self.host = max(self.host + 4, self.ends[-_QUEUE] if len(self.ends) >= _QUEUE else 0)
        self.span("cuda_runtime", self.api + call, start, thread, correlation=len(self.events))
        return len(self.events) - 1

    def run(self, category: str, name: str, takes: float, launch: int, **args: Any) -> None:
        start = max(self.streams[7] + 1, self.host + _LATENCY)
        self.on_device(category, name, start, start + takes, launch, 7, **args)

    def on_device(
        self, category: str, name: str, start: float, end: float, launch: int, on: int, **args: Any
    ) -> None:
        args |= {"device": 0, "stream": on, "correlation": launch}
        event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": on}
        self.events.append(event | {"ts": start, "dur": end - start, "args": args})
        self.streams[on], self.first = end, min(self.first, start)
        self.ends.append(end)

    def operator(self, name: str, call: float, takes: float, thread: int = 1) -> None:
        start = self.host = self.host + call / 4
        self.host += call / 2
        self.run("kernel", f"{name}_kernel", takes, self.launch("LaunchKernel", thread))
        self.host += call / 4
        self.span("cpu_op", f"aten::{name}", start, thread)

    def drain(self, call: str, more: float = 5) -> None:
        self.spend("cuda_runtime", self.api + call, max(self.streams[7] - self.host, 0) + more)


def _simulate(job: Job) -> list[_Rank]:
    rng = random.Random(job.seed)
    api, name = rng.choice(["cuda", "cuda", "hip"]), rng.choice(_COLLECTIVES)
    sizes = [rng.lognormvariate(0, 0.7) for _ in range(job.kernels)]
    sizes = [size * job.kernel * job.kernels / sum(sizes) for size in sizes]
    ranks = [_Rank(api) for _ in range(job.ranks)]

    def compute(part: list[float], thread: int) -> None:
        for number, rank in enumerate(ranks):
            pace = rng.uniform(0.97, 1.03) * (job.slowdown if number == job.only_rank else 1)
            for at, size in enumerate(part):
                rank.operator(f"op{at % 7}", job.call * rng.uniform(0.5, 1.5), size * pace, thread)

    def reduce(takes: float) -> None:
        if job.ranks > 1:
            launches = [rank.launch("LaunchKernel", 2) for rank in ranks]
            starts = [max(*rank.streams.values(), rank.host + _LATENCY) + 1 for rank in ranks]
            for rank, start, launch in zip(ranks, starts, launches, strict=True):
                end = max(starts) + takes * rng.uniform(0.99, 1.01)
                rank.on_device("kernel", name, start, end, launch, 20)

    third = job.kernels // 3
    for step in range(job.steps):
        began = [rank.host for rank in ranks]
        for number, rank in enumerate(ranks):
            _prepare(job, rank, step, job.only_rank in (None, number))
        compute(sizes[:third], 1)
        compute(sizes[third : 2 * third], 2)
        if job.overlapped:
            reduce(job.collective / 2)
        compute(sizes[2 * third :], 2)
        reduce(job.collective / (1 + job.overlapped))
        for rank, start in zip(ranks, began, strict=True):
            _finish(job, rank)
            rank.span("user_annotation", f"ProfilerStep#{step}", start)
    return ranks


def _prepare(job: Job, rank: _Rank, step: int, pauses: bool) -> None:
    rank.spend("user_annotation", _PAUSES["data_loader"], 120)
    if job.pause and pauses and step and step % job.pause[2] == 0:
        category = "python_function" if job.pause[0] == "io" else "user_annotation"
        rank.spend(category, _PAUSES[job.pause[0]], job.pause[1])
    rank.host += job.python
    start, source = rank.host, "Pageable" if job.pageable else "Pinned"
    launch = rank.launch("MemcpyAsync")
    copy = f"Memcpy HtoD ({source} -> Device)"
    rank.run("gpu_memcpy", copy, job.copy, launch, bytes=int(job.copy * 8000))
    if job.pageable:
        rank.drain("StreamSynchronize")
    rank.span("cpu_op", "aten::copy_", start)


def _finish(job: Job, rank: _Rank) -> None:
    rank.streams[7] = max(rank.streams.values())
    start = rank.host
    for _ in range(1 if job.fused else job.tiny):
        rank.operator("add_", job.call, 3 * job.tiny + 20 if job.fused else 3)
    rank.span("user_annotation", "Optimizer.step#Adam.step", start)
    if job.synchronises:
        start, rank.host = rank.host, rank.host + 3
        rank.drain("StreamSynchronize")
        rank.span("cpu_op", "aten::item", start)
    if job.frees:
        rank.drain("Free", job.frees / 2)
        rank.spend("cuda_runtime", f"{rank.api}Malloc", job.frees / 2)


def _makespan(ranks: list[_Rank]) -> float:
    return max(max(rank.streams.values()) for rank in ranks) - min(rank.first for rank in ranks)


def _draw(fault: str | None, rng: random.Random) -> tuple[Job, Job]:
    """A job with the fault, and the same one without."""
    kernels, kernel = rng.randint(30, 90), rng.uniform(150, 900)
    step, together = kernels * kernel, fault in ("network", "slow_rank", "rank_with_slow_loader")
    sound = Job(
        seed=rng.getrandbits(32),
        ranks=rng.choice([2, 3, 4, 8] if together else [1, 1, 2, 4]),
        steps=rng.randint(5, 9),
        kernels=kernels,
        kernel=kernel,
        call=rng.uniform(8, 30),
        python=rng.uniform(0, 0.05) * step,
        copy=rng.uniform(0.002, 0.03) * step,
        collective=rng.uniform(0.005, 0.04) * step,
        overlapped=rng.random() < 0.5,
    )
    loss, culprit = rng.uniform(0.3, 2) * step, rng.randrange(sound.ranks)
    if fault == "small_tasks":
        sound = replace(sound, tiny=int((loss + step) / (sound.call + 1)), steps=4, ranks=1)
    if fault == "early_wait":
        sound = replace(sound, python=rng.uniform(0.3, 0.8) * step)
    every = rng.choice([1, 2, 4]) if fault in ("compilation", "io", "garbage_collection") else 1
    changes: dict[str | None, dict[str, Any]] = {
        None: {"synchronises": rng.random() < 0.5},
        **{kind: {"pause": (kind, (step + loss) * every, every)} for kind in _PAUSES},
        "small_tasks": {"fused": False},
        "early_wait": {"synchronises": True},
        "allocation": {"frees": loss},
        "copies": {"copy": sound.copy + loss, "pageable": rng.random() < 0.5},
        "network": {"collective": sound.collective + loss * (1 + sound.overlapped / 2)},
        "slow_rank": {"slowdown": 1 + loss / step, "only_rank": culprit},
        "rank_with_slow_loader": {"pause": ("data_loader", step + loss, 1), "only_rank": culprit},
    }
    return replace(sound, **changes[fault]), sound


def plant(fault: str | None, seed: str, folder: Path) -> dict[str, Any]:
    """Writes a file for each rank. Returns what the first finding should say."""
    rng = random.Random(seed)
    while True:  # a fault that the host's lead hides is no fault
        job, sound = _draw(fault, rng)
        ranks = _simulate(job)
        cost = _makespan(ranks) - _makespan(_simulate(sound))
        if fault is None or cost > 0.2 * _makespan(ranks):
            break
    skew = rng.choice([0, 0, 30, 1500])  # between the clocks of nodes
    for number, rank in enumerate(ranks):
        offset = 5e9 + rng.uniform(-skew, skew)
        for event in rank.events:
            event["ts"], event["dur"] = round(event["ts"] + offset, 3), round(event["dur"], 3)
        header = {"distributedInfo": {"rank": number, "world_size": len(ranks)}}
        content = {**header, "traceEvents": rank.events, "baseTimeNanoseconds": 17 * 10**17}
        (folder / f"rank{number}.json").write_text(json.dumps(content))
    expected = {
        "copies": {"kind": "transfer_bound", "says": "Memcpy HtoD"},
        "network": {"kind": "transfer_bound", "says": "moving data"},
        "slow_rank": {"kind": "straggling_rank", "says": "computing"},
        "rank_with_slow_loader": {"kind": "straggling_rank", "says": "loading data"},
        "slow_submitter": {"kind": "slow_submitter", "says": "tokenize"},
        "early_wait": {"kind": "early_wait", "says": "aten::item"},
    }.get(fault or "", {"kind": fault})
    return {**expected, "rank": job.only_rank, "cost_s": cost / 1e6}
