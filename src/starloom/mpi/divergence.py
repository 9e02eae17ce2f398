"""Finds the first call at which two ranks' programs, or the plain data of their calls, differ.

The ranks form a tree. Each compares its journal with its children's, and passes on to its parent
the part on which they all agree. So the root knows how far all ranks agree, and nobody has to wait
for the check until the program reads a result.

Pruned calls are compared by each pair of ranks that they join, instead.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from starloom.mpi.errors import LEFT_WITH, EarlyEnd

_ENTRY = np.dtype([("hash", "=u4"), ("site", "=u4")])  # see native/mpi/journal.hpp
_IS_HASH = 1 << 31  # in `site`: the entry is for an argument, and not for a call
VERSIONS = "the versions of its data"  # the site of a pruned call's last entry
_PLAIN_DATA = (
    "Plain data must be equal on every rank: seed random numbers alike, and fill what np.empty "
    "makes. If it is meant to differ, mark it with sl.mpi.local()."
)
PRUNING_RULE = (
    "Inside sl.mpi.pruning(), a rank must make each call that uses data which it owns, and the "
    "next use of data that it has reduced into. Every rank must make a call that has owned data "
    "which pruning() was not given."
)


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
            if (at := _first_difference(own, other)) is not None:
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
                f"{self.own.site_of(calls[-1])}. {_PLAIN_DATA}",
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


class _Pair:
    def __init__(self) -> None:
        self.own, self.theirs = bytearray(), bytearray()
        self.last_call = 0  # the site of the latest one on which they agree


class Pairs:
    """Compares this rank's pruned calls with those of each rank that has a part in them."""

    def __init__(self, own: Journal) -> None:
        self._rank, self._sites = own.rank, own.sites
        self._pairs: defaultdict[tuple[int, int], _Pair] = defaultdict(_Pair)  # by stretch and peer
        self._their_sites: defaultdict[int, dict[int, str]] = defaultdict(dict)
        self._closed = -1  # this rank has no more calls in the stretches up to this one
        self._failure: EarlyEnd | None = None  # that has cut the last of those short

    def add_own(self, stretch: int, peer: int, entries: bytes) -> dict[int, str]:
        """Returns the sites that the peer needs to describe them."""
        self._pairs[stretch, peer].own += entries
        sites = {*(np.frombuffer(entries, _ENTRY)["site"] % _IS_HASH).tolist()}
        return {site: self._sites[site] for site in sites}

    def add_theirs(self, stretch: int, peer: int, entries: bytes, sites: dict[int, str]) -> None:
        self._pairs[stretch, peer].theirs += entries
        self._their_sites[peer] |= sites

    def close(self, stretch: int, failure: EarlyEnd | None) -> None:
        self._closed, self._failure = stretch, failure

    def agree(self) -> bool:
        """Whether the peers have made all of this rank's calls in the closed stretches."""
        return all(stretch > self._closed for stretch, _ in self._pairs)

    def advance(self) -> EarlyEnd | None:
        for (stretch, peer), pair in [*self._pairs.items()]:
            if size := min(len(pair.own), len(pair.theirs)):
                own, other = (
                    np.frombuffer(each[:size], _ENTRY) for each in (pair.own, pair.theirs)
                )
                at = _first_difference(own, other)
                if len(calls := (sites := own["site"][:at])[sites < _IS_HASH]):
                    pair.last_call = int(calls[-1])
                if at is not None:
                    return self._explain(peer, pair, int(own[at]["site"]), int(other[at]["site"]))
                del pair.own[:size], pair.theirs[:size]
            if stretch <= self._closed and pair.theirs:
                site = int(np.frombuffer(pair.theirs[: _ENTRY.itemsize], _ENTRY)[0]["site"])
                return self._failure or EarlyEnd(
                    None,
                    f"the ranks' programs diverged: rank {self._rank} has left out "
                    f"{self._their_sites[peer][site % _IS_HASH]}, which rank {peer} needs it for. "
                    + PRUNING_RULE,
                )
            if stretch <= self._closed and not pair.own:
                del self._pairs[stretch, peer]
        return None

    def _explain(self, peer: int, pair: _Pair, own: int, other: int) -> EarlyEnd:
        ours, theirs = self._sites[own % _IS_HASH], self._their_sites[peer][other % _IS_HASH]
        ranks, call = f"rank {self._rank} and rank {peer}", self._sites[pair.last_call]
        if ours == theirs == VERSIONS:
            what = (
                f"{ranks} have different versions of the data of {call}. Before a rank reads "
                "another's data again inside sl.mpi.pruning(), it must make the calls that have "
                "written that data since."
            )
        elif max(own, other) >= _IS_HASH:
            argument = ours if own >= _IS_HASH and ours != VERSIONS else theirs
            what = f"{argument} differs between {ranks}, in {call}. {_PLAIN_DATA}"
        else:
            what = f"the next call that joins {ranks} is {ours}"
            what += (
                ", but with different data"
                if ours == theirs
                else f" on one, and {theirs} on the other"
            )
            what += f". {PRUNING_RULE} The calls must come in the same order on all ranks."
        return EarlyEnd(None, f"the ranks' programs diverged: {what}")


def _first_difference(own: NDArray[np.void], other: NDArray[np.void]) -> int | None:
    differs = (own["hash"] != other["hash"]) & (own["hash"] != 0) & (other["hash"] != 0)
    differs |= (own["site"] ^ other["site"]) >= _IS_HASH
    return int(differs.argmax()) if differs.any() else None
