"""Where `explain` and HolisticTraceAnalysis say that a GPU's time went, on the shared Kineto files.

Set HTA_PYTHON to an interpreter that has HolisticTraceAnalysis, if this one does not.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mpi_jobs
import numpy as np
import pyarrow.compute as pc
from harness import Targets, options

import starloom as sl
from starloom.trace.analysis.spans import Spans

FILES = Path(__file__).resolve().parents[2] / "shared" / "data" / "kineto"
_PEER = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
row = analysis.get_temporal_breakdown(visualize=False).iloc[0]
names = "kernel_time", "compute_time", "non_compute_time", "non_compute_time"
print(json.dumps([float(row[name + "(us)"]) / 1e3 for name in names]))
"""


def ours(file: Path) -> list[float]:
    """HTA counts all communication beside which nothing computes, and `explain` only what held
    up a kernel. So the last figure is the one by HTA's rule, from the trace's tables."""
    trace = sl.trace.load(file)
    result = sl.trace.explain(trace)
    computing, moving = (result.worker_time_s[part] for part in ("computing", "transfers"))
    fills = trace.marks.filter(pc.field("category") == "gpu_memset")
    tables = trace.tasks, trace.transfers, fills
    busy = Spans.of(
        *(np.concatenate([t[end].to_numpy() for t in tables]) for end in ("start", "end"))
    )
    times = result.makespan_s, computing, moving, busy.total / 1e9 - computing
    return [time * 1e3 for time in times]


def main() -> None:
    chosen = options(__doc__, rounds=1)
    python = os.environ.get("HTA_PYTHON", sys.executable)
    has_peer = not subprocess.run([python, "-c", "import hta"], capture_output=True).returncode
    targets = Targets(enforced=has_peer and not chosen.smoke)
    titles = "span", "computing", "communication", "by HTA's rule"
    print(f"\n{'ms':<40}{''.join(f'{title:>15}' for title in titles)}")
    for file in sorted(FILES.glob("mi250*" if chosen.smoke else "*.json.gz")):
        rows = {"starloom": ours(file)}
        if has_peer:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, file.name).symlink_to(file)
                rows["HTA"] = mpi_jobs.run([python, "-c", _PEER, folder])
            error = max(abs(rows["starloom"][at] - rows["HTA"][at]) for at in (0, 1, 3))
            targets.at_most(f"{file.name}: apart, % of the span", 100 * error / rows["HTA"][0], 1)
        for who, row in rows.items():
            print(f"{file.name:<30}{who:<10}{''.join(f'{time:>15.2f}' for time in row)}")
    targets.report()


if __name__ == "__main__":
    main()
