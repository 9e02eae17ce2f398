"""Stretches of time that each have a label."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from starloom.trace.analysis.spans import Spans
from starloom.trace.arrays import Array, Flags, Ints, outermost, ranges


@dataclass(frozen=True)
class Stretches:
    """Intervals [start, end) that are in order and not empty, and do not overlap."""

    starts: Ints
    ends: Ints
    labels: Ints

    @classmethod
    def outermost(cls, starts: Ints, ends: Ints, labels: Any) -> Self:
        """Where intervals overlap, the one that began first wins."""
        real = np.flatnonzero(ends > starts)
        rows = real[outermost(starts[real], ends[real])]
        begins = np.maximum(starts[rows], np.r_[starts[rows[:1]], ends[rows[:-1]]])
        return cls(begins, ends[rows], np.broadcast_to(labels, starts.shape)[rows].astype(np.int64))

    @classmethod
    def innermost(cls, starts: Ints, ends: Ints, labels: Array) -> Self:
        """Where intervals overlap, the one that began last wins."""
        order = np.lexsort((-ends, starts))
        begins = [*starts[order].tolist(), 2**63 - 1]
        stack: list[tuple[int, int]] = []
        pieces = []
        for at, opened in enumerate(zip(ends[order].tolist(), labels[order].tolist(), strict=True)):
            stack.append(opened)
            now, following = begins[at], begins[at + 1]
            while stack and now < following:
                end, label = stack[-1]
                if end > now:
                    pieces.append((now, now := min(end, following), label))
                if end <= following:
                    stack.pop()
        return cls(*np.array(pieces, np.int64).reshape(-1, 3).T.copy())

    @classmethod
    def of(cls, spans: Spans, label: int) -> Self:
        return cls(spans.starts, spans.ends, np.full(len(spans), label))

    @classmethod
    def joined(cls, parts: Iterable["Stretches"]) -> Self:
        columns = [(part.starts, part.ends, part.labels) for part in (NOTHING, *parts)]
        return cls.outermost(*map(np.concatenate, zip(*columns, strict=True)))

    def __len__(self) -> int:
        return len(self.starts)

    def __and__(self, spans: Spans) -> "Stretches":
        return self.cut(spans.starts, spans.ends)[0]

    def cut(self, starts: Ints, ends: Ints) -> tuple["Stretches", Ints]:
        """What lies in these intervals, and which interval each piece is from."""
        first, last = self.ends.searchsorted(starts, "right"), self.starts.searchsorted(ends)
        which, rows = ranges(first, np.where(ends > starts, last, first))
        begins = np.maximum(self.starts[rows], starts[which])
        return Stretches(begins, np.minimum(self.ends[rows], ends[which]), self.labels[rows]), which

    def where(self, chosen: Flags | Ints) -> "Stretches":
        return Stretches(self.starts[chosen], self.ends[chosen], self.labels[chosen])

    def labelled(self, labels: Ints) -> "Stretches":
        return Stretches(self.starts, self.ends, labels)

    @property
    def lengths(self) -> Ints:
        return self.ends - self.starts

    @property
    def spans(self) -> Spans:
        return Spans.of(self.starts, self.ends)


NOTHING = Stretches(*np.zeros((3, 0), np.int64))
