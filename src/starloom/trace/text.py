"""Quantities and users' names, as text."""

import re

from starloom.text import printable

_KERNEL_PREFIX = re.compile(r"^void (\w+::|\(anonymous namespace\)::)*")


def seconds(value: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(value) >= size * 0.9995:
            return f"{figure(value / size)} {unit}"
    return f"{value * 1e9:.0f} ns" if round(value * 1e9) else "0 s"


def ns_text(ns: float) -> str:
    return seconds(ns / 1e9)


def figure(value: float) -> str:
    """Three significant digits, and no exponent for large numbers."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short(name: str, longest: int = 60) -> str:
    if len(name) > longest:
        name = _KERNEL_PREFIX.sub("", name)
    text = printable(name[: longest + 1])
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def natural_order(text: str) -> str:
    """A key by which 9 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def duration(ns: float) -> str:
    """With three decimals, for columns of times."""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(ns) >= size:
            return f"{ns / size:.3f} {unit}"
    return f"{ns:.0f} ns"


def size(count: float | None) -> str:
    if count is None:
        return "unknown size"
    for unit, each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= each:
            return f"{count / each:.1f} {unit}"
    return f"{count:.0f} B"
