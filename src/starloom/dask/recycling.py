"""Hands the memory of freed chunks to later ones, within a graph and to the graph that follows."""

from collections.abc import Iterator

from starloom import keep_alive
from starloom.dask import _recycler
from starloom.signals import shielded_contextmanager

_SPARE_CHUNKS_PER_WORKER = 4
# As much as glibc may keep, for good, in the heap of each of Dask's own threads.
_KEPT_BYTES_PER_WORKER = 64 << 20


@shielded_contextmanager
def recycling(workers: int) -> Iterator[None]:
    """For the steps that this thread runs or submits. A nested graph shares the outer one's."""
    earlier = keep_alive.cache.take("chunks")
    started = _recycler.start(_SPARE_CHUNKS_PER_WORKER * workers, earlier)
    try:
        if earlier is not None:
            _recycler.release(earlier)  # in case nothing has started
        yield
    finally:
        if started is not None and _recycler.stop(started, _KEPT_BYTES_PER_WORKER * workers):
            keep_alive.cache.keep("chunks", started, _recycler.release)
