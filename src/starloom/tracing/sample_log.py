"""Appends every measured duration to a file, one JSON object for each line."""

import json
import os
import warnings
from functools import cache, partial
from io import FileIO

import numpy as np

from starloom.runtime.extension import Extension, Run
from starloom.runtime.records import Records
from starloom.trace.recording import layout

VERSION = 1


class SampleLog(Extension):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path

    def configure(self, run: Run) -> None:
        self._prefix = cache(partial(_prefix, run))
        self._file = run.on_close.enter_context(FileIO(self._path, "a"))
        run.setup.records = True

    def record(self, records: Records) -> None:
        tasks = records.tasks
        measured = tasks[
            (tasks["outcome"] == layout.RAN) & (tasks["flags"] & layout.ESTIMATED == 0)
        ]
        durations = (measured["end"] - measured["start"]).tolist()
        lines = [
            f"{self._prefix(entry)}{nanoseconds / 1e9!r}}}\n"
            for entry, nanoseconds in zip(measured["entry"].tolist(), durations, strict=True)
        ]
        text = memoryview("".join(lines).encode())
        try:
            while text and not self._file.closed:  # one write as a rule, so processes can share it
                text = text[os.write(self._file.fileno(), text) :]
        except OSError as error:
            self._file.close()
            warnings.warn(f"the sample log {self._path} stops here: {error.strerror}", stacklevel=1)


def _prefix(run: Run, number: int) -> str:
    """A line for this entry, up to its seconds."""
    key, footprint, flops = run.costs.entries[number]
    fields = {
        "version": VERSION,
        "task": key.task,
        "implementation": key.implementation,
        "device": key.kind,
        "hardware": key.hardware,
        "shapes": [shape for shape, _ in footprint.arrays],
        "dtypes": [np.dtype(dtype or "u1").name for _, dtype in footprint.arrays],
        "size_bytes": footprint.size_bytes,
        "scalars": dict(footprint.scalars),
        "terms": dict(footprint.terms),
        "flops": flops,
    }
    return json.dumps(fields)[:-1] + ', "seconds": '
