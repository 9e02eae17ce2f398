"""Reads one huge JSON document a value at a time, and carries on after damage.

`ijson` can stream a list or the keys around it at C speed, but not both in one pass. It also
refuses the raw control characters and NaN that Kineto writes, and stops at the first error.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MAX_VALUE_CHARACTERS = 1 << 26

_BLANK = re.compile(r"\s*")
_COMMA = re.compile(r"[\s,]*")
_BETWEEN_OBJECTS = re.compile(r"\}\s{0,99},\s{0,99}\{")
_END_OF_LIST = re.compile(r'\](?=(\s{0,99},\s{0,99})"[^"]{0,99}"\s{0,9}:|[\s}]{0,99}\Z)')
_FIELD = re.compile(
    r'"([\w ]{1,99})"\s*:\s*'
    r'(?:"(.{0,9999}?)"(?=\s*(?:,\s*"[^"]{0,99}"\s*:|\}\s*(?:[,}]|\Z)))|(-?[\d.eE+-]+)(?=\s*[,}]))'
)
_RUN = 1 << 15
_LONGEST_TOKEN = 16  # an error this near the end of the buffer may be only a token cut in two
_LOOK_AHEAD = 512  # more than any pattern here needs to see
_LONGEST_SALVAGED = 1 << 15


class Number(str):
    """A number with a fraction, as it was written. A float would lose a timestamp's last digits."""

    __slots__ = ()


class TruncatedError(Exception):
    """The text ends inside a value."""


class _InvalidError(Exception):
    pass


@dataclass(frozen=True)
class Damaged:
    """Stands for a value that is not valid JSON."""

    line: int
    text: str  # its start, if it is very long

    def fields(self) -> dict[str, str]:
        """The strings and numbers that can still be made out, at any depth. The first key wins."""
        found: dict[str, str] = {}
        for key, string, number in _FIELD.findall(self.text):
            with suppress(ValueError):  # else its backslashes and quotes were meant literally
                string = json.loads(f'"{string}"', strict=False)
            found.setdefault(key, number or string)
        return found


class JsonStream:
    """After damage, reading resumes at the next `item` of a list, or the next `key` outside one."""

    def __init__(self, text: Iterator[str], item: re.Pattern[str], key: re.Pattern[str]) -> None:
        self._text = text
        self._item, self._key = item, key
        self._buffer = ""
        self._at = 0
        self._lines_dropped = 0
        self._decode = json.JSONDecoder(parse_float=Number, strict=False).raw_decode

    def next_is(self, mark: str) -> bool:
        """Moves past `mark`, if that comes next. Commas don't count."""
        self._skip(_COMMA)
        found = self._buffer.startswith(mark, self._at)
        self._at += found
        return found

    @property
    def ended(self) -> bool:
        self._skip(_COMMA)
        return self._at == len(self._buffer)

    def members(self, streamed: str) -> Iterator[tuple[str | None, Any]]:
        """The keys and values of the object that is open. Exhaust the items of `streamed`."""
        while not (self.next_is("}") and self.ended):
            if self.ended:
                raise TruncatedError
            key = None
            try:
                name = self._value()
                if not (isinstance(name, str) and self.next_is(":")):
                    raise _InvalidError
                key = name
                self._skip(_BLANK)
                yield key, self.items() if key == streamed and self.next_is("[") else self._value()
            except _InvalidError:
                damaged = self._skip_damage(in_list=False)
                if self.ended and not self._buffer[-_LOOK_AHEAD:].rstrip().endswith("}"):
                    raise TruncatedError from None
                yield key, damaged
                if self.ended:
                    return

    def items(self) -> Iterator[Any]:
        """The items of the list that is open. It ends at its bracket, or with the text."""
        tried = None
        while not self.ended:
            if self.next_is("]"):
                if not (self.next_is("[") or self._buffer.startswith("{", self._at)):
                    return
            elif self._buffer is not tried and (several := self._several_objects()):
                yield from several
            else:
                tried = self._buffer
                try:
                    yield self._value()
                except _InvalidError:
                    damaged = self._skip_damage(in_list=True)
                    if self.ended:
                        raise TruncatedError from None
                    yield damaged

    def _several_objects(self) -> list[Any]:
        """Parses a run of objects at once, which is twice as fast.

        Where the run ends is a guess. A wrong one leaves a string or bracket open, and fails.
        """
        if not (gap := _BETWEEN_OBJECTS.search(self._buffer, self._at + _RUN)):
            return []
        text = f"[{self._buffer[self._at : gap.start() + 1]}]"
        try:
            values, end = self._decode(text)
        except (RecursionError, ValueError):
            return []
        if end < len(text):
            return []
        self._at = gap.start() + 1
        return list(values)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos + _LONGEST_TOKEN > len(self._buffer)
                may_go_on = near_end or error.msg.startswith("Unterminated string")
                too_long = len(self._buffer) - self._at > MAX_VALUE_CHARACTERS
                if too_long or not (may_go_on and self._extend()):
                    raise _InvalidError from None
            except (RecursionError, ValueError):  # nested too deep, or thousands of digits
                raise _InvalidError from None
            else:
                if end + _LONGEST_TOKEN < len(self._buffer) or not self._extend():
                    if end == len(self._buffer) and isinstance(value, int | Number):
                        raise TruncatedError
                    self._at = end
                    return value

    def _skip_damage(self, in_list: bool) -> Damaged:
        line = 1 + self._lines_dropped + self._buffer.count("\n", 0, self._at)
        kept = ""
        while True:
            resumes = self._resumption(in_list)
            sure = len(self._buffer) - _LOOK_AHEAD
            if resumes > sure:
                if sure - self._at > _LONGEST_SALVAGED:
                    kept = kept or self._buffer[self._at : self._at + _LONGEST_SALVAGED]
                    self._at = sure
                if self._extend():
                    continue
            text, self._at = kept or self._buffer[self._at : resumes], resumes
            return Damaged(line, text[:_LONGEST_SALVAGED])

    def _resumption(self, in_list: bool) -> int:
        """Where the damage at the reading position ends, or else the end of the buffer."""
        buffer, at = self._buffer, self._at
        found = (self._item if in_list else self._key).search(buffer, at + in_list)
        end = found.end() if found else len(buffer)
        if in_list:
            depth = 0
            for bracket in _END_OF_LIST.finditer(buffer, at, min(end + _LOOK_AHEAD, len(buffer))):
                if bracket.start() >= end:
                    break
                passed, at = buffer[at : bracket.start()], bracket.start()
                depth += passed.count("[") - passed.count("]")
                # Otherwise it closes a list inside the damaged item.
                if depth <= 0 or self._key.match(buffer, at + 1 + len(bracket[1] or "")):
                    return at
        return end

    def _skip(self, pattern: re.Pattern[str]) -> None:
        while True:
            self._at = pattern.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._extend():
                return

    def _extend(self) -> bool:
        """Doubles what is left at least, so that a long value is parsed only a few times."""
        left = len(self._buffer) - self._at
        more = ""
        while len(more) <= left and (piece := next(self._text, None)) is not None:
            more += piece
        if more:
            self._lines_dropped += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
