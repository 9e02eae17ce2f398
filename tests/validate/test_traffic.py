"""babel, mem, pebb and pbqt on simulated devices, whose speed and faults are known."""

import json
import re
from itertools import count

import numpy as np
import pytest
from validate.helpers import action, report, results, small, validate

from starloom.validate import config
from starloom.validate.engines import discovery
from starloom.validate.history import History
from starloom.validate.results import Result
from starloom.validate.traffic import memory_tests
from starloom.validate.traffic.plans import MEMORY_TESTS, STREAM_KERNELS

ALL_TO_ALL = {"transfer_method": "transferbench", "transferbench_test": "alltoall"}
SLOW = 0.01  # GB/s, at which a small action takes long enough to be rated


def plan(path):
    return report(path, "--dry-run")["actions"]


def only(test):
    return " ".join(str(other) for other in range(len(MEMORY_TESTS)) if other != test)


def test_defaults_are_those_of_rvs(conf):
    babel, mem, pebb, pbqt = plan(conf(*({"module": m} for m in ("babel", "mem", "pebb", "pbqt"))))
    assert [babel[key] for key in ("elements", "dtype", "passes")] == [2**25, "float32", 100]
    assert (mem["mebibytes"], mem["tests"]) == (256, list(range(11)))
    assert pebb["block_sizes"] == pbqt["block_sizes"] == [1024 << n for n in range(20)]
    assert (pebb["out"], pebb["back"], pebb["duration_ms"], pbqt["back"]) == (1, 1, 10000, 0)


@pytest.mark.parametrize(
    ("module", "keys", "expected"),
    [
        ("babel", {"read": True, "dot": True, "mul": False}, {"kernels": ["read", "dot"]}),
        ("babel", {"test_type": 4, "copy": True}, {"kernels": ["triad"], "dtype": "float64"}),
        ("babel", {"dot": False}, {"kernels": list(STREAM_KERNELS)[:-1]}),
        (
            "mem",
            {"exclude": [0, 10], "num_iter": 7},
            {"tests": [*range(1, 10)], "stress_passes": 7},
        ),
        ("pebb", {"block_size": "8 5 4096"}, {"block_sizes": [8, 4096]}),
        ("pebb", {"b2b_block_size": 512}, {"block_sizes": [100_000], "back_to_back": False}),
        ("pebb", {"b2b_block_size": 512, "parallel": True}, {"block_sizes": [512]}),
        ("pebb", {"transfer_method": "transferbench", "block_size": "8 16"}, {"block_sizes": [8]}),
        ("pbqt", {**ALL_TO_ALL, "duration": 500}, {"parallel": True, "duration_ms": 0}),
    ],
)
def test_keys_have_the_meanings_that_rvs_gives_them(conf, module, keys, expected):
    [found] = plan(conf(small(module, **keys)))
    assert {key: found[key] for key in expected} == expected
    assert found["unknown_keys"] == []


@pytest.mark.parametrize(
    ("module", "keys", "cause"),
    [
        ("babel", {"test_type": 5}, "`test_type` must be a whole number from 1 to 4"),
        ("babel", {"array_size": 0}, "`array_size` must be"),
        ("babel", {"data_init": "ones"}, "must be one of default"),
        ("babel", dict.fromkeys(STREAM_KERNELS, False), "are all false"),
        ("babel", {"array_size": 10**14}, "PiB of host memory"),
        ("mem", {"exclude": "9 11"}, "tests from 0 to 10"),
        ("mem", {"exclude": only(None)}, "leaves no test"),
        ("mem", {"mem_blocks": 10**9}, "TiB of host memory"),
        ("pebb", {"block_size": "1024 0"}, "numbers of bytes above 0"),
        ("pebb", {"block_size": 10**14}, "TiB of host memory"),
        ("pebb", {"host_to_device": False, "device_to_host": False}, "both false"),
        ("pbqt", {**ALL_TO_ALL, "block_size": None}, "needs a `block_size`"),
        ("pbqt", {"peers": "gpu1"}, "`peers` must be `all` or"),
    ],
)
def test_bad_input_names_the_line_and_the_cause(conf, module, keys, cause):
    refusal = validate(conf(small(module, **keys)), "--device", "cpu", status=2).stderr
    assert re.search(r"node.conf, line \d+: ", refusal)
    assert cause in refusal


def test_pairs_in_parallel_must_fit_together(conf, devices, monkeypatch):
    for engine in devices(1.0, 1.0, 1.0):
        monkeypatch.setattr(engine, "free_bytes", lambda: 350_000)
    validate(conf(small("pbqt")))
    assert "of memory on cuda:" in validate(conf(small("pbqt", parallel=True)), status=2).stderr


