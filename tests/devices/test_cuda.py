"""The CUDA back end, beyond tests/memory. With no GPU, `.ci/check-cuda` runs it on played ones."""

import json
import os
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest
from device_tasks import bump, counting, require, runtime_with
from outside import module

import starloom as sl
from starloom.devices import discovery


@pytest.mark.thorough
@pytest.mark.parametrize("real", ["float", "double"])
def test_our_kernel_compiles_with_nvrtc(real):
    module("cupy")
    from cupy_backends.cuda.libs import nvrtc

    source = files("starloom.linalg").joinpath("finish_factor.cu").read_text()
    program = nvrtc.createProgram(source, "finish_factor.cu", [], [])
    try:
        nvrtc.addNameExpression(program, f"finish_factor<{real}>")
        nvrtc.compileProgram(program, ["--gpu-architecture=sm_90"])
        assert nvrtc.getProgramLog(program) == ""
        name = nvrtc.getLoweredName(program, f"finish_factor<{real}>")
        assert name.encode() in nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)


def info(**environment):
    command = [sys.executable, "-m", "starloom", "info", "--json"]
    return json.loads(subprocess.check_output(command, env={**os.environ, **environment}))


def test_hidden_gpus_are_missing_with_the_cause():
    require("cuda")
    [missing] = [m for m in info(CUDA_VISIBLE_DEVICES="")["missing"] if m["what"] == "cuda"]
    assert "CUDA_VISIBLE_DEVICES" in missing["remedy"]


def test_a_gpu_can_be_chosen_by_uuid():
    require("cuda")
    wanted = discovery.find("cuda")[-1].details["uuid"]
    for prefix in ("GPU-", "MIG-"):
        devices = info(CUDA_VISIBLE_DEVICES=prefix + wanted)["devices"]
        if found := [device["uuid"] for device in devices if device["kind"] == "cuda"]:
            break
    assert found == [wanted]


@pytest.mark.parametrize("dtype", ["g", "G", "S3", "U3", "M8[s]", "m8[s]"])
def test_the_types_that_we_refuse_are_those_that_cupy_lacks(dtype):
    require("cuda")
    import cupy

    assert np.dtype(dtype).char in discovery.find("cuda")[0].refused_dtypes
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cupy.empty(2, dtype)


def test_a_strided_cupy_view_is_updated_where_it_lives():
    require("cuda")
    import cupy

    matrix, expected = cupy.asarray(counting(6, 6)), counting(6, 6)
    with runtime_with("cuda") as rt:
        bump(matrix[1:4, ::2])
        bump(matrix.T[2:])
    expected[1:4, ::2] += 1
    expected.T[2:] += 1
    assert np.array_equal(matrix.get(), expected)
    assert rt.stats().bytes_moved == 0


@pytest.mark.needs_driver
def test_a_tensor_is_used_in_place_after_its_producers_stream():
    require("cuda")
    torch = pytest.importorskip("torch")

    @sl.task(on="cuda")
    def double(x: sl.InOut):
        x *= 2

    with runtime_with("cuda") as rt, torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 26, device="cuda")
        for _ in range(200):
            tensor += 1
        double(tensor)
        rt.wait(tensor)
        assert bool((tensor == 400).all())
    assert rt.stats().bytes_moved == 0
