"""The lines of a Paje file, whoever wrote it."""

import io
import re
from collections.abc import Iterator

from starloom.trace.errors import TraceError
from starloom.trace.source import Source

MAX_LINE_CHARACTERS = 1 << 24

_FIELD = re.compile(r'"([^"]*)"|(#.*)|(\S+)')
_OLD_NAMES = {
    "ContainerType": "Type",
    "EntityType": "Type",
    "SourceContainer": "StartContainer",
    "DestContainer": "EndContainer",
}


class Lines:
    """Yields each event's kind and fields, as the file's own header defines them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.number = 0
        self.definitions: dict[str, tuple[str, list[str]]] = {}
        self.last = False  # whether this line lacks its line break, and so may be cut short
        self.truncated = False

    def __iter__(self) -> Iterator[tuple[str, dict[str, str]]]:
        defining: list[str] | None = None
        for line in self._lines():
            self.number += 1
            if '"' in line or "#" in line:
                words = [a or b for a, comment, b in _FIELD.findall(line) if not comment]
            else:
                words = line.split()
            if not words:
                continue
            if words[0].startswith("%"):
                defining = self._define(" ".join(words)[1:].split(), defining)
                continue
            kind, names = self.definitions.get(words[0], ("", None))
            if names is None:
                self.refuse(f"event {words[0][:20]!r} is not defined in the header")
            elif len(words) <= len(names) or (self.last and line.count('"') % 2):
                self.refuse(f"{kind} needs {len(names)} fields, and has {len(words) - 1}")
            else:
                yield kind, dict(zip(names, words[1:], strict=False))
        self.truncated |= defining is not None or self._source.cut_short

    def refuse(self, why: str) -> None:
        if not self.last:
            raise TraceError(f"{self._source.path}, line {self.number}: {why}.")
        self.truncated = True

    def _define(self, words: list[str], defining: list[str] | None) -> list[str] | None:
        if words[:1] == ["EndEventDef"]:
            return None
        if words[:1] == ["EventDef"] and len(words) >= 3:
            defining = []
            self.definitions[words[2]] = words[1].removeprefix("Paje"), defining
        elif words and defining is not None:
            defining.append(_OLD_NAMES.get(words[0], words[0]))
        elif words:
            self.refuse("a field is defined outside %EventDef")
        return defining

    def _lines(self) -> Iterator[str]:
        rest, newlines = "", io.IncrementalNewlineDecoder(None, translate=True)
        for text in self._source.text():
            *lines, rest = (rest + newlines.decode(text)).split("\n")
            yield from lines
            if len(rest) > MAX_LINE_CHARACTERS:
                self.number += 1
                self.refuse("the line is longer than 16 MiB")
        self.last = not newlines.decode("", final=True)  # it holds back a final carriage return
        yield rest
