"""Users' text, made safe to show."""

import re
from collections.abc import Container, Sequence

# Controls, line separators, the marks that reorder text, and what UTF-8 or XML can't hold.
UNPRINTABLE = (
    r"\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
)
_SIZE = r"(?i)\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?\s*"


def parse_size(name: str, text: str) -> int:
    """In bytes. `name` is the option that it was given for."""
    if found := re.fullmatch(_SIZE, text):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        count = float(found[1]) * (1024 if found[3] else 1000) ** power
        if 1 <= count <= 2**62:
            return int(count)
    raise ValueError(f"{name} takes a size such as 8e9, 8GB or 512MiB, not {text!r}")


def escape(found: re.Match[str]) -> str:
    """One character as Python would spell it in a string."""
    code = ord(found[0])
    plain = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "\\": "\\\\"}
    return plain.get(found[0]) or (f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}")


def printable(text: str) -> str:
    """With escapes in place of the characters that a terminal would act on."""
    return re.sub(f"[{UNPRINTABLE}]", escape, text)


def encodable(text: object, encoding: str = "utf-8") -> str:
    """With escapes in place of what the encoding lacks. UTF-8 lacks lone surrogates."""
    return str(text).encode(encoding, "backslashreplace").decode(encoding)


def table(rows: Sequence[Sequence[object]], right: Container[int], widest: int = 1000) -> list[str]:
    """Lines in aligned columns. A cell beyond `widest` moves only the rest of its own line."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), widest) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
