"""What the keys of a file's JSON objects may hold. A key that is left out counts as null."""

from collections.abc import Callable, Mapping
from typing import Any

from starloom.trace.schemas import MAX_RANKS

Test = Callable[[Any], bool]


class Malformed(ValueError):
    """Its text completes "the file is damaged: "."""


def text(value: object) -> bool:
    return type(value) is str


def whole(least: int = 0, most: int = 2**63 - 1) -> Test:
    return lambda value: type(value) is int and least <= value <= most


def number(value: object) -> bool:
    return type(value) is float or whole(-(2**1000), 2**1000)(value)


def amount(value: Any) -> bool:
    return number(value) and 0 <= value < 1e100


def optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def list_of(test: Test) -> Test:
    return lambda value: type(value) is list and all(map(test, value))


def pair(first: Test, second: Test) -> Test:
    return lambda v: type(v) is list and len(v) == 2 and first(v[0]) and second(v[1])


def require(item: object, what: str, tests: Mapping[str, Test]) -> dict[str, Any]:
    if type(item) is not dict:
        raise Malformed(f"{what} is not a JSON object")
    for key, test in tests.items():
        if not test(item.get(key)):
            cause = f"has {item[key]!r:.60} as its" if key in item else "has no"
            raise Malformed(f"{what} {cause} `{key}`")
    return item


_SMALL = whole(0, 2**31 - 1)
_ID = whole(0, 2**32 - 1)
_CLOCK = optional(whole(-(2**63)))

HEADER: dict[str, Test] = {
    "rank": whole(0, MAX_RANKS - 1),
    "ranks": whole(1, MAX_RANKS),
    "created_unix_ns": _CLOCK,
    "created_monotonic_ns": _CLOCK,
    "switch_interval_s": optional(amount),
    "metadata": lambda value: type(value) is dict,
}
DECLARATIONS: dict[str, dict[str, Test]] = {
    "worker": {"id": _SMALL, "name": text, "kind": text, "memory": _SMALL},
    "memory": {"id": _SMALL, "name": text, "capacity": optional(whole())},
    "entry": {
        "id": _ID,
        "bytes": optional(whole()),
        "flops": optional(number),
        "cores": optional(whole()),
    },
    "track": {"id": _ID, "memory": optional(_SMALL)},
    "region": {"id": _ID, "name": text},
    "note": {"key": text},
    **{what: {"id": _ID} for what in ("way", "site", "metric", "mark")},
}