@pytest.mark.parametrize("sustained", [False, True])
def test_babel_credits_each_kernel_with_its_own_bytes_and_calls(conf, devices, sustained):
    devices(2.0)
    [result] = results(conf(small("babel", num_iter=23, sustained=sustained)))
    assert result["gbytes_per_s"] == pytest.approx(2)
    assert [part["name"] for part in result["parts"]] == list(STREAM_KERNELS)
    for part, arrays in zip(result["parts"], (1, 1, 2, 2, 3, 3, 2), strict=True):
        assert part["calls"] == 23
        assert part["seconds"] == pytest.approx(23 * arrays * 160_000 / 2e9)
        assert [part["best_gbytes_per_s"], part["gbytes_per_s"]] == pytest.approx([2, 2])


@pytest.mark.parametrize(("sustained", "seconds"), [(False, 3), (True, 6)])
def test_a_duration_replaces_the_iterations(conf, devices, sustained, seconds):
    devices(0.005)
    action = small("babel", duration=3000, read=True, copy=True, sustained=sustained)
    [result] = results(conf(action))
    assert seconds * 0.9 < result["run_s"] - 0.4 < seconds * 1.2


@pytest.mark.parametrize(
    ("module", "keys", "moved"),
    [
        ("pebb", {}, 2),
        ("pebb", {"host_to_device": False}, 1),
        ("pbqt", {}, 1),
    ],
)
def test_copies_are_credited_for_each_size_and_direction(conf, devices, module, keys, moved):
    devices(3.0, 3.0)
    for result in results(conf(small(module, block_size="1000 8000", hot_calls=5, **keys))):
        assert result["gbytes_per_s"] == pytest.approx(3)
        assert [(part["name"], part["calls"]) for part in result["parts"]] == [
            ("1000", 5),
            ("8000", 5),
        ]
        assert result["seconds"] == pytest.approx(moved * 5 * 9000 / 3e9)


def test_links_that_take_turns_share_the_duration(conf, devices):
    devices(SLOW, SLOW, SLOW)
    found = results(conf(small("pbqt", duration=3000, b2b=True)))
    assert len({(result["device"], result["peer"]) for result in found}) == 6
    assert [result["seconds"] for result in found] == pytest.approx([0.5] * 6, rel=0.1)


