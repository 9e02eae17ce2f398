"""The real CUPTI library and headers, with no GPU."""

import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

import outside
import pytest
from support import CHILD_ENVIRONMENT, run_python
from typer.testing import CliRunner

from starloom import counters
from starloom.cli import app
from starloom.counters.cupti import library, structs

ONE_PASS = [
    "gpu__time_duration.sum",
    "sm__cycles_elapsed.avg",
    "sm__cycles_active.avg",
    "sm__inst_executed.sum",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "lts__t_bytes.sum",
]
FFMA = "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"


@pytest.fixture
def h100(cupti):
    return counters.Catalogue("gh100")


def test_listing(h100):
    kinds = [metric.kind for metric in h100.describe()]
    assert [kinds.count(kind) for kind in ("counter", "ratio", "throughput")] == [3389, 205, 56]
    assert len(counters.Catalogue("GH100", sampling=True).names) == 611 + 605 + 63
    (metric,) = h100.describe(["dram__bytes_read.sum"])
    assert (metric.unit, metric.description) == ("byte", "# of bytes read from DRAM")


def test_names_resolve(h100):
    assert h100.resolve("dram__bytes_read.sum.per_second") == ("dram__bytes_read.sum.per_second",)
    assert [n[-3:] for n in h100.resolve("dram__bytes_read")] == ["sum", "avg", "min", "max"]
    assert h100.resolve("lts__t_sector_hit_rate") == ("lts__t_sector_hit_rate.pct",)
    assert h100.resolve("CTC.TriageCompute.ctc__rx_bytes")[0].endswith("rx_bytes.sum")
    assert h100.is_amount("dram__bytes_read.sum")
    assert not h100.is_amount("dram__bytes_read.sum.per_second")


@pytest.mark.parametrize(
    "typo", ["dram__byte_read.sum", "dram__bytes_read.summ", "DRAM__bytes_read.sum"]
)
def test_a_near_miss_gets_a_suggestion(h100, typo):
    with pytest.raises(ValueError, match=r"Did you mean 'dram__bytes_read\.sum'"):
        h100.resolve(typo)


def test_an_unknown_chip(cupti):
    with pytest.raises(ValueError, match="Did you mean 'GH100'"):
        counters.Catalogue("H100")


def test_each_set_fits_one_pass(h100):
    assert h100.plan(ONE_PASS).sets == [tuple(ONE_PASS)]
    slow = ["lts__t_sector_hit_rate.pct", "sm__throughput.avg.pct_of_peak_sustained_elapsed"]
    plan = h100.plan([*ONE_PASS, FFMA, *slow, FFMA])
    assert sorted(name for names in plan.sets for name in names) == sorted([*ONE_PASS, FFMA])
    assert [h100.passes(names) for names in plan.sets] == [1, 1]
    assert [plan.refused[name].why.split()[3] for name in slow] == ["2", "8"]


def test_sampling_has_its_own_metrics(cupti):
    with pytest.raises(ValueError, match="no GH100 sampling metric"):
        counters.Catalogue("GH100", sampling=True).plan([FFMA])


def test_the_command_plans_passes(cupti):
    names = ",".join([*ONE_PASS, FFMA])
    done = CliRunner().invoke(app, ["counters", "list", "--chip", "GH100", "-e", names, "--json"])
    assert len(json.loads(done.stdout)["sets"]) == 2


@pytest.fixture
def releases(cupti):
    """The folder of each CUPTI at hand. `.ci/check-cuda` puts more in STARLOOM_TEST_CUPTIS."""
    more = os.environ.get("STARLOOM_TEST_CUPTIS")
    others = sorted(Path(more).rglob("libcupti.so.*")) if more else []
    assert others or not more
    paths = [library._path_of(cupti.library), *others]
    return {version_of(path.parents[1]): path for path in paths}


def version_of(folder):
    if not (header := folder / "include" / "cupti_version.h").exists():
        outside.missing("CUPTI's headers")
    return int(re.search(r"define CUPTI_API_VERSION (\d+)", header.read_text())[1])


@pytest.mark.thorough
def test_structures_and_constants_match_the_headers(releases, tmp_path):
    with_cuda_h = next(iter(releases.values())).parents[1] / "include"
    if not (with_cuda_h / "cuda.h").exists():
        outside.missing("cuda.h")
    for version, path in releases.items():
        assert any(version in known for known in library.KNOWN_VERSIONS)
        own = path.parents[1] / "include"
        (source := tmp_path / "layout.cpp").write_text(layout_assertions(version, own))
        compiler = [outside.program("c++"), "-std=c++17", "-fsyntax-only"]
        subprocess.run([*compiler, f"-I{own}", f"-I{with_cuda_h}", source], check=True)


