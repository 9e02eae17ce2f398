"""Finds `Out` arrays that a body reads or does not fully write, and `x = x + 1` for `x += 1`."""

import dis
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

import numpy as np

from starloom.checking import fills
from starloom.checking.arrays import may_move
from starloom.checking.comparison import EXACT
from starloom.checking.fills import Fill, Mask
from starloom.checking.findings import READ_OUTPUT, REBOUND, UNWRITTEN
from starloom.checking.invocation import Invocation
from starloom.checking.reruns import Abandoned, Outcome, Reruns
from starloom.data.arguments.nodes import Node

_OTHER_FILLS: tuple[Fill, ...] = ("opposite", "zero", "high", "low")


class Outputs:
    """Make it before the real run."""

    def __init__(self, body: Invocation) -> None:
        self._body, self._site = body, body.call.site
        self._originals = {node: body.arrays[node].read() for node in body.outs}
        self._poisons = {n: body.fill(n, "poison", old) for n, old in self._originals.items()}
        self._rebound = {
            node: body.arrays[node].checksum()
            for node in body.written
            if node.is_direct and not (node.is_out or may_move(node)) and self._is_rebound(node)
        }

    @contextmanager
    def poisoned(self) -> Iterator[None]:
        """Fills the `Out` arrays. After a failure, what the body did not write is as it was."""
        for node, poison in self._poisons.items():
            self._body.arrays[node].write(poison)
        try:
            yield
        except BaseException:
            for node, poison in self._poisons.items():
                values = self._body.arrays[node].read()
                parts = fills.parts_of(values), fills.parts_of(self._originals[node])
                for part, old, mask in zip(*parts, fills.still_filled(values, poison), strict=True):
                    np.copyto(part, old, where=mask)
                self._body.arrays[node].write(values)
            raise

    def check_written(self) -> None:
        """Raises for what the real run alone shows."""
        for node, poison in self._poisons.items():
            masks = fills.surely_unwritten(self._body.arrays[node].read(), poison)
            self._require_none(node, masks, "left unwritten, or computed from what was there,")
        for node, checksum in self._rebound.items():
            if self._body.arrays[node].checksum() == checksum:
                raise self._site.finding(REBOUND, node)

    def check_by_reruns(self, reruns: Reruns) -> None:
        """Raises if the outcome depends on what the `Out` arrays held before."""
        real, outs = reruns.real, self._body.outs
        tried = _OTHER_FILLS if reruns.is_first_from_line else _OTHER_FILLS[:1]
        for fill in () if not outs else ("zero",) if real.error else tried:
            outcome = reruns.run(contents := reruns.filled(fill, outs))
            if real.difference(outcome, EXACT):
                reruns.confirm(outcome, EXACT, contents)
                self._require_no_gaps(reruns)
                node, effect = self._read_one(reruns, fill, outcome)
                raise self._site.finding(READ_OUTPUT, node, effect=effect) from real.error

    def _require_no_gaps(self, reruns: Reruns) -> None:
        """An element is unwritten if every fill stays in it."""
        outs = self._body.outs
        outcomes: dict[Fill, Outcome] = {"poison": reruns.real}
        outcomes |= {fill: reruns.run(reruns.filled(fill, outs)) for fill in _OTHER_FILLS}
        for node in outs if not any(outcome.error for outcome in outcomes.values()) else ():
            each = [
                fills.still_filled(outcome.values[node], reruns.filled(fill, [node])[node])
                for fill, outcome in outcomes.items()
            ]
            masks = [np.all(same_part, axis=0) for same_part in zip(*each, strict=True)]
            self._require_none(node, masks, "did not write")

    def _read_one(self, reruns: Reruns, fill: Fill, with_all: Outcome) -> tuple[Node, str]:
        """Which array is read, given the outcome `with_all` of them filled so, and the effect."""
        real, outs = reruns.real, self._body.outs
        for node in outs:
            if found := real.difference(reruns.run(reruns.filled(fill, [node])), EXACT):
                break
        else:
            node, found = outs[0], real.difference(with_all, EXACT)
        if found is None:
            raise Abandoned
        if real.error or with_all.error:
            return node, "whether the body raises depends on what was there"
        return node, f"{found[0]} ends up depending on what was there"

    def _require_none(self, node: Node, unwritten: list[Mask], deed: str) -> None:
        if where := fills.describe(unwritten, self._poisons[node].shape):
            if all(mask.all() for mask in unwritten) and self._is_rebound(node):
                raise self._site.finding(REBOUND, node)
            raise self._site.finding(UNWRITTEN, node, deed=deed, where=where)

    def _is_rebound(self, node: Node) -> bool:
        code = getattr(self._body.implementation.source, "__code__", None)
        names = _rebound_in(code) if isinstance(code, CodeType) else ()
        return bool(names) and node.name.path in names


@functools.lru_cache(1024)
def _rebound_in(code: CodeType) -> frozenset[str]:
    """The variables whose last use is to be assigned the result of an operator."""
    rebound: set[str] = set()
    made_new = False
    for instruction in dis.get_instructions(code):
        if "_FAST" in instruction.opname:  # newer Pythons fuse two of these into one
            names = instruction.argval
            first, *others = names if isinstance(names, tuple) else [names]
            if instruction.opname.startswith("STORE_FAST") and made_new:
                rebound.add(first)
            else:
                rebound.discard(first)
            rebound.difference_update(others)
        made_new = instruction.opname == "BINARY_OP" and instruction.argrepr[-1] not in "=]"
    return frozenset(rebound)
