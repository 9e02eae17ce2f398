import random
import threading

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from outside import module

from starloom import keep_alive
from starloom.data import pool

get = module("starloom.dask").get

LARGE = 40 << 20  # malloc would map such a block by itself, and unmap it when it is freed


def leave_marked(count, size=LARGE):
    for block in [np.empty(size, np.uint8) for _ in range(count)]:
        block[0] = 7
    return size


def mark_of(size):
    return np.empty(size, np.uint8)[0]


@pytest.mark.parametrize("size", [LARGE, 10 * LARGE])
def test_a_chunk_gets_the_memory_of_an_earlier_one(anywhere, size):
    graph = {"first": (leave_marked, 1, size), "second": (mark_of, "first"), "beside": (int,)}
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


def test_an_allocator_that_is_in_use_stays():
    with pool.as_numpy_allocator(1):
        get({"a": (int,)}, "a")
        assert get_handler_name() == "starloom_pool"


def test_some_blocks_wait_for_the_next_graph():
    get({"a": (leave_marked, 3)}, "a")
    assert pool.usage().idle_bytes == LARGE  # 64 MiB for the one thread
    assert get({"a": (mark_of, LARGE)}, "a") == 7
    keep_alive.cache.clear()
    assert pool.usage().idle_bytes == 0


def test_arrays_that_workers_make_resize_and_free_never_share_memory():
    lock, live = threading.Lock(), []

    def churn(seed):
        rng = random.Random(seed)
        for turn in range(150):
            size, value = rng.choice([10, 16_384, 16_500, 17_000, 50_000]), seed * 1000 + turn
            array = rng.choice([np.empty, np.zeros])(size, np.int64)
            if rng.random() < 0.3:
                array.resize(rng.choice([0, 10, 16_400, 50_000]), refcheck=False)
            array[:] = value
            with lock:
                live.append((array, value))
                array, value = live.pop(rng.randrange(len(live))) if len(live) > 8 else live[0]
            assert (array == value).all()
        return get_handler_name()

    graph = {("churn", seed): (churn, seed) for seed in range(4)}
    assert set(get(graph, list(graph), num_workers=4)) == {"starloom_pool"}
