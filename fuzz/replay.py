"""Runs one input of a target without Atheris, and leaves its files in build/fuzz/replayed."""

import sys
from pathlib import Path

import targets

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in targets.NAMES:
        sys.exit(f"usage: replay.py {{{','.join(targets.NAMES)}}} FILE")
    folder = Path(__file__).resolve().parents[1] / "build/fuzz/replayed"
    accepted = targets.check(targets.find(sys.argv[1]), Path(sys.argv[2]).read_bytes(), folder)
    print("accepted" if accepted else "refused")
