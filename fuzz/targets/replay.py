"""`starloom simulate` on our own traces, spelt as for the target `recording`."""

import zlib

from starloom.cli.simulate import simulate
from starloom.runtime.options import SCHEDULERS
from targets.case import Case, attempt
from targets.recording import encode, replayable

MUTATE_AS_TEXT = True
seeds = replayable


def check(case: Case) -> bool:
    path, choice = case.write("input", encode(case.data)), zlib.crc32(case.data)
    scheduler = (None, *SCHEDULERS)[choice % (len(SCHEDULERS) + 1)]
    trace = case.folder / "replay" if case.one_in(8, "trace") else None
    return attempt(simulate, [path], scheduler=scheduler, trace=trace, as_json=choice >> 8 & 1)
