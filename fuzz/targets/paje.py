"""Paje files: ours, StarPU's and other tools'."""

from collections.abc import Iterator
from pathlib import Path

import starloom as sl
from targets import recording
from targets.case import Case, shared_files
from targets.traces import check_trace

MUTATE_AS_TEXT = True
_EVENTS = {
    "DefineContainerType": "Alias Type Name",
    "CreateContainer": "Time Alias Type Container Name",
    "DestroyContainer": "Time Type Name",
    "SetState": "Time Type Container Value",
    "PushState": "Time Type Container Value",
    "PopState": "Time Type Container",
    "SetVariable": "Time Type Container Value",
    "AddVariable": "Time Type Container Value",
    "NewEvent": "Time Type Container Value",
    "StartLink": "Time Type Container Value StartContainer Key",
    "EndLink": "Time Type Container Value EndContainer Key",
}
_LINES = """\
0 P 0 "Process"
1 0 a P 0 "first"
1 0 b P 0 "second"
3 0.5 S a "compute"
4 0.75 S a "inner"
5 1.0 S a
3 1.25 S b "compute"
6 1.0 V a 2.5
7 1.5 V a 1e3
8 1.5 E b "tick"
9 1.5 L 0 64 a k
10 1.75 L 0 64 b k
9 1.8 L 0 64 b m
10 1.7 L 0 64 a m
2 2 P a
"""


def check(case: Case) -> bool:
    return check_trace(case, case.write_each())


def seeds(folder: Path) -> Iterator[bytes]:
    header = [
        [f"%EventDef Paje{name} {at}", *(f"% {f} string" for f in fields.split()), "%EndEventDef"]
        for at, (name, fields) in enumerate(_EVENTS.items())
    ]
    yield "\n".join([*(line for lines in header for line in lines), _LINES]).encode()
    sl.trace.write(sl.trace.load(*recording.ranks(folder / "ranks")), folder / "ours.trace", "paje")
    yield (folder / "ours.trace").read_bytes()
    for name in ("states", "links", "variables"):
        yield from shared_files(f"starpu/paje/{name}.trace")
