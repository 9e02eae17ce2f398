import enum
from collections.abc import Sequence
from typing import Final

class Field(enum.Enum):
    TIME = 0
    COUNT = 1
    NUMBER = 2
    TEXT = 3

class EventFilter:
    def __init__(self, wanted: Sequence[tuple[int, Sequence[tuple[Field, int]]]]) -> None: ...
    def feed(self, buffer: bytes) -> int: ...
    def take(self) -> list[bytes]: ...
    def texts(self) -> list[bytes]: ...
    events: Final[int]
    first_time: Final[int]
    damaged: Final[bool]