OPERATIONS = {
    **{name: small("babel", num_iter=9) for name in ("write", "copy", "mul", "add", "triad")},
    **{name: small("pebb", hot_calls=9) for name in ("upload", "download")},
    "fetch": small("pbqt", hot_calls=9),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_one_bit_that_flips_in_one_call_is_found(conf, devices, operation):
    engine, calls = devices(1.0, 1.0)[1], count()

    def damage(what, memory, _):
        if what == operation and next(calls) == 5:
            memory[70_001] ^= 1

    engine.damage = damage
    [bad] = [r for r in results(conf(OPERATIONS[operation]), status=1) if not r["passed"]]
    assert (bad["peer"] or bad["device"], bad["wrong_checks"]) == ("cuda:1", 1)
    assert re.search(r"1 of \d+ words of .* are wrong; at byte 70000,", bad["reason"])
    assert operation.replace("fetch", "from cuda:0 to cuda:1") in bad["reason"]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("operation", [*OPERATIONS, "read", "dot"])
def test_a_device_that_stops_moving_data_fails(conf, devices, operation, continuous):
    engine, calls = devices(1.0, 1.0)[0], count()
    engine.drops = lambda what: what == operation and next(calls) > 3
    action = OPERATIONS.get(operation, OPERATIONS["copy"])
    keys = (
        {"sustained": continuous, operation: True} if "num_iter" in action else {"b2b": continuous}
    )
    found = results(conf(action | keys), status=1)
    assert sorted(result["correct"] for result in found) == [False, True]


@pytest.mark.parametrize("kernel", ["read", "dot"])
def test_one_bit_of_an_input_is_not_lost_in_a_sum(conf, devices, kernel):
    [engine] = devices(1.0)
    engine.damage = lambda what, _, arrays: what == kernel and arrays.a.put(400, 1 ^ arrays.a[400])
    assert kernel in results(conf(small("babel", **{kernel: True})), status=1)[0]["reason"]


def stuck_bit(value):
    def damage(_, memory, __):
        memory[4096] = memory[4096] & 0xF7 | value << 3

    return damage


def dead_address_line(_, memory, words):
    """Words whose numbers differ in bit 12 are one cell, which has the later write."""
    cells = memory.view(np.uint32).reshape(-1, 2, 4096)
    wrote_upper = getattr(words, "stop", np.inf) > 4096 and getattr(words, "start", 0) <= 4096
    cells[:, int(not wrote_upper)] = cells[:, int(wrote_upper)]


def failed_tests(path):
    [result] = results(path, status=1)
    return {MEMORY_TESTS.index(part["name"]) for part in result["parts"] if not part["correct"]}


@pytest.mark.parametrize("value", [0, 1])
def test_a_stuck_bit_fails_every_test_that_inverts_it(conf, devices, monkeypatch, value):
    monkeypatch.setattr(memory_tests, "FADE_S", 0)
    devices(1.0)[0].damage = stuck_bit(value)
    assert failed_tests(conf(small("mem", exclude=None, num_iter=2))) >= set(range(1, 11))


def test_a_dead_address_line_fails_the_tests_whose_words_differ(conf, devices):
    devices(1.0)[0].damage = dead_address_line
    assert failed_tests(conf(small("mem", exclude="6 9"))) >= {0, 1, 5, 7}


def test_memory_that_leaks_fails_only_the_fade_test(conf, devices, monkeypatch):
    [engine], seen = devices(1.0), []
    engine.damage = lambda _, memory, __: seen.append(memory)
    monkeypatch.setattr(memory_tests, "FADE_S", 0.002)
    monkeypatch.setattr(memory_tests.time, "sleep", lambda _: seen[0].put(9, 0))
    assert failed_tests(conf(small("mem", exclude="6 8"))) == {9}


def test_mem_makes_its_rounds_and_has_no_speed(conf, devices):
    devices(1.0)
    found = report(conf(small("mem", num_passes=5, num_iter=7)))
    [result] = found["actions"][0]["results"]
    assert [part["calls"] for part in result["parts"]] == [5, 1, 2, 2, 1, 16, 64, 1, 20, 7]
    assert (result["tested_bytes"], result["gbytes_per_s"]) == (1 << 20, None)
    assert found["verdict"] == "PASSED: 1 passed"


def test_mem_covers_memory_that_comes_in_pieces_and_t_limits_it(conf, devices, monkeypatch):
    [engine], sizes = devices(1.0), {}
    engine.largest_buffer = 1 << 20
    monkeypatch.setattr(engine, "free_bytes", lambda: 7 << 20)
    engine.damage = lambda _, memory, __: sizes.update({id(memory): len(memory)})
    [result] = results(
        conf(small("mem", mem_blocks=0, num_iter=10**9, num_passes=10**9)), "-t", 1e-6
    )
    assert list(sizes.values()) == [1 << 20] * 6
    assert (result["tested_bytes"], len(result["parts"])) == (6 << 20, 10)


@pytest.mark.parametrize("module", ["babel", "pebb"])
def test_a_slow_device_fails_against_siblings_history_and_a_target(conf, devices, module):
    path = conf(small(module))
    devices(SLOW, SLOW / 2, SLOW)
    assert [(r["passed"], r["judged_by"]) for r in results(path, status=1)][1] == (
        False,
        "siblings",
    )
    devices(SLOW / 2)
    assert results(path, status=1)[0]["judged_by"] == "history"
    assert results(conf(small(module, target_bandwidth=SLOW / 2)))[0]["speed"] == "met"
    assert results(conf(small(module, target_bandwidth=SLOW)), status=1)[0]["speed"] == "missed"


def test_neither_a_moment_nor_one_stall_makes_a_device_slow(conf, devices):
    devices(1.0, 0.5)
    assert {result["speed"] for result in results(conf(small("pebb")))} == {"unrated"}
    stalls = iter([False] * 30 + [True] * 6)
    devices(SLOW, lambda _: SLOW / (50 if next(stalls, False) else 1))
    usual, stalled = results(conf(small("pebb", hot_calls=20)))
    assert stalled["gbytes_per_s"] < usual["gbytes_per_s"] / 2
    assert (stalled["speed"], stalled["straggler"]) == ("met", False)


def test_a_link_is_held_to_its_other_direction_but_not_to_other_links(conf, devices):
    far, near, other = devices(SLOW / 3, SLOW, SLOW)
    found = results(conf(small("pbqt")), status=1)
    assert {(r["device"], r["peer"]) for r in found if not r["passed"]} == {
        (far.label, near.label),
        (far.label, other.label),
    }
    for engine in devices(SLOW / 3, SLOW / 3, SLOW, SLOW):
        engine.hardware = "Another GPU"
    halves = [small("pbqt", device=ids, peers=ids) for ids in ("0 1", "2 3")]
    together = small("pebb", parallel=True)
    assert all(result["passed"] for result in results(conf(*halves, together)))


def pairs(path, *flags, status=0):
    return [(r["index"], r["peer"], r["status"]) for r in results(path, *flags, status=status)]


def test_peers_are_chosen_as_in_rvs(conf, devices):
    devices(1.0, 1.0, 1.0)[2].pci_device = 7
    assert pairs(conf(small("pbqt", device=0, peers="0 1"))) == [(0, "cuda:1", "passed")]
    assert pairs(conf(small("pbqt", device=1, peer_deviceid=7))) == [(1, "cuda:2", "passed")]
    found = pairs(conf(small("pbqt", **ALL_TO_ALL, a2a_num_gpus=2, a2a_local=1)))
    assert {pair[:2] for pair in found} == {(i, f"cuda:{j}") for i in (0, 1) for j in (0, 1)}
    refusal = validate(conf(small("pbqt", peers="1 42")), status=1).stderr
    assert "no device has the id 42" in refusal


def test_a_lone_device_has_no_link_to_pass(conf, devices):
    devices(1.0)[0].largest_buffer = 4 << 20
    found = report(conf(small("pbqt")), status=1)
    assert "no peer" in found["actions"][0]["reason"]
    assert "nothing was verified" in found["verdict"]
    assert pairs("-s", "cuda-pbqt", "-t", 0.001) == [(0, "cuda:0", "passed")]


def test_devices_with_no_direct_link_copy_through_the_host(conf, devices):
    first, second = devices(1.0, 1.0)
    second.unreached.append(first)
    path = conf(small("pbqt", test_bandwidth=False))
    found = results(path)
    assert [(r["direct"], r["correct"], r["gbytes_per_s"]) for r in found] == [
        (False, True, None),
        (True, True, None),
    ]
    assert "cuda:0 to cuda:1 (through the host)" in validate(path).stdout
    statuses = [status for *_, status in pairs(conf(small("pbqt", **ALL_TO_ALL)))]
    assert statuses == ["skipped", "passed"]


def test_link_type_selects_by_what_amds_driver_says(conf, devices, tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    nodes = tmp_path / "class/kfd/kfd/topology/nodes"
    for node, links in enumerate([[], [(2, 11), (0, 2)], [(0, 11)]]):
        (nodes / str(node)).mkdir(parents=True)
        (nodes / f"{node}/gpu_id").write_text(f"{node * 100}\n")
        (nodes / f"{node}/properties").write_text(f"location_id {node << 8}\n")
        for number, (to, kind) in enumerate(links):
            (link := nodes / f"{node}/io_links/{number}").mkdir(parents=True)
            (link / "properties").write_text(f"type {kind}\nnode_to {to}\n")
    for node, engine in enumerate(devices(1.0, 1.0, 1.0), 1):
        discovery._read_ids(engine, f"0000:0{node}:00.0", [])
    found = results(conf(small("pebb", link_type=2)))
    assert [result["status"] for result in found] == ["passed", "skipped", "passed"]
    assert "its link is xGMI" in found[1]["reason"]


def test_scripts_get_rvs_lines_and_records(conf, devices, tmp_path):
    devices(2.0, 2.0)
    actions = [small(module, name=module) for module in ("babel", "pebb", "pbqt")]
    actions += [small("mem", name="mem", exclude=only(1))]
    actions += [small("babel", name="csv", copy=True, mibibytes=True, **{"o/p_csv": True})]
    output = validate(conf(*actions), "-j", path := tmp_path / "rvs.json").stdout
    for line in (
        r"\] 1 +Triad +2000.000 +2000.000 +2000.000 +2000.000\n",
        r"\] 0,Copy,3,40000,4,1907.349,",
        r"\[mem\] mem Test 2 : PASS",
        r"\[pebb\] pcie-bandwidth \[ 2/2\] \[CPU:: 0\] \[GPU:: 1 - +1 - .*\] h2d::true",
        r"\] h2d::true d2h::true 2.000 GBps duration: ",
        r"\[pbqt\] p2p-bandwidth\[ 1/2\] \[GPU:: 0 .*\] \[GPU:: 1 .*: false 2.000 GBps",
        r"\| mem +\| MEM +\| PASS",
    ):
        assert re.search(line, output), line
    records = json.loads(path.read_text())
    first = {module: records[module][module][0] for module in ("babel", "mem", "pebb", "pbqt")}
    assert {record["pass"] for record in first.values()} == {"true"}
    assert first["babel"]["results"][2]["avg_mbytes_per_sec"] == "2000.000"
    assert (first["mem"]["Test"], first["mem"]["errors"]) == ("Own address test", "0")
    assert (first["pbqt"]["dstgpu"], first["pebb"]["throughput"]) == ("1", "2.000 GBps")


def test_the_history_of_the_last_release_keeps_its_keys(conf, devices):
    [engine], [loaded] = devices(1.0), config.load(conf(action()))[0]
    key = History("host", 1, False)._key(loaded, engine, Result("cuda:0"))
    assert key == ("Simulated GPU", "validate/host/simulated 0/gst/ee139777")
