import os

import numpy as np
import pytest

import starloom as sl
from starloom.devices.topology import cache_share, group_cores


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Takes the lists of cores as Linux writes them, for each node and for each core's cache."""

    def play(nodes, caches):
        files = {f"node/node{number}/cpulist": cores for number, cores in enumerate(nodes)}
        for core, shared in caches.items():
            for index, cores in enumerate([core, core, core, shared]):
                files[f"cpu/cpu{core}/cache/index{index}/shared_cpu_list"] = cores
            files[f"cpu/cpu{core}/cache/index3/size"] = "8192K"
            files[f"cpu/cpu{core}/cache/uevent"] = ""
        for name, text in files.items():
            path = tmp_path / "devices" / "system" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))

    return play


def test_two_sockets_with_several_caches_and_two_threads_to_a_core(play):
    firsts = {core: core % 8 // 2 * 2 for core in range(16)}
    caches = {core: f"{k}-{k + 1},{k + 8}-{k + 9}" for core, k in firsts.items()}
    play(["0-3,8-11", "4-7,12-15", ""], caches)  # the last node has only memory
    assert group_cores(set(range(16))) == [
        [[0, 1, 8, 9], [2, 3, 10, 11]],
        [[4, 5, 12, 13], [6, 7, 14, 15]],
    ]
    assert group_cores({1, 2, 9, 15}) == [[[1, 9], [2]], [[15]]]
    assert (cache_share(set(range(16))), cache_share({1, 2, 9})) == (32 << 20, 6 << 20)


def test_a_cache_that_spans_nodes_is_split(play):
    play(["0-1", "2-3"], dict.fromkeys(range(4), "0-3"))
    assert group_cores({0, 1, 2, 3}) == [[[0, 1]], [[2, 3]]]


@pytest.mark.parametrize("text", [None, "", "many", "3-", "9"])
def test_cores_of_which_nothing_is_known_count_as_together(play, text):
    play(*(([], {}) if text is None else ([text], dict.fromkeys(range(3), text))))
    assert group_cores({0, 1, 2}) == [[[0, 1, 2]]]
    assert cache_share({0, 1, 2}) > 0


@pytest.mark.parametrize("scheduler", ["auto", "ws"])
def test_more_workers_than_cores_run_everything_where_each_core_is_a_node(play, scheduler):
    cores = range(os.cpu_count())
    play(cores, {core: core for core in cores})

    @sl.task
    def add(x: sl.In, y: sl.InOut):
        y += x

    rows, expected = np.ones((2, 9, 20_000), np.int64)
    with sl.Runtime(5, cuda=0, opencl=0, scheduler=scheduler):
        for k in range(200):
            add(rows[k % 9], rows[(4 * k + 1) % 9])
            expected[(4 * k + 1) % 9] += expected[k % 9]
    assert (rows == expected).all()
