"""Appends every measured duration to a file, one JSON object for each line."""

import json
import os
import warnings

import numpy as np

from starloom.runtime.extension import Extension, Run
from starloom.runtime.records import Records
from starloom.trace.recording import layout

VERSION = 1


class SampleLog(Extension):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._file: int | None = None
        self._prefixes: dict[int, str] = {}

    def configure(self, run: Run) -> None:
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        run.on_close.callback(self._close)
        run.setup.records = True

    def start(self, run: Run) -> None:
        self._entries = run.costs.entries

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
            while text and self._file is not None:  # one write as a rule, so processes can share it
                text = text[os.write(self._file, text) :]
        except OSError as error:
            self._close()
            warnings.warn(f"the sample log {self._path} stops here: {error.strerror}", stacklevel=1)

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _prefix(self, number: int) -> str:
        if number not in self._prefixes:
            key, footprint, flops = self._entries[number]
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
            self._prefixes[number] = json.dumps(fields)[:-1] + ', "seconds": '
        return self._prefixes[number]
