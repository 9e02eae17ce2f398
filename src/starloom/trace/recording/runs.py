"""A folder may hold the files of several runs."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from starloom.trace.model import Note
from starloom.trace.recording.layout import FILE_NAME


def latest_run(files: Iterable[Path] | str | os.PathLike[str]) -> tuple[list[Path], Note | None]:
    """These files, or this folder's, without those of our earlier runs, and a note if any go."""
    paths = sorted(Path(files).iterdir()) if isinstance(files, str | os.PathLike) else list(files)
    run_of = {
        path: (int(found["number"]), found["token"])
        for path in paths
        if (found := re.match(FILE_NAME, path.name))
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
