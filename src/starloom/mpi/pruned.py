"""`sl.mpi.pruning`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from starloom.data.owned import Data, Family, family_of
from starloom.data.tiled import TiledArray, family_of_tiles
from starloom.mpi.scattering import active_cluster


@contextmanager
def pruning(*data: TiledArray | Data | Iterable[Any]) -> Iterator[None]:
    """In the block, a rank may leave out the calls on this data that don't concern it.

    `data` are tiled arrays, `sl.empty` data, and lists or tuples of those. Every rank must enter
    the block with the same. Without MPI it does nothing.
    """
    given = [*_flatten(data)]
    if not (cluster := active_cluster()) or cluster.size == 1:
        yield
        return
    others = Family()
    families = [
        family_of_tiles(each) if isinstance(each, TiledArray) else family_of(each, others, (at,))
        for at, each in enumerate(given)
    ]
    with cluster.meetings.pruning(families):
        yield


def _flatten(data: Iterable[Any]) -> Iterator[TiledArray | Data]:
    for each in data:
        if isinstance(each, TiledArray | Data):
            yield each
        elif isinstance(each, list | tuple):
            yield from _flatten(each)
        else:
            raise TypeError(
                "pruning() takes tiled arrays, sl.empty data and lists of those, "
                f"not {type(each).__name__}"
            )
