import random
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from outside import module

from starloom import keep_alive

get = module("starloom.dask").get
recycler = module("starloom.dask._recycler")

HUGE = 40 << 20  # malloc maps such a block by itself, and unmaps it when it is freed


@pytest.fixture
def recycling():
    started = recycler.start(2, None)
    yield
    recycler.stop(started, 0)


def marked(size, mark):
    block = np.empty(size, np.uint8)
    block[size // 2] = mark
    return block


def mark_of(size):
    return np.empty(size, np.uint8)[HUGE // 2]


def mapped_blocks():
    return int(Path("/proc/self/statm").read_text().split()[0]) * 4096 / HUGE


def test_a_chunk_gets_the_memory_of_an_earlier_one(anywhere):
    graph = {
        "first": (lambda: marked(HUGE, 7).size,),
        "second": (lambda size: mark_of(size), "first"),
        "beside": (int,),
    }
    assert get(graph, ["second", "beside"]) == (7, 0)
    assert get(graph, "second") == 7


def test_results_outlive_the_graph_and_the_callers_allocator_is_left_alone():
    graph = {"a": (np.full, 100_000, 3.0), "b": (np.ones, 100_000), "bad": (divmod, 1, 0)}
    a, b = get(graph, ["a", "b"])
    with pytest.raises(ZeroDivisionError):
        get(graph, ["a", "bad"])
    assert get_handler_name() == "default_allocator"
    a.resize(200_000, refcheck=False)
    assert (a.sum(), b.sum()) == (300_000, 100_000)


def test_an_allocator_that_is_in_use_stays(recycling):
    marked(HUGE, 7)
    assert get({"a": (mark_of, HUGE), "b": (int,)}, ["a", "b"]) == (7, 0)
    assert mark_of(HUGE) == 7


def test_only_a_block_of_about_the_right_size_is_reused(recycling):
    marked(HUGE, 7)
    assert mark_of(HUGE - 1000) == 7
    assert mark_of(HUGE) == 7
    assert mark_of(HUGE + 1) == 0
    marked(HUGE, 7)
    assert mark_of(HUGE * 9 // 10) == 0


def test_zeros_are_zeros(recycling):
    np.ones(100_000)
    assert not np.zeros(100_000).any()
    np.ones(100_000)
    assert set(np.empty(100_000, object)) == {None}


@pytest.mark.measures_memory
def test_spares_are_few_never_raise_the_peak_and_go_at_the_end():
    start = mapped_blocks()
    started = recycler.start(2, None)
    try:
        blocks = [np.empty(HUGE, np.uint8) for _ in range(5)]
        blocks.clear()
        assert round(mapped_blocks() - start) == 2
        blocks = [np.empty(4 * HUGE, np.uint8)]
        assert round(mapped_blocks() - start) == 5
    finally:
        assert not recycler.stop(started, 0)
    assert round(mapped_blocks() - start) == 4
    blocks.clear()
    assert round(mapped_blocks() - start) == 0


def make_and_drop(count):
    return len([np.ones(HUGE, np.uint8) for _ in range(count)])


def lazily_freed_blocks():
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(text.split("LazyFree:")[1].split()[0]) * 1024 / HUGE


def test_the_next_graph_gets_the_spares_and_the_system_may_take_them_meanwhile():
    before = lazily_freed_blocks()
    assert get({"a": (make_and_drop, 3)}, "a") == 3
    assert round(lazily_freed_blocks() - before) == 1  # 64 MiB for the one thread
    assert get({"a": (mark_of, HUGE)}, "a") == 1
    whole = get({"a": (np.full, HUGE, 5, np.uint8)}, "a")
    assert (whole == 5).all()
    assert keep_alive.cache.take("chunks") is None


@pytest.mark.measures_memory
def test_inherited_spares_give_way_to_chunks_of_other_sizes():
    start = mapped_blocks()
    first = recycler.start(4, None)
    make_and_drop(4)
    assert recycler.stop(first, 3 * HUGE)
    assert round(mapped_blocks() - start) == 3
    second = recycler.start(2, first)
    try:
        assert round(mapped_blocks() - start) == 2
        block = np.empty(2 * HUGE, np.uint8)
        assert round(mapped_blocks() - start) == block.nbytes / HUGE
    finally:
        recycler.stop(second, 0)


@pytest.mark.measures_memory
def test_spares_go_even_while_a_result_lives():
    before = lazily_freed_blocks()
    result = get({"a": (make_and_drop, 1), "b": (np.full, 100, "a")}, "b")
    keep_alive.cache.clear()
    assert round(lazily_freed_blocks() - before) == 0
    assert result.sum() == 100


def test_too_large_an_array_is_an_ordinary_error(recycling):
    np.ones(100_000)
    for make in (np.empty, np.zeros):
        with pytest.raises(MemoryError):
            make(1 << 60, np.uint8)


def test_arrays_that_workers_make_resize_and_free_never_share_memory():
    lock, pool = threading.Lock(), []

    def churn(seed):
        rng = random.Random(seed)
        for turn in range(150):
            size, value = rng.choice([10, 16_384, 16_500, 17_000, 50_000]), seed * 1000 + turn
            array = rng.choice([np.empty, np.zeros])(size, np.int64)
            if rng.random() < 0.3:
                array.resize(rng.choice([0, 10, 16_400, 50_000]), refcheck=False)
            array[:] = value
            with lock:
                pool.append((array, value))
                array, value = pool.pop(rng.randrange(len(pool))) if len(pool) > 8 else pool[0]
            assert (array == value).all()
        return get_handler_name()

    graph = {("churn", seed): (churn, seed) for seed in range(4)}
    assert set(get(graph, list(graph), num_workers=4)) == {"starloom_recycler"}
