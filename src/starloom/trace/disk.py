"""What a run that outgrew its memory budget sent to the disk and read back."""

import math
from typing import Any, TypeGuard

from starloom.trace.model import Trace
from starloom.trace.text import size

TRACKS = ("written to disk", "read from disk")
_KEYS = ("written_bytes", "read_bytes", "seconds")


def traffic_by_rank(trace: Trace) -> dict[int, dict[str, float]]:
    """Only the ranks that spilled. `seconds` is the sum of their workers' waits."""
    facts = trace.metadata
    files = facts.by_rank or {facts.ranks[0]: facts.extra}
    notes = {rank: extra.get("spill") for rank, extra in files.items()}
    return {rank: note for rank, note in notes.items() if is_whole(note)}


def is_whole(note: Any) -> TypeGuard[dict[str, float]]:
    return isinstance(note, dict) and all(
        isinstance(note.get(key), int | float) and 0 <= note[key] < math.inf for key in _KEYS
    )


def traffic(trace: Trace) -> dict[str, float] | None:
    """Of all ranks together, or `None` if nothing was spilled."""
    notes = traffic_by_rank(trace).values()
    total = {key: sum(note[key] for note in notes) for key in _KEYS}
    return total if any(total.values()) else None


def volume(total: dict[str, float]) -> str:
    return f"{size(total['written_bytes'])} written and {size(total['read_bytes'])} read back"
