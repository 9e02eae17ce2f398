"""Time and memory of `starloom explain` at a tenth of a million tasks, and at a million."""

import json
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from harness import Targets, medians, options, require, show
from trace_readers import measure

from starloom.trace.recording import layout
from starloom.trace.recording.writer import Writer

TASK_NS = 100_000


def write_chain(folder: Path, regions: np.ndarray, modes: np.ndarray, overlaps: np.ndarray) -> None:
    """One task after another, each with one access, as the runtime would record them."""

    def put(kind: str, count: int, **fields: object) -> None:
        records = np.zeros(count, layout.RECORDS[kind][1])
        for name, values in fields.items():
            records[name] = values
        writer.write_records(kind, records)

    ids = np.arange(1, len(regions) + 1)
    times = dict.fromkeys(("ready", "taken", "start"), ids * TASK_NS)
    with Writer(folder) as writer:
        writer.workers((f"cpu{worker}", "cpu", 0) for worker in range(2))
        writer.declare("entry", id=0, name="step")
        unknown = {"cpu_s": np.nan, "predicted_s": np.nan}
        put("tasks", len(ids), id=ids, worker=ids % 2, end=(ids + 1) * TASK_NS, **times, **unknown)
        put("accesses", len(ids), task_and_mode=ids << 3 | modes, value=regions)
        put("overlaps", len(overlaps), first=overlaps[:, 0], second=overlaps[:, 1])


def rows_and_whole(row_mode: int, whole_mode: int, folder: Path, count: int) -> None:
    """A row, then the whole array, and so on. The array has a row for every four tasks."""
    at, rows = np.arange(count), count // 4
    regions = np.where(at % 2, 0, 1 + at // 2 % rows)
    overlaps = np.c_[np.zeros(rows, int), 1 + np.arange(rows)]
    write_chain(folder, regions, np.where(at % 2, whole_mode, row_mode), overlaps)


def rows_and_columns(folder: Path, count: int) -> None:
    """Writes a row and reads a column in turn. Every row overlaps every column."""
    at, side = np.arange(count), int(count**0.5 / 2)
    overlaps = np.indices((side, side)).reshape(2, -1).T + np.array([0, side])
    regions = at // 2 % side + at % 2 * side
    write_chain(folder, regions, np.where(at % 2, layout.IN, layout.INOUT), overlaps)


def kernels(folder: Path, count: int) -> None:
    """A kernel, its launch and its operator for each task, and a loader before every thousand."""
    host = '{"ph":"X","pid":9,"tid":9,"cat":"%s","name":"%s","ts":%d,"dur":%d,"args":{%s}},\n'
    kernel = host.replace('"pid":9,"tid":9', '"pid":0,"tid":7')
    with (folder / "trace.json").open("w") as file:
        file.write("[")
        for at in range(count):
            now, joined = 100 * at + 50_000 * (1 + at // 1000), f'"correlation":{at}'
            if at % 1000 == 0:
                file.write(host % ("user_annotation", "dataloader", now - 50_000, 49_000, ""))
            file.write(host % ("cpu_op", "aten::mm", now - 20, 15, ""))
            file.write(host % ("cuda_runtime", "cudaLaunchKernel", now - 12, 5, joined))
            file.write(kernel % ("kernel", "gemm", now, 95, joined))


SHAPES: dict[str, Callable[[Path, int], None]] = {
    "write a row, read all": partial(rows_and_whole, layout.INOUT, layout.IN),
    "read a row, write all": partial(rows_and_whole, layout.IN, layout.INOUT),
    "write a row, read a column": rows_and_columns,
    "PyTorch's kernels": kernels,
}


def explainer(folder: Path, count: int, peaks: dict[int, int]) -> Callable[[], float]:
    def run() -> float:
        with tempfile.TemporaryFile() as output:
            command = sys.executable, "-m", "starloom", "explain", "--json", folder
            seconds, peaks[count] = measure(*command, output=output)
            output.seek(0)
            require(json.load(output)["critical_path"]["tasks"] == count, "the critical path")
        return seconds

    return run


def main() -> None:
    chosen = options(__doc__, rounds=3, selects=True)
    counts = [2000] if chosen.smoke else [100_000, 1_000_000]
    targets = Targets(enforced=not chosen.smoke)
    for name, write in list(SHAPES.items())[2 * chosen.smoke :]:
        if not any(word in name for word in chosen.only):
            continue
        peaks: dict[int, int] = {}
        contenders = {}
        with tempfile.TemporaryDirectory() as scratch:
            for count in counts:
                (folder := Path(scratch, str(count))).mkdir()
                with ProcessPoolExecutor(1) as other:  # a child would inherit our peak of memory
                    other.submit(write, folder, count).result()
                contenders[f"{count:,} tasks, s"] = explainer(folder, count, peaks)
            seconds = medians(contenders, chosen.rounds)
        show(name, seconds | {f"{count:,} tasks, MB": peak / 1e6 for count, peak in peaks.items()})
        for what, figures in (("time", list(seconds.values())), ("memory", list(peaks.values()))):
            targets.at_most(f"{name}: {what} at ten times the size", figures[-1] / figures[0], 12)
    targets.report()


if __name__ == "__main__":
    main()
