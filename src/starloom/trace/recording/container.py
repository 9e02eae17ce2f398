"""Finds a run's files, and splits each into the records and declarations that are intact."""

import json
import os
import re
import zlib
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.trace.errors import TraceError
from starloom.trace.model import Note
from starloom.trace.recording import _native, fields, layout
from starloom.trace.source import Source


class Recording:
    """One rank's file as it was written. `note` says why it ends early, if it does."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self.header: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self.note: Note | None = None
        self._declared: defaultdict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
        self._payloads: defaultdict[bytes, list[memoryview]] = defaultdict(list)
        self._records: dict[str, NDArray[np.void]] = {}
        if not source.head.startswith(layout.MAGIC):
            raise TraceError(f"{self.path} is not a trace that Starloom recorded.")
        content = _content(source)
        if len(content) >= layout.PREAMBLE.size:
            _, version = layout.PREAMBLE.unpack_from(content)
            if version != layout.VERSION:
                raise TraceError(
                    f"{self.path} has format version {version}, and this Starloom reads version "
                    f"{layout.VERSION}. Upgrade Starloom to read it."
                )
        try:
            self._split(content)
        except fields.Malformed as error:
            raise TraceError(f"{self.path} is damaged: {error}.") from None
        if not self.header:
            raise TraceError(f"{self.path} is truncated or damaged within its header.")

    def records(self, kind: str) -> NDArray[np.void]:
        """All records of one of the kinds in `layout.RECORDS`."""
        if kind not in self._records:
            tag, record = layout.RECORDS[kind]
            payloads = self._payloads.pop(tag, [])
            counts = [_native.whole_records(payload, record.itemsize) for payload in payloads]
            self._records[kind] = records = np.empty(sum(counts), record)
            for payload, end, count in zip(payloads, accumulate(counts), counts, strict=True):
                target = records[end - count : end].view(np.uint8)
                _native.unpack_into(payload, record.itemsize, target)
        return self._records[kind]

    def accesses(self) -> tuple[NDArray[np.int64], NDArray[Any], NDArray[np.uint8]]:
        """The task, value and mode of each access, in order of task."""
        records = self.records("accesses")
        packed = np.ascontiguousarray(records["task_and_mode"])
        task, value = (packed >> 3).view(np.int64), np.ascontiguousarray(records["value"])
        mode = (packed & 7).astype(np.uint8)
        if (task[1:] < task[:-1]).any():
            order = task.argsort(kind="stable")
            return task[order], value[order], mode[order]
        return task, value, mode

    def declared(self, what: str) -> dict[int, dict[str, Any]]:
        """Each "worker", "memory", "entry", "site", "metric", "mark" or "track", by its id."""
        return self._declared[what]

    def _split(self, content: memoryview) -> None:
        offset = layout.PREAMBLE.size
        while offset + layout.CHUNK.size <= len(content):
            tag, length, checksum = layout.CHUNK.unpack_from(content, offset)
            start = offset + layout.CHUNK.size
            payload = content[start : start + length]
            cut = len(payload) < length
            if cut and not _holds_later_chunks(payload):
                self._payloads[tag].append(payload)  # its whole records, if it is of records
                break
            if cut or not tag.isalpha() or zlib.crc32(payload) != checksum:
                self.note = Note(
                    "truncated",
                    f"{self.path} is damaged at byte {offset}, so it is read as truncated there.",
                )
                return
            if tag == layout.END:
                return
            self._take(tag, payload)
            offset = start + length
        self.note = Note(
            "truncated",
            f"{self.path} is truncated: its program was killed or is still running, the disk was "
            "full, or the copy is incomplete. What it holds is shown.",
        )

    def _take(self, tag: bytes, payload: memoryview) -> None:
        if tag == layout.HEADER:
            self.header = fields.require(_json(payload), "its header", fields.HEADER)
            self.metadata = dict(self.header["metadata"])
            if (rank := self.header["rank"]) >= (ranks := self.header["ranks"]):
                raise fields.Malformed(f"it claims to be rank {rank} of {ranks}")
        elif tag == layout.DECLARATIONS:
            if type(items := _json(payload)) is not list:
                raise fields.Malformed("its declarations are not a list")
            for item in items:
                self._declare(fields.require(item, "a declaration", {"is": fields.text}))
        else:  # an unknown tag is a later addition to this version, and is never asked for
            self._payloads[tag].append(payload)

    def _declare(self, item: dict[str, Any]) -> None:
        what = item["is"]
        fields.require(item, f"a declared {what}", fields.DECLARATIONS.get(what, {}))
        if what == "note":
            self.metadata[item["key"]] = item.get("value")
        elif what in fields.DECLARATIONS:
            self._declared[what][item["id"]] = item


def read_file(path: str | os.PathLike[str]) -> Recording:
    return Recording(Source(Path(path)))


def _json(payload: memoryview) -> object:
    try:
        return json.loads(bytes(payload))
    except (ValueError, RecursionError) as error:
        raise fields.Malformed(f"a chunk is not valid JSON ({error})") from None


def _holds_later_chunks(rest: memoryview) -> bool:
    """A damaged length also points past the end, but then the closing chunk is still there."""
    return bytes(rest[-layout.CHUNK.size :]) == layout.CHUNK.pack(layout.END, 0, 0)


def _content(source: Source) -> memoryview:
    if not source.gzipped:
        # Not mapped: if the file were replaced, a table that is read later would crash.
        return np.fromfile(source.path, np.uint8).data
    return memoryview(b"".join(source.chunks()))


def latest_run(paths: list[Path]) -> tuple[list[Path], Note | None]:
    """A folder's files without those of earlier runs, and a note if there are any."""
    run_of = {
        path: (int(found["number"]), found["token"])
        for path in paths
        if (found := re.match(layout.FILE_NAME, path.name))
    }
    runs = set(run_of.values())
    if len(runs) < 2:
        return paths, None
    # Programs that start together may take the same number.
    latest = run_of[max(run_of, key=lambda path: (run_of[path][0], path.stat().st_mtime_ns))]
    other = max(runs - {latest})
    example = next(iter(run_of)).parent / f"run{other[0]:03}-{other[1]}-*"
    note = Note(
        "several_runs",
        f"The folder holds {len(runs)} runs, and this is the latest, number {latest[0]}. "
        f"For another, name its files: {example}",
    )
    return [path for path in paths if run_of.get(path, latest) == latest], note
