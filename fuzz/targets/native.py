"""The C++ decoders alone, on any bytes. The first byte chooses one."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from starloom.trace.readers._fxt import EventFilter, Field
from starloom.trace.recording import _native
from targets import fxt
from targets.case import Case

MUTATE_AS_TEXT = False
_PICKS = [(field, at) for field in Field for at in (0, 2, 255)]
_LARGEST = 2**63 - 1


def check(case: Case) -> bool:
    choice, data = divmod(int.from_bytes(case.data[:1]), 4), np.frombuffer(case.data[1:], np.uint8)
    (_sieve, _codec, _dependencies, _paths)[choice[1]](data.copy(), choice[0])
    return True


def seeds(folder: Path) -> Iterator[bytes]:
    yield b"\0" + fxt.encode(next(fxt.seeds(folder)))[36:]
    for first in range(1, 4):
        yield bytes([first + 8, *range(0, 250, 7)])


def _sieve(data: np.ndarray, setting: int) -> None:
    events = EventFilter([(code, _PICKS) for code in (0, 0x512B, 0xFFFF)])
    assert events.feed(data.tobytes()) <= len(data)
    assert sum(map(len, events.take())) <= events.events * len(_PICKS) * 8
    assert all(text in data.tobytes() for text in events.texts())


def _codec(data: np.ndarray, setting: int) -> None:
    size = 4 + setting % 20 * 4

    def unpacked(packed: np.ndarray) -> np.ndarray:
        records = np.empty(_native.whole_records(packed, size) * size, np.uint8)
        _native.unpack_into(packed, size, records)
        return records

    records = unpacked(data)
    room = np.empty(len(records) // 4 * 5, np.uint8)
    assert np.array_equal(unpacked(room[: _native.pack_into(records, size, room)]), records)


def _columns(data: np.ndarray, count: int) -> np.ndarray:
    return data[: len(data) // count * count].reshape(-1, count).T.astype(np.int64, order="C")


def _dependencies(data: np.ndarray, setting: int) -> None:
    steps, regions, modes = _columns(data[setting:], 3)
    tasks = np.cumsum(steps % 2)
    overlaps = _columns(data[:setting], 2).astype(np.uint32)
    free = int(tasks.max(initial=0)) + 1
    edges = _native.derive(tasks, regions.astype("u4"), (modes % 5).astype("u1"), *overlaps, free)
    assert _native.Graph(free + len(edges[0]), *edges).acyclic


def _paths(data: np.ndarray, setting: int) -> None:
    nodes = setting + 1
    before, after = _columns(data, 2) % nodes
    graph = _native.Graph(nodes, before, after)
    weights = np.resize(data, nodes).astype(np.int64) * (_LARGEST // 255 // nodes)
    path = graph.longest_path(weights).tolist()
    assert set(pairwise(path)) <= set(zip(before, after, strict=True))
    assert (graph.released(weights, weights // 2) >= weights // 2).all()
