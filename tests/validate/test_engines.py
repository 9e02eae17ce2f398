"""Each engine on its real device. With no GPU, `.ci/check-cuda` plays both vendors' GPUs."""

import random
import re
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from device_tasks import require
from validate.helpers import UNTHREADED, action, report, results
from validate.products import TYPES, random_gemm

from starloom.validate.engines import blaslt, discovery
from starloom.validate.errors import Unsupported
from starloom.validate.gemm import Gemm
from starloom.validate.loads import CopyLoad, GemmLoad

KINDS = ["cpu", "opencl", "cuda"]


def engine_of(kind):
    if kind != "cpu":
        require(kind)
    return discovery.find([kind], cpu_beside_gpus=False)[-1]


def check_product(engine, gemm):
    with engine.in_use(), ExitStack() as owned:
        load = GemmLoad(engine, engine.adapt(gemm), 0, owned)
        load.run(3)
        load.reset()
        assert load.check(0).wrong, "the check must need the call"
        load.run(1)
        assert load.check(0).wrong is None, gemm
        assert load.check(1).wrong


@pytest.mark.parametrize("name", ["fp64", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
def test_products_are_right_in_any_layout(kind, name):
    engine = engine_of(kind)
    for seed in range(12):
        gemm = random_gemm(random.Random(seed), *TYPES[name])
        check_product(engine, replace(gemm, rotating_bytes=seed % 2 * 3 * gemm.layouts[0].nbytes))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["fp16", "int8"])
def test_the_opencl_kernel_has_narrow_types(name, monkeypatch):
    engine = engine_of("opencl")
    monkeypatch.setattr(engine, "extensions", lambda: [])
    with pytest.raises(Unsupported, match="lacks cl_khr"):
        engine.adapt(Gemm(8, 8, 8, *TYPES[name]))
    monkeypatch.setattr(engine, "extensions", lambda: ["cl_khr_fp16", "cl_khr_integer_dot_product"])
    for seed in range(8):
        check_product(engine, random_gemm(random.Random(seed), *TYPES[name]))


@pytest.mark.parametrize("name", [name for name in TYPES if name not in ("fp64", "fp32")])
def test_narrow_types_are_right_on_cuda(name):
    engine, ran = engine_of("cuda"), 0
    for seed in range(8):
        gemm = random_gemm(random.Random(seed), *TYPES[name], unit=16)
        if seed < 2:  # what every library has
            gemm = replace(gemm, transa=True, transb=False, alpha=1.0, beta=0.0, batch=1)
        try:
            check_product(engine, gemm)
            ran += 1
        except Unsupported as why:
            if seed < 2 and "doubles.fake_blaslt" not in sys.modules:
                pytest.skip(str(why))
    assert ran >= 2
    assert not getattr(sys.modules.get("doubles.fake_blaslt"), "alive", None), "descriptors leak"


@pytest.mark.needs_driver
@pytest.mark.parametrize("init", ["default", "trig", "rand"])
@pytest.mark.parametrize("name", TYPES)
def test_the_tolerance_covers_long_sums_on_cuda(name, init):
    gemm = Gemm(512, 512, 8192, *TYPES[name], transa=True, transb=False, beta=0.0, init=init)
    try:
        check_product(engine_of("cuda"), gemm)
    except Unsupported as why:
        pytest.skip(str(why))


@pytest.mark.needs_driver
def test_the_default_suite_passes_on_cuda():
    require("cuda")
    found = report("--device", "cuda")
    assert {"cuda-fp32", "cuda-fp16", "cuda-upload"} <= {a["name"] for a in found["actions"]}


@pytest.mark.parametrize("way", ["memory", "upload", "download"])
@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_checked(kind, way):
    engine = engine_of(kind)
    with engine.in_use():
        load = CopyLoad(engine, way, 9 << 20)
        load.run(2)
        load.reset()
        assert load.check(0).wrong, "the check must need the call"
        load.run(1)
        assert load.check(0).wrong is None
        assert load.check(1).wrong.startswith("1 of")


@pytest.mark.parametrize("module", ["perf", "gst"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("short_warm_up")
def test_a_real_run_passes_a_low_target_and_fails_an_impossible_one(conf, kind, module):
    engine_of(kind)
    low, high = (action(module, target_stress=t, duration=15, **UNTHREADED) for t in (1e-6, 1e12))
    found = report(conf(low, high), "--device", kind, "-p", status=1)
    assert found["passed"] is False
    for entry, passed in zip(found["actions"], (True, False), strict=True):
        assert {(r["passed"], r["correct"]) for r in entry["results"]} == {(passed, True)}
        assert all(r["gflops"] > 0 and r["device"].startswith(kind) for r in entry["results"])


def test_a_type_that_the_library_refuses_is_skipped_on_cuda(conf):
    require("cuda")
    if engine_of("cuda")._vendor is blaslt.AMD:
        pytest.skip("these are cuBLASLt's limits")
    shape = {f"matrix_size_{x}": 64 for x in "abc"} | {"transa": 1, "transb": 0}
    refused = [action(data_type="fp8_r", **shape), action(data_type="fp8_e5m2_r", beta=0, **shape)]
    assert {r["status"] for r in results(conf(*refused), "--device", "cuda", status=1)} == {
        "skipped"
    }


def test_a_gpu_gets_the_id_that_amds_driver_gives_it(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    for node, (gpu_id, location) in enumerate([(0, 0), (42583, 0x0500), (27226, 0x1500)]):
        (folder := tmp_path / f"class/kfd/kfd/topology/nodes/{node}").mkdir(parents=True)
        (folder / "gpu_id").write_text(f"{gpu_id}\n")
        (folder / "properties").write_text(f"simd_count 4\nlocation_id {location}\ndomain 0\n")
    (folder := tmp_path / "bus/pci/devices/0000:15:00.0").mkdir(parents=True)
    (folder / "device").write_text("0x74a1\n")
    engine = engine_of("cpu")
    discovery._read_ids(engine, "0000:15:00.0", [])
    assert (engine.gpu_id, engine.pci_device) == (27226, 0x74A1)


@pytest.fixture
def cublas_headers():
    """Of the real library, which loads without a GPU. It is too large to require."""
    try:
        blaslt.library(blaslt.NVIDIA)
        folder = Path(blaslt._open(blaslt.NVIDIA)._name).resolve().parents[1] / "include"
        text = (folder / "cublasLt.h").read_text() + (folder / "cublas_api.h").read_text()
    except (Unsupported, OSError) as why:
        pytest.skip(f"no cuBLAS with its headers: {why}")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


@pytest.mark.needs_driver
def test_constants_and_signatures_are_those_of_the_real_cublas(cublas_headers):
    def values(prefix, *names):
        return tuple(int(re.search(rf"{prefix}{x} = (\d+)", cublas_headers)[1]) for x in names)

    vendor = blaslt.NVIDIA
    assert vendor.operations == values("CUBLAS_OP_", "N", "T")
    computes = values("CUBLAS_COMPUTE_", "16F", "32F", "64F", "32I", "32F_FAST_TF32")
    assert tuple(vendor.compute_types.values()) == computes
    assert vendor.transpose_attributes == values("MATMUL_DESC_TRANS", "A", "B")
    assert vendor.batch_attributes == values("LAYOUT_", "BATCH_COUNT", "STRIDED_BATCH_OFFSET")
    assert vendor.not_supported == values("STATUS_", "NOT_SUPPORTED", "ARCH_MISMATCH")
    assert values("PREF_MAX_", "WORKSPACE_BYTES") == (blaslt.MAX_WORKSPACE_ATTRIBUTE,)
    for name, types in blaslt.SIGNATURES.items():
        declared = re.search(rf"CUBLASWINAPI\s+cublasLt{name}\((.*?)\);", cublas_headers, re.DOTALL)
        assert len(declared[1].split(",")) == len(types), name

    from cupy_backends.cuda.libs import cublas

    order = "handle transa transb m n k alpha A lda strideA B ldb strideB beta C ldc strideC"
    for name in ("sgemmStridedBatched", "dgemmStridedBatched"):
        parameters = re.findall(r"(\w+)[,)]", getattr(cublas, name).__doc__)
        assert parameters == [*order.split(), "batchCount"]


@pytest.mark.needs_driver
@pytest.mark.parametrize("name", TYPES)
def test_the_real_cublas_accepts_our_descriptors(cublas_headers, name):
    matmul = blaslt.Matmul(blaslt.NVIDIA, Gemm(64, 32, 16, *TYPES[name], batch=3), None)
    matmul.describe()
    with pytest.raises(RuntimeError, match="status 7"):  # it does check what it is given
        matmul._set("MatmulDesc", matmul._operation, 3, blaslt.c_int64(1))
    matmul.__exit__()
