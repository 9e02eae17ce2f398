"""The totals of a trace."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array
from starloom.trace.merging import non_causal
from starloom.trace.model import Trace, known, matched, numbers, texts
from starloom.trace.traffic import communication_matrix
from starloom.trace.windows import active_stretches

MAX_LISTED = 1000


def makespan_ns(trace: Trace) -> int:
    """To the last end, from the first submission in our traces, and the first start in others."""
    tasks = known(trace.tasks.select(["start", "end"]), "start", "end")
    if not len(tasks):
        return 0
    starts, ends = active_stretches(trace, *task_times(trace, tasks))
    return int((ends - starts).sum())


def task_times(trace: Trace, tasks: pa.Table) -> tuple[Array, Array]:
    """The starts and ends of tasks that ran. In our traces, the first submission counts too."""
    starts, ends = numbers(tasks["start"]), numbers(tasks["end"])
    is_ours = trace.metadata.format == "starloom"
    if is_ours and (first := pc.min(trace.tasks["submitted"]).as_py()) is not None:
        return np.r_[first, starts], np.r_[first, ends]
    return starts, ends


def summary(trace: Trace) -> dict[str, Any]:
    """What `starloom trace summary --json` prints."""
    metadata = trace.metadata
    return {
        "format": metadata.format,
        "simulated": metadata.simulated,
        "ranks": len(metadata.ranks),
        "world_size": metadata.world_size,
        "workers": len(trace.workers),
        "makespan_s": makespan_ns(trace) / 1e9,
        "tasks": _tasks(trace),
        "messages": _messages(trace),
        "repair_s": metadata.repair_ns / 1e9,
        "notes": [{"kind": note.kind, "message": note.message} for note in trace.notes],
    }


def _tasks(trace: Trace) -> dict[str, dict[str, Any]]:
    tasks = known(trace.tasks.select(["name", "start", "end"]), "start", "end")
    codes, names = texts(tasks, "name", "(unnamed)")
    counts, totals = np.zeros((2, len(names)), np.int64)
    np.add.at(counts, codes, 1)
    np.add.at(totals, codes, numbers(tasks["end"]))  # it may wrap round, and then wraps back
    np.subtract.at(totals, codes, numbers(tasks["start"]))
    return {
        names[at]: {"count": int(counts[at]), "total_s": float(totals[at]) / 1e9}
        for at in np.argsort(-totals, kind="stable")
        if counts[at]
    }


def _messages(trace: Trace) -> dict[str, Any]:
    messages = trace.messages
    whole = matched(messages)
    lost = messages.filter(pc.or_(messages["sent"].is_null(), messages["received"].is_null()))
    return {
        "count": len(whole),
        "bytes": pc.sum(whole["bytes"]).as_py() if len(whole) else 0,
        "unmatched": len(lost),
        "non_causal": non_causal(messages),
        "matrix": communication_matrix(trace).to_pylist() if len(whole) else [],
        "unmatched_list": [
            {
                **{name: row[name] for name in ("from_rank", "to_rank", "tag", "bytes")},
                "sent_s": None if row["sent"] is None else row["sent"] / 1e9,
                "received_s": None if row["received"] is None else row["received"] / 1e9,
            }
            for row in lost.slice(0, MAX_LISTED).to_pylist()
        ],
    }
