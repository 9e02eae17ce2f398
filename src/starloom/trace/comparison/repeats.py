"""Finds the repeats of a run in a folder."""

import re
from pathlib import Path

from starloom.trace.errors import TraceError
from starloom.trace.recording import layout
from starloom.trace.text import natural_order


def last_runs(folder: Path, count: int) -> list[list[Path]]:
    """The paths of each: Starloom's numbered runs, or else the folder's entries by their names."""
    if not folder.is_dir():
        folder.stat()
        raise TraceError(f"{folder} is a file, and repeated runs need a folder.")
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    ours: dict[tuple[int, str], list[Path]] = {}
    for path in paths:
        if found := re.match(layout.FILE_NAME, path.name):
            ours.setdefault((int(found["number"]), found["token"]), []).append(path)
    paths.sort(key=lambda path: natural_order(path.name))
    runs = [ours[key] for key in sorted(ours)] or [[path] for path in paths]
    if len(runs) < count:
        raise TraceError(f"The folder {folder} holds {len(runs)} run(s), and not {count}.")
    return runs[-count:]
