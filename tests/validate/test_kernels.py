"""The memory kernels and the four modules on real devices, against NumPy."""

import numpy as np
import pytest
from device_tasks import require
from validate.helpers import results, small

from starloom.validate.engines import discovery, host_kernels
from starloom.validate.engines.kernels import MODULUS, ROW, SCALAR, Arrays, Pattern, Words

KINDS = ["cpu", "opencl", "cuda"]
UNJUDGED = "--margin", "1"  # on a busy machine, one device is at times slower than its sibling


@pytest.fixture(params=KINDS)
def engine(request, monkeypatch):
    if request.param != "cpu":
        require(request.param)
    found = discovery.find([request.param], cpu_beside_gpus=False)[-1]
    if request.param == "cpu":  # so that small arrays are split, and not at the ends of rows
        found.threads = 3
        monkeypatch.setattr(host_kernels, "_BYTES_PER_THREAD", 1000)
    with found.in_use():
        yield found


def put(engine, values):
    memory, buffer = engine.host_memory(values.nbytes), engine.allocate(values.nbytes)
    memory[:] = values.view(np.uint8)
    engine.upload(buffer, memory)
    return buffer


def get(engine, buffer, like):
    engine.download(buffer, memory := engine.host_memory(like.nbytes))
    return memory.view(like.dtype).copy()


@pytest.mark.parametrize(
    ("start", "stop", "spare"),
    [(0, 6 * ROW + 7, -1), (ROW - 1, 2 * ROW + 1, 3), (5, 6, -1), (ROW, 3 * ROW, 19)],
)
def test_a_march_writes_and_checks_exactly_its_words(engine, start, stop, spare):
    generator = np.random.default_rng(start)
    pattern, first_row = Pattern.random(generator), 70_000
    before = generator.integers(2**32, size=6 * ROW + 9, dtype=np.uint32)
    at = np.arange(len(before))
    right = (pattern.row[at % ROW] + (at // ROW + first_row) * pattern.step).astype(np.uint32)
    inside = (start <= at) & (at < stop)
    written = inside & (at % MODULUS != spare)
    words = Words(put(engine, before), start, stop, first_row)
    with engine.kernels() as kernels:
        kernels.march(words, None, pattern, spare)
        after = np.where(written, right, before)
        assert (get(engine, words.buffer, before) == after).all()
        fault = kernels.march(words, pattern, pattern.inverse)
        assert (fault.words if fault else 0) == (inside & ~written).sum()
        if fault:
            assert (fault.found, fault.expected) == (after[fault.position], right[fault.position])
        assert (get(engine, words.buffer, before) == np.where(inside, ~right, before)).all()
        assert kernels.march(words, pattern.inverse, None) is None
        assert kernels.march(words, pattern, None).words == stop - start


@pytest.mark.parametrize(
    ("dtype", "elements"), [("float32", 130_001), ("float64", 1), ("float64", 9000)]
)
def test_the_stream_kernels_agree_with_numpy(engine, dtype, elements):
    a, b, c = np.random.default_rng(0).uniform(1, 2, (3, elements)).astype(dtype)
    arrays = Arrays(dtype, elements, *(put(engine, x) for x in (a, b, c)))
    rights = {"write": SCALAR, "copy": a, "mul": SCALAR * b, "add": a + b, "triad": a + SCALAR * b}
    with engine.kernels() as kernels:
        for name in (*rights, "read", "dot"):
            kernels.streamer(name, arrays)()
            kernels.finish()
            if name in rights:
                assert (get(engine, arrays.c, c) == rights[name]).all(), name
            elif name == "read":
                sums = kernels.take_sums(name, arrays)
                assert sums.sum(dtype=sums.dtype) == a.view(sums.dtype).sum(dtype=sums.dtype)
            else:
                total = kernels.take_sums(name, arrays).sum(dtype=float)
                assert total == pytest.approx(a.astype(float) @ b, rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_each_module_passes_and_notices_an_injected_fault(conf, kind):
    if kind != "cpu":
        require(kind)
    alone = {"transfer_method": "transferbench", "transferbench_test": "alltoall", "a2a_local": 1}
    actions = [
        small("babel", test_type=2, data_init="gpu_norm_dist"),
        small("mem", exclude="6 8 9"),
        small("mem", exclude="0 2 3 4 6 8 9", mapped_memory=True),
        small("pebb", block_size="1 70001"),
        small("pbqt", **alone),
    ]
    for result in results(conf(*actions), "--device", kind, *UNJUDGED):
        assert (result["passed"], result["correct"]) == (True, True)
        assert result["tested_bytes"] or result["gbytes_per_s"] > 0
    spoiled = [action | {"error_inject": True} for action in actions]
    for result in results(conf(*spoiled), "--device", kind, status=1):
        assert (result["passed"], result["correct"]) == (False, False)
        assert not any(part["correct"] for part in result["parts"])


def test_a_checking_kernel_that_never_runs_fails_the_device(conf, monkeypatch):
    require("opencl")
    engine = discovery.find(["opencl"], cpu_beside_gpus=False)[0]
    monkeypatch.setattr(type(engine), "launcher", lambda *_: lambda: None)
    for result in results(conf(small("mem")), "--device", "opencl", status=1):
        assert "did not run the kernel" in result["reason"]


def pairs_pass(found):
    assert {(r["index"], r["peer"][-1]) for r in found} >= {(0, "1"), (1, "0")}
    assert all(r["passed"] and r["correct"] and r["gbytes_per_s"] > 0 for r in found)


def peer_actions():
    return [small("pbqt", parallel=flag, bidirectional=flag) for flag in (False, True)]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_peers(conf, kind):
    require(kind)
    if len(discovery.find([kind], cpu_beside_gpus=False)) < 2:
        pytest.skip("it needs two devices")
    pairs_pass(results(conf(*peer_actions()), "--device", kind, *UNJUDGED))


def test_the_cpu_and_a_lone_device_are_peers_through_the_host(conf):
    require("opencl")
    found = results(conf(*peer_actions()), "--device", "cpu,opencl", *UNJUDGED)
    assert all(result["passed"] and result["correct"] for result in found)
    assert {result["direct"] for result in found if result["device"] == "cpu"} == {False}