def layout_assertions(version, include):
    headers = ("profiler_host", "profiler_target", "range_profiler", "pmsampling", "target")
    lines = [f"#include <cupti_{name}.h>" for name in headers]
    lines.append("template <class T> T argument(CUptiResult (*)(T*));")
    lines += [f"using {f} = decltype(argument(cupti{f}));" for f in structs.FIELDS]
    functions = list(structs.FIELDS)
    # Only for its subscriber: the header itself needs the CUDA compiler's own includes.
    callbacks = (include / "cupti_callbacks.h").read_text()
    if (end := callbacks.find("} CUpti_SubscriberParams;")) > 0:
        lines.append(
            callbacks[callbacks.rindex("typedef struct", 0, end) : end] + "} Subscribe_v2;"
        )
        functions.append("Subscribe_v2")
    for function in functions:
        made, size = structs.structure(function, version)
        relation = "==" if version < 130100 else ">="
        lines.append(f"static_assert(sizeof({function}) {relation} {ctypes.sizeof(made)});")
        for name, _ in made._fields_:
            field = getattr(made, name)
            lines.append(f"static_assert(offsetof({function}, {name}) == {field.offset});")
            lines.append(f"static_assert(sizeof({function}::{name}) == {field.size});")
        lines.append(f"static_assert(CUPTI_PROFILER_STRUCT_SIZE({function}, {name}) == {size});")
    constants = structs.CONSTANTS | {"CU_DEVICE_ATTRIBUTE_CLOCK_RATE": 13}
    if version >= structs.SAYS_SCOPE:
        constants["CUPTI_METRIC_COLLECTION_SCOPE_CONTEXT"] = structs.CONTEXT_SCOPE
    lines += [f"static_assert({name} == {value});" for name, value in constants.items()]
    return "\n".join(lines)


@pytest.mark.thorough
def test_each_release_knows_which_metrics_are_device_wide(releases):
    """From 13.1 on the answers are CUPTI's own, so they check our list for the older ones."""
    wide = ["pcie__read_bytes", "nvltx__bytes", "CTC.TriageCompute.ctc__rx_bytes"]
    for path in (path for version, path in releases.items() if version < 130200):
        run_python(f"""
            os.environ["STARLOOM_CUPTI"] = {str(path)!r}
            h100 = sl.counters.Catalogue("GH100")
            assert all(h100.is_device_wide(name + ".sum") for name in {wide})
            assert not any(map(h100.is_device_wide, {ONE_PASS}))
            assert h100.passes({ONE_PASS}) == 1
        """)


LAYOUTS = {
    "pip": ("sys.path.append(root)", "nvidia/cu13/lib"),
    "conda": ("sys.prefix = root", "lib"),
    "toolkit": ("os.environ['CUDA_HOME'] = root", "extras/CUPTI/lib64"),
    "toolkit packages": ("os.environ['CUDA_HOME'] = root", "targets/x86_64-linux/lib"),
    "named": ("os.environ['STARLOOM_CUPTI'] = root + '/any/libcupti.so.13'", "any"),
    "loaded by PyTorch": ("import ctypes; ctypes.CDLL(root + '/any/libcupti.so.13')", "any"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cupti_gets_its_own_siblings(cupti, tmp_path, monkeypatch, layout):
    point_to_it, place = LAYOUTS[layout]
    (folder := tmp_path / place).mkdir(parents=True)
    for name in ("libcupti.so.13", "libnvperf_host.so"):
        (folder / name).symlink_to(library._path_of(cupti.library).with_name(name))
    # Left to itself, the loader would find this one.
    (decoys := tmp_path / "decoys").mkdir()
    compiler = [outside.program("cc"), "-shared", "-xc", "/dev/null"]
    subprocess.run([*compiler, "-o", decoys / "libnvperf_host.so"], check=True)
    monkeypatch.setitem(CHILD_ENVIRONMENT, "LD_LIBRARY_PATH", str(decoys))
    run_python(f"""
        from starloom.counters.cupti import catalogue, library
        root, sys.path = {str(tmp_path)!r}, [p for p in sys.path if "-packages" not in p]
        {point_to_it}
        assert library._path_of(library.cupti().library).is_relative_to(root)
        assert catalogue.Catalogue("GH100").passes(["dram__bytes_read.sum"]) == 1
    """)


def test_a_missing_sibling_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_SIBLINGS", ("libnvperf_absent.so",))
    with pytest.raises(counters.CounterError, match=r"needs libnvperf_absent\.so beside it"):
        library._load_siblings(tmp_path / "libcupti.so.13")


def library_of_version(number):
    class Library:
        def cuptiGetVersion(self, version):
            version._obj.value = number

        def __getattr__(self, name):
            return lambda *_: pytest.fail(f"{name} must not be called")

    return Library()


@pytest.mark.parametrize("version", [24, 130600, 140000])
def test_an_unknown_version_is_refused_before_any_call(version):
    with pytest.raises(counters.CounterError, match=f"API version is {version}.*pip install"):
        library.Cupti(library_of_version(version))


def test_a_version_that_crashes_without_a_driver_is_not_called(monkeypatch):
    def no_driver():
        raise counters.CounterError("there is no NVIDIA driver")

    monkeypatch.setattr(library, "driver", no_driver)
    with pytest.raises(counters.CounterError, match="even to list metrics"):
        library.Cupti(library_of_version(130200))


@pytest.mark.parametrize(("path", "why"), [("/no/such.so", "not load"), ("libm.so.6", "version")])
def test_a_wrong_library(monkeypatch, path, why):
    monkeypatch.setenv("STARLOOM_CUPTI", path)
    with pytest.raises(counters.CounterError, match=why):
        counters.Catalogue("GH100")
