"""The lines and JSON records that RVS has for these modules, for the scripts that read them."""

from collections.abc import Iterator, Sequence
from typing import Any

from starloom.validate.plan import Action
from starloom.validate.results import Part, Result
from starloom.validate.traffic.plans import MEMORY_TESTS, Copies, Stream


def lines(action: Action, results: Sequence[Result]) -> Iterator[str]:
    plan, results = action.traffic, [result for result in results if result.completed]
    for number, result in enumerate(results, 1):
        if isinstance(plan, Stream):
            yield from _stream_table(plan, result)
        elif isinstance(plan, Copies):
            yield from _link_lines(action, plan, result, f"[{number:2}/{len(results)}]")
        elif plan:
            for part in result.parts:
                test = f"Test {MEMORY_TESTS.index(part.name) + 1}"
                word = "FAIL" if part.wrong_checks else "PASS"
                yield f"[{action.name}] mem {test} : {word} [GPU:: {result.gpu_id:5}]"


def records(action: Action, result: Result) -> list[dict[str, Any]]:
    """What each of a result's records has besides the device and the verdict."""
    plan = action.traffic
    if isinstance(plan, Stream):
        unit = "mibytes_per_sec" if plan.mibibytes else "mbytes_per_sec"
        keys = [unit, f"max_{unit}", f"min_{unit}", f"avg_{unit}"]
        length = {"duration_ms": action.duration_ms} if action.duration_ms else None
        sizes = {"array_size": plan.array_bytes, "total_size": 3 * plan.array_bytes}
        facts = sizes | (length or {"iterations": plan.passes})
        kernels = [
            {"subtest": part.name.title(), **dict(zip(keys, _rates(plan, part), strict=True))}
            | _verdict(part)
            for part in result.parts
        ]
        return [{key: f"{value:.0f}" for key, value in facts.items()} | {"results": kernels}]
    if isinstance(plan, Copies):
        ends = {"srccpu": "0", "dstgpu": str(result.gpu_id)}
        if action.module == "pbqt":
            peer = str(result.peer.gpu_id) if result.peer else ""
            ends = {"srcgpu": str(result.gpu_id), "dstgpu": peer}
        return [ends | {"throughput": f"{result.rate:.3f} GBps" if result.rate else "NA"}]
    tests = [
        {"Test": part.name, "Time Taken": f"{part.seconds:f}", "errors": str(part.wrong_checks)}
        | _verdict(part)
        for part in result.parts
    ]
    # A device that failed between tests gets a record of its own.
    return tests if result.completed and tests else [*tests, {}]


def _verdict(part: Part) -> dict[str, str]:
    return {"pass": _word(not part.wrong_checks)}


def _word(value: object) -> str:
    return "true" if value else "false"


def _rates(plan: Stream, part: Part) -> list[str]:
    """RVS gives the best call first, and then the best, the worst and the mean."""
    rates = [part.rate] * 4 if plan.sustained else [part.best, part.best, part.worst, part.rate]
    unit = 2**20 if plan.mibibytes else 1e6
    return [f"{(rate or 0) * 1e9 / unit:.3f}" for rate in rates]


def _stream_table(plan: Stream, result: Result) -> Iterator[str]:
    prefix = "Mi" if plan.mibibytes else "M"
    if plan.csv:
        short = prefix.lower()
        rates = [
            f"max_{short}bytes_per_sec",
            *(f"{short}bps_at_{t}_t" for t in ("min", "max", "avg")),
        ]
        yield ",".join(["gpu_id", "function", "num_times", "n_elements", "sizeof", *rates])
    else:
        rates = [f"{prefix}Bytes/sec", *(f"{word} {prefix}B/s" for word in ("Max", "Min", "Avg"))]
        yield _columns("GPU Id", "Function", rates)
    for part in result.parts:
        first = str(result.gpu_id), part.name.title()
        if plan.csv:
            sizes = part.calls, plan.elements, plan.array_bytes // plan.elements
            yield ",".join([*first, *map(str, sizes), *_rates(plan, part)])
        else:
            yield _columns(*first, _rates(plan, part))


def _columns(device: str, kernel: str, rates: Sequence[str]) -> str:
    return f"{device:<12}{kernel:<12}{''.join(f'{rate:<15}' for rate in rates)}".rstrip()


def _link_lines(action: Action, plan: Copies, result: Result, position: str) -> Iterator[str]:
    device = _device(result.index, result.gpu_id, result.address)
    rate = f"{result.rate or 0:.3f} GBps duration: {result.seconds:f} secs"
    if (peer := result.peer) is None:
        ways = f"h2d::{_word(plan.out)} d2h::{_word(plan.back)}"
        yield f"[{action.name}] pcie-bandwidth {position} [CPU:: 0] {device} {ways} {rate}"
        return
    ends = f"{device} {_device(peer.number, peer.gpu_id, peer.address)}"
    yield f"[{action.name}] p2p {ends} peers:{_word(result.direct)}"
    if plan.timed:
        ways = f"bidirectional: {_word(plan.back)}"
        yield f"[{action.name}] p2p-bandwidth{position} {ends} {ways} {rate}"


def _device(index: int, gpu_id: int, address: str | None) -> str:
    return f"[GPU:: {index} - {gpu_id:5} - {address or 'none'}]"
