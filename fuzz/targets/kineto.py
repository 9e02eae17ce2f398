"""The PyTorch profiler's JSON."""

import json
from collections.abc import Iterator
from pathlib import Path

from targets.case import NEXT_FILE, Case, shared_files
from targets.traces import check_trace

MUTATE_AS_TEXT = True


def check(case: Case) -> bool:
    return check_trace(case, case.write_each())


def seeds(folder: Path) -> Iterator[bytes]:
    stream = {"device": 0, "stream": 7}
    events = [
        _span("cuda_runtime", "cudaLaunchKernel", 10, correlation=1),
        _span("kernel", "gemm", 20.5, **stream, correlation=1),
        _span("kernel", "gemm", 40, **stream, correlation=2),
        _span("kernel", "ncclAllReduce", 42, device=1, stream=9),
        _span("gpu_memcpy", "Memcpy HtoD", 30, **stream, bytes=64),
        _span("gpu_memcpy", "Memcpy PtoP", 50, fromDevice=0, toDevice=1),
        _span("gpu_user_annotation", "step", 20, **stream),
        _span("cpu_op", "aten::mm", 8),
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": 7, "args": {"name": "main"}},
        {"ph": "C", "name": "power", "ts": 25, "args": {"watts": 80.5}},
    ]
    yield _file(events)
    jobs = [{"rank": rank, "world_size": 2} for rank in range(2)]
    yield NEXT_FILE.join(_file(events, distributedInfo=j, baseTimeNanoseconds=10**18) for j in jobs)
    for real in shared_files("kineto/mi250*"):
        by_kind = {(e["ph"], e.get("cat")): e for e in json.loads(real)["traceEvents"]}
        yield _file(list(by_kind.values()))


def _span(category: str, name: str, start: float, **arguments: int) -> dict:
    event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7}
    return event | {"ts": start, "dur": 5, "args": arguments}


def _file(events: list[dict], **header: object) -> bytes:
    return json.dumps(header | {"traceEvents": events}).replace('{"ph"', '\n{"ph"').encode()
