"""Edits that keep most of a text's syntax, so that inputs get past the tokeniser."""

import random
import re

_NUMBER = re.compile(rb"(?<![\w.])-?\d[\w.]*(?:[+-]\d+)?")
_WORD = re.compile(rb"[A-Za-z_][\w.]*")
_VALUE = re.compile(rb'"[^"\n]*"(?!:)|(?<=[:=]) ?[\w.+-]+|\[[^][{}\n]*\]|\{[^{}\n]*\}')
_PAIR = re.compile(rb'"?\w+"? ?[:=] ?("[^"\n]*"|[\w.+-]+), ?')
_POWERS = (7, 8, 12, 15, 16, 20, 24, 31, 32, 40, 53, 54, 60, 62, 63, 64)
_WHOLE = [sign * (2**power + step) for power in _POWERS for step in (-1, 0) for sign in (1, 1, -1)]
_EDGES = [b"%d" % number for number in (*_WHOLE, *[-1, 0, 0, 1, 2, 3] * 6, 10**19, 10**400)]
_EDGES += (
    b"0.5 -0.0 1e9 1e18 9e99 -9e99 1e308 1e999 1e-9 1e-300 5e-324 nan inf NaN Infinity".split()
)
_ODD = [
    *b'null true false 7 -1.5 [] {} [[]] [null] [1,2] ["x"] {"x":1} [[[[1]]]] "" "7" "cpu"'.split(),
    *rb'"cuda" "\ud800" "\u0000" "a\nb" "\u001b[31m" "$x^$" "[/b]" "<!--" "%s{0}" "../x"'.split(),
    *(b'"%s"' % text for text in (b"x" * 2000, "é😀".encode(), b"\xff", b"S", b"O", b"f8,i4")),
]


def mutate_text(data: bytes, chance: random.Random) -> bytes:
    for _ in range(chance.choice((1, 1, 2, 3))):
        data = (_edit_lines if chance.random() < 0.25 else _edit_token)(data, chance)
    return data


def _edit_token(data: bytes, chance: random.Random) -> bytes:
    pattern = chance.choices((_NUMBER, _VALUE, _WORD, _PAIR), (12, 4, 2, 1))[0]
    if not (tokens := list(pattern.finditer(data))):
        return data
    token = chance.choice(tokens)
    usual = {_NUMBER: _EDGES, _VALUE: _ODD, _WORD: [b"", b"x"], _PAIR: [b""]}[pattern]
    new = chance.choice(usual) if chance.random() < 0.7 else chance.choice(tokens)[0]
    if chance.random() < 0.15:  # a change that stays consistent, such as of an id
        return pattern.sub(lambda other: new if other[0] == token[0] else other[0], data)
    return data[: token.start()] + new + data[token.end() :]


def _edit_lines(data: bytes, chance: random.Random) -> bytes:
    lines = data.split(b"\n")
    at, other = chance.randrange(len(lines)), chance.randrange(len(lines))
    span = slice(at, at + chance.choice((1, 1, 1, 2, 5, 20)))
    match chance.randrange(6):
        case 0 | 1:
            del lines[span]
        case 2:
            lines[at], lines[other] = lines[other], lines[at]
        case 3:
            lines[other:other] = lines[span]
        case 4:
            lines[at:at] = lines[span] * chance.choice((1, 1, 2, 20))
        case 5:  # all of one kind
            lines = [line for line in lines if line[:4] != lines[at][:4]]
    return b"\n".join(lines)
