"""StarPU's names for states and links in Paje, and the escapes for other text."""

import re

from starloom.text import UNPRINTABLE, escape

SIGNATURE = "# Written by Starloom, layout 1. Names use backslash escapes."
SIMULATED = "# The run was simulated."

# A worker's states, by alias.
WORKER_STATES = {
    "I": "Idle",
    "In": "Initializing",
    "D": "Deinitializing",
    "Fi": "FetchingInput",
    "Po": "PushingOutput",
    "C": "Callback",
    "B": "Overhead",
    "E": "Executing",
    "Sc": "Scheduling",
    "Sl": "Sleeping",
    "P": "Progressing",
}
COPY_LINKS = {"F": "fetch", "TF": "task prefetch", "PF": "prefetch", "IF": "idle fetch"}

# Paje has no escapes: a quote or a line break ends a field. pj_dump prints commas unquoted.
_UNSAFE = re.compile(rf'[{UNPRINTABLE}",\\]|^ | \Z')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|[ntr\\-])")
_PLAIN = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "-": ""}


def state_name(starpu_name: str) -> str:
    """`FetchingInput` as the tables have it, `fetching input`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", starpu_name).lower()


def escaped(text: str) -> str:
    return _UNSAFE.sub(escape, text) or r"\-"  # pj_dump crashes on an empty field


def unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = found[1]
        return _PLAIN[code] if code in _PLAIN else chr(int(code[1:], 16))

    return _ESCAPE.sub(character, text)
