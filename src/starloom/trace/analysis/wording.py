"""Quantities and users' names, as text."""

import re

from starloom.text import printable

_LONGEST_NAME = 60
_KERNEL_PREFIX = re.compile(r"^void (\w+::|\(anonymous namespace\)::)*")


def seconds(value: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(value) >= size * 0.9995:
            return f"{figure(value / size)} {unit}"
    return f"{value * 1e9:.0f} ns" if round(value * 1e9) else "0 s"


def lasting(nanoseconds: float) -> str:
    return seconds(nanoseconds / 1e9)


def figure(value: float) -> str:
    """Three significant digits, and no exponent for large numbers."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short(name: str, longest: int = _LONGEST_NAME) -> str:
    if len(name) > longest:
        name = _KERNEL_PREFIX.sub("", name)
    text = printable(name[: longest + 1])
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
