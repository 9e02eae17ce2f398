"""The entries of one task implementation on one kind of hardware, and predictions from them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from starloom.models.records import Estimate, Footprint, Summary
from starloom.models.regression import SizeCurve, TermFit

Entries = dict[Footprint, Summary]
Fit = TypeVar("Fit")

_ANY_TYPE = (frozenset([""]), ())  # the family of entries that have only a size
_MAX_ABS_TERM = 1e100


class _Family(Generic[Fit]):
    """Entries that one fit may span. The fit is made when needed, and kept."""

    def __init__(self, fit: Callable[[Entries], Fit]) -> None:
        self.entries: Entries = {}
        self._make = fit
        self._fit: Fit | None = None
        self._changes = 0

    def set(self, footprint: Footprint, summary: Summary) -> None:
        before = self.entries.get(footprint)
        self.entries[footprint] = summary
        self._changes += 1
        if before is not None and abs(summary.mean - before.mean) > 0.25 * before.mean:
            self._fit = None

    def fit(self) -> Fit:
        # Waiting for an eighth to change keeps a run of ever new footprints linear in time.
        fit = self._fit
        if fit is None or self._changes > len(self.entries) // 8:
            self._changes = 0
            self._fit = fit = self._make(self.entries.copy())
        return fit


def merge_by_size(entries: Entries) -> dict[int, Summary]:
    merged: dict[int, Summary] = {}
    for footprint, summary in entries.items():
        known = merged.get(footprint.size_bytes)
        merged[footprint.size_bytes] = known.merge(summary) if known else summary
    return merged


def cheapest_by_size(implementations: Iterable[Entries]) -> Entries:
    """Size-only entries that stand for a task whose implementations cannot be told apart."""
    best: dict[int, Summary] = {}
    for entries in implementations:
        on_one_core = {each: summary for each, summary in entries.items() if each.cores == 1}
        for size, summary in merge_by_size(on_one_core or entries).items():
            if size not in best or summary.mean < best[size].mean:
                best[size] = summary
    return {Footprint.of_size(size): summary for size, summary in sorted(best.items())}


class _Sizes:
    def __init__(self, entries: Entries) -> None:
        self.by_size = merge_by_size(entries)
        self.curve = SizeCurve(self.by_size)

    def predict(self, size: int) -> Estimate | None:
        if (seen := self.by_size.get(size)) is not None:
            return Estimate(seen.mean, seen.std, "same size")
        return self.curve.predict(size)


def _fit_terms(entries: Entries) -> TermFit:
    return TermFit([[value for _, value in f.terms] for f in entries], list(entries.values()))


def size_family(footprint: Footprint) -> Hashable:
    """Sizes are compared only among calls with the same dtypes and named scalars."""
    return frozenset([dtype for _, dtype in footprint.arrays]), footprint.scalars


def _term_family(footprint: Footprint) -> Hashable:
    """The key of the entries that one fit of terms covers, whatever their scalars, or None."""
    if not footprint.terms or not all(abs(v) < _MAX_ABS_TERM for _, v in footprint.terms):
        return None
    names = tuple([name for name, _ in footprint.terms])
    return frozenset([dtype for _, dtype in footprint.arrays]), names, footprint.cores


class Model:
    """Read `entries` freely, and change them with `set`.

    `imported` answers, with the source "imported", where the entries say nothing.
    """

    def __init__(
        self, entries: Mapping[Footprint, Summary] | None = None, imported: "Model | None" = None
    ) -> None:
        self.entries: Entries = {}
        self.imported = imported
        self._cores: set[int] = set()
        self._by_size: dict[Hashable, _Family[_Sizes]] = {}
        self._by_terms: dict[Hashable, _Family[TermFit]] = {}
        for footprint, summary in (entries or {}).items():
            self.set(footprint, summary)

    def set(self, footprint: Footprint, summary: Summary) -> None:
        """Replace an entry. A summary that is empty, negative or not finite is ignored."""
        if not summary.usable:
            return
        self.entries[footprint] = summary
        self._cores.add(footprint.cores)
        name = size_family(footprint)
        sizes = self._by_size.get(name) or _Family(_Sizes)
        sizes.set(footprint, summary)
        self._by_size[name] = sizes
        if (name := _term_family(footprint)) is not None:
            terms = self._by_terms.get(name) or _Family(_fit_terms)
            terms.set(footprint, summary)
            self._by_terms[name] = terms

    def core_counts(self, footprint: Footprint) -> list[int]:
        """On how many cores comparable calls have been measured, in rising order."""
        variants = map(footprint.on_cores, sorted(self._cores))
        return [
            each.cores
            for each in variants
            if size_family(each) in self._by_size or _term_family(each) in self._by_terms
        ]

    def predict(self, footprint: Footprint) -> Estimate | None:
        """None if nothing comparable has been measured."""
        cores = footprint.cores
        counts = self.core_counts(footprint) if self._cores != {cores} else []
        if not counts or cores in counts:
            return self._on_same_cores(footprint)
        # The cautious guess: more cores than were measured gain nothing, and fewer lose in full.
        nearest = min(counts, key=lambda count: abs(math.log(count / cores)))
        other, factor = self._on_same_cores(footprint.on_cores(nearest)), max(nearest / cores, 1)
        return other and Estimate(other.mean * factor, other.std * factor, "other cores")

    def _on_same_cores(self, footprint: Footprint) -> Estimate | None:
        if (seen := self.entries.get(footprint)) is not None:
            return Estimate(seen.mean, seen.std, "history")
        estimate = self._from_terms(footprint) or self._from_size(footprint)
        if self.imported is not None and (estimate is None or estimate.source == "proportional"):
            other = self.imported.predict(footprint)
            if other is not None and (estimate is None or other.source == "history"):
                return Estimate(other.mean, other.std, "imported")
        return estimate

    def _from_terms(self, footprint: Footprint) -> Estimate | None:
        family = self._by_terms.get(_term_family(footprint))
        return family.fit().predict([value for _, value in footprint.terms]) if family else None

    def _from_size(self, footprint: Footprint) -> Estimate | None:
        size = footprint.size_bytes
        untyped = self._by_size.get(_ANY_TYPE)
        if untyped and (seen := untyped.entries.get(Footprint.of_size(size))) is not None:
            return Estimate(seen.mean, seen.std, "history")
        family = self._by_size.get(size_family(footprint), untyped)
        if family is None and footprint.size_only and self._by_size:
            family = max(
                list(self._by_size.values()),
                key=lambda other: (size in other.fit().by_size, len(other.entries)),
            )
        estimate = family.fit().predict(size) if family else None
        if estimate is not None and estimate.source == "same size" and not footprint.size_only:
            # Other shapes or terms may cost quite differently at the same size.
            std = math.hypot(estimate.std, 0.25 * estimate.mean)
            return Estimate(estimate.mean, std, estimate.source)
        return estimate
