"""What a replay relies on, and a damaged trace may lack. The engine trusts what it is given."""

from typing import Any

import numpy as np

from starloom.models.records import MAX_BYTES, is_array
from starloom.trace.recording import fields, layout
from starloom.trace.recording.container import Recording
from starloom.trace.recording.fields import Malformed, amount, list_of, optional, pair, text, whole

_MAX_TIME_NS = 1 << 60  # 36 years; the simulator's clock must hold several times as much
_TIMES = {"submitted", "ready", "start", "end", "time"}
_LINK = optional(pair(amount, amount))
_NAMED_NUMBERS = list_of(pair(text, fields.number))
_SETTINGS: dict[str, fields.Test] = {
    "nodes": optional(whole(1)),
    "window": optional(whole(1, 2**31 - 1)),
    "hardware": optional(list_of(whole())),
    "links": optional(list_of(list_of(_LINK))),
    "host_bytes_per_s": optional(amount),
    "task_overhead_s": optional(amount),
}
_WAY: dict[str, fields.Test] = {
    "name": text,
    "implementation": text,
    "profile": whole(),
    "kind": text,
    "hardware": whole(),
    "seconds": optional(amount),
    "flops": optional(fields.number),
    "arrays": list_of(lambda array: pair(list_of(whole()), text)(array) and is_array(*array)),
    "scalars": _NAMED_NUMBERS,
    "terms": _NAMED_NUMBERS,
}


def require_consistent(file: Recording) -> None:
    """Raises `Malformed`."""
    fields.require(file.metadata, "its metadata", _SETTINGS)
    for entry, way in file.declared("way").items():
        known = {"seconds": "missing"} | file.declared("entry").get(entry, {}) | way
        fields.require(known, f"its entry {entry}", _WAY)
    _check_times(file)
    _check_program(file)


def _refuse_any(wrong: Any, cause: str) -> None:
    if np.any(wrong):
        raise Malformed(cause)


def _check_times(file: Recording) -> None:
    for kind in ("tasks", "waits", "transfers", "requests"):
        records = file.records(kind)
        for column in _TIMES.intersection(records.dtype.names or ()):
            times = records[column]
            _refuse_any(
                (times < 0) | (times >= _MAX_TIME_NS), f"its {kind} have an impossible time"
            )
        if kind != "requests":
            total = np.abs(records["end"] - records["start"]).sum(dtype=float)
            _refuse_any(total >= _MAX_TIME_NS, f"its {kind} take over 36 years in all")
    for kind in ("regions", "transfers"):
        sizes = file.records(kind)["bytes"]
        is_absurd = (sizes < 0).any() or sizes.sum(dtype=float) >= MAX_BYTES
        _refuse_any(is_absurd, f"its {kind} have an impossible size")


def _check_program(file: Recording) -> None:
    ids = np.sort(file.records("tasks")["id"])
    _refuse_any(ids[1:] == ids[:-1], "two tasks have one id")
    _refuse_any(ids[-1:] >> 59, "a task has an impossible id")
    asked = file.records("requests")["next_and_what"]
    _refuse_any((asked & 15 > layout.FREE) | (asked >> 63 > 0), "a request is of no known kind")

    users, _, modes = file.accesses()
    _refuse_any(modes > layout.AFTER, "an access has no known mode")
    follows = modes == layout.AFTER
    misplaced = follows[:-1] & ~follows[1:] & (users[:-1] == users[1:])
    _refuse_any(misplaced, "a task has arguments after the tasks that it follows")
