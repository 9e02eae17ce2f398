"""Finds the first call at which two ranks' programs, or the plain data of their calls, differ.

The ranks form a tree. Each compares its journal with its children's, and passes on to its parent
the part on which they all agree. So the root knows how far all ranks agree, and nobody has to wait
for the check until the program reads a result.
"""

from collections.abc import Iterable

import numpy as np

from starloom.mpi.errors import LEFT_WITH, EarlyEnd

_ENTRY = np.dtype([("hash", "=u4"), ("site", "=u4")])  # see native/mpi/journal.hpp
_IS_HASH = 1 << 31  # in `site`: the entry is for an argument, and not for a call


class Journal:
    """One rank's calls that have yet to be compared. `sites` describe them, for messages."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.unchecked = bytearray()
        self.sites: list[str] = []
        self.ahead = 0  # how much of its parent's own `unchecked` it has been compared with

    def extend(self, entries: bytes, sites: list[str]) -> None:
        self.unchecked += entries
        self.sites += sites

    def site_of(self, entry: np.void) -> str:
        return self.sites[int(entry["site"]) % _IS_HASH]


class Comparison:
    def __init__(self, rank: int, children: Iterable[int]) -> None:
        self.own = Journal(rank)
        self.children = {child: Journal(child) for child in children}
        self.agreed_calls = 0
        self._sites_passed = 0

    def advance(self) -> EarlyEnd | None:
        """Compare what has arrived, and describe the first difference if there is one."""
        for child in self.children.values():
            size = min(len(child.unchecked), len(self.own.unchecked) - child.ahead)
            own = np.frombuffer(self.own.unchecked[child.ahead : child.ahead + size], _ENTRY)
            other = np.frombuffer(child.unchecked[:size], _ENTRY)
            differs = (own["hash"] != other["hash"]) & (own["hash"] != 0) & (other["hash"] != 0)
            differs |= (own["site"] ^ other["site"]) >= _IS_HASH
            if differs.any():
                at = int(differs.argmax())
                return self._explain(child.ahead // _ENTRY.itemsize + at, child, other[at])
            child.ahead += size
            del child.unchecked[:size]
        return None

    def take_agreed(self) -> tuple[bytes, list[str]]:
        """Remove the entries on which this rank and all below it agree, for the parent."""
        size = min((c.ahead for c in self.children.values()), default=len(self.own.unchecked))
        if not size:
            return b"", []
        entries, sites = bytes(self.own.unchecked[:size]), self.own.sites[self._sites_passed :]
        del self.own.unchecked[:size]
        for child in self.children.values():
            child.ahead -= size
        self._sites_passed += len(sites)
        self.agreed_calls += int(
            np.count_nonzero(np.frombuffer(entries, _ENTRY)["site"] < _IS_HASH)
        )
        return entries, sites

    def _explain(self, at: int, child: Journal, other: np.void) -> EarlyEnd:
        own = np.frombuffer(bytes(self.own.unchecked), _ENTRY)[: at + 1]
        ranks = (self.own.rank, child.rank)
        sites = (self.own.site_of(own[at]), child.site_of(other))
        if arguments := [
            s for s, e in zip(sites, (own[at], other), strict=True) if e["site"] >= _IS_HASH
        ]:
            calls = own[:at][own["site"][:at] < _IS_HASH]
            return EarlyEnd(
                None,
                f"the ranks' programs diverged at call {self.agreed_calls + len(calls)} of this "
                f"runtime: {arguments[0]} differs between rank {ranks[0]} and rank {ranks[1]}, in "
                f"{self.own.site_of(calls[-1])}. Plain data must be equal on every rank: seed "
                "random numbers alike, and fill what np.empty makes. If it is meant to differ, "
                "mark it with sl.mpi.local().",
            )
        for rank, site in zip(ranks, sites, strict=True):
            if site.startswith(LEFT_WITH):
                return EarlyEnd(rank, f"rank {rank} {site}")
        if sites[0] == sites[1]:
            what = (
                f"on rank {ranks[0]} and rank {ranks[1]} it is {sites[0]}, but with different "
                "data, owners, shapes or modes"
            )
        else:
            what = f"on rank {ranks[0]} it is {sites[0]}; on rank {ranks[1]} it is {sites[1]}"
        call = self.agreed_calls + np.count_nonzero(own["site"] < _IS_HASH)
        return EarlyEnd(
            None,
            f"the ranks' programs diverged at call {call} of this runtime: {what}. "
            "Every rank must make the same calls in the same order.",
        )
