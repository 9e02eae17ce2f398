"""What must work on any trace that loads."""

import json
from pathlib import Path
from unittest.mock import patch

import starloom as sl
from starloom.cli import trace as command
from starloom.trace.schemas import SCHEMAS
from targets.case import Case, attempt


def check_trace(case: Case, paths: list[Path]) -> bool:
    try:
        trace = sl.trace.load(*paths)
        for name in SCHEMAS:
            trace.table(name).validate(full=True)
    except sl.trace.TraceError:
        return False
    with patch.object(command, "load", lambda *_: trace):
        attempt(command.summary, paths)
    totals = sl.trace.summary(trace)
    json.dumps(totals, allow_nan=False)
    assert totals["makespan_s"] >= 0
    assert all(each["total_s"] >= 0 for each in totals["tasks"].values())
    if case.one_in(2, "explain"):
        _explain(case, trace)
    for to, rarity in (("perfetto", 4), ("paje", 4), ("dot", 8), ("parquet", 32)):
        if case.one_in(rarity, to):
            sl.trace.write(trace, case.folder / to, to)
            if to == "paje":
                _require_same_tasks(totals, sl.trace.load(case.folder / "paje/paje.trace"))
    return True


def _explain(case: Case, trace: sl.trace.Trace) -> None:
    try:
        explanation = sl.trace.explain(trace)
    except sl.trace.TraceError:
        return
    json.dumps(explanation.to_dict(), allow_nan=False)
    str(explanation).encode(errors="backslashreplace")
    if case.one_in(3, "report"):
        explanation.save(case.folder / "report.html")


def _require_same_tasks(totals: dict, again: sl.trace.Trace) -> None:
    counts = [
        sum(each["count"] for each in one["tasks"].values())
        for one in (totals, sl.trace.summary(again))
    ]
    assert counts[0] == counts[1], f"{counts[0]} tasks came back from Paje as {counts[1]}"
