"""Any bytes as a trace: recognition, gzip, and the containers that other targets keep intact."""

import gzip
from collections.abc import Iterator
from pathlib import Path

from targets import fxt, kineto, paje, recording
from targets.case import Case, fixture
from targets.traces import check_trace

MUTATE_AS_TEXT = False


def check(case: Case) -> bool:
    return check_trace(case, [case.write("traces/input").parent])


def seeds(folder: Path) -> Iterator[bytes]:
    ours = recording.ranks(folder / "recorded")[0].read_bytes()
    texts = [next(target.seeds(folder)) for target in (kineto, paje)]
    for file in (ours, fxt.encode(next(fxt.seeds(folder))), *texts):
        yield file
        yield gzip.compress(file, mtime=0)
    yield ours[:-40]  # a chunk that is cut has no checksum
    yield texts[0].decode().encode("utf-16")
    yield fixture("trace/recording/version1.sltrace")
