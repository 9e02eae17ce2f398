"""Reading RVS's files."""

import gzip
import json
import re
import tracemalloc

import pytest
from outside import SHARED_DATA, shared_data
from validate.helpers import action, report, validate

from starloom.validate import config, memory
from starloom.validate.plan import RVS_MODULES

REAL_FILES = sorted(path.name for path in (SHARED_DATA / "rvs").glob("*.conf")) or ["absent"]
SAMPLE = """\
# A comment
actions:
- name: burst
  device: all
  module: perf
  parallel: true
  copy_matrix: false
  target_stress: 2000.5   # GFLOP/s
  matrix_size_a: 96
  matrix_size_b: 64
  matrix_size_c: 32
  transa: 1
"""


def plan(path):
    return report(path, "--dry-run")["actions"]


@pytest.mark.parametrize("name", REAL_FILES)
def test_a_real_file_gives_its_expected_plan(name):
    expected = json.loads(shared_data("rvs", "expected.json").read_text())[name]["actions"]
    actions = plan(shared_data("rvs", name))
    assert len(actions) == len(expected)
    for found, wanted in zip(actions, expected, strict=True):
        assert {key: found[key] for key in wanted} == wanted
        exotic = wanted.get("type", "").startswith(("fp4_", "fp6_"))
        assert found["supported"] == (wanted["module"] in RVS_MODULES and not exotic)
        assert found["supported"] or found["reason"]


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1 comment": lambda text: ("# 90 °C\n" + text).encode("latin-1"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "quoted numbers": lambda text: re.sub(r": ([\d.]+)(?= *[\n#])", r': "\1"', text).encode(),
    "True": lambda text: text.replace(": true", ": True").replace(": false", ": FALSE").encode(),
    "document markers": lambda text: f"---\n{text}\n---\n".encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("source", ["sample", "real"])
def test_a_file_as_people_save_it_gives_the_same_plan(tmp_path, form, source):
    paths = [shared_data("rvs", name) for name in REAL_FILES] if source == "real" else []
    for text in [path.read_text() for path in paths] or [SAMPLE]:
        path = tmp_path / "x.conf"
        path.write_text(text)
        clean = [a.as_dict() for a in config.load(path)[0]]
        path.write_bytes(SAVED_AS[form](text))
        assert [a.as_dict() for a in config.load(path)[0]] == clean


def test_defaults_are_those_of_rvs(conf):
    bare = [{"module": module, "target_stress": 100} for module in ("perf", "gst")]
    perf, gst, iet = config.load(conf(*bare, {"module": "iet", "target_power": 100}))[0]
    assert [a.threshold for a in (perf, gst, iet)] == [100, 95, 100]
    assert [a.hot_calls for a in (perf, gst, iet)] == [0, 1, 1]
    assert (gst.duration_ms, iet.duration_ms, gst.wait_ms, gst.copy_matrix) == (0, 10000, 500, True)
    gemm = gst.gemm
    assert (gemm.m, gemm.input, gemm.transa, gemm.transb, gemm.beta) == (5760, "float32", 0, 1, 1)


def test_leading_dimensions_are_raised_to_their_minimum(conf):
    sizes = {"matrix_size_a": 30, "matrix_size_b": 20, "matrix_size_c": 10}
    plain, turned = plan(conf(action(**sizes, transb=0), action(**sizes, transa=1, lda=5, ldd=33)))
    assert [plain[key] for key in ("lda", "ldb", "ldc")] == [30, 10, 30]
    assert [turned[key] for key in ("lda", "ldb", "ldc")] == [10, 20, 33]


def test_anchors_and_merges_are_followed(tmp_path):
    path = tmp_path / "x.conf"
    path.write_text(
        "actions:\n- &first {module: gst, target_stress: 1e3, matrix_size: 8}\n"
        "- <<: *first\n  matrix_size_b: 16\n"
    )
    assert [(a["m"], a["n"], a["target"]) for a in plan(path)] == [(8, 8, 1000), (8, 16, 1000)]


def test_an_unknown_key_warns_with_the_nearest(conf):
    result = validate(conf(action(hotcalls=10)), "--dry-run")
    assert re.search(r"node.conf, line 11: .*'hotcalls'.*'hot_calls'", result.stderr)


def bomb():
    levels = [f"l{i}: &l{i} [{', '.join([f'*l{i - 1}'] * 9)}]" for i in range(1, 12)]
    return "\n".join(["l0: &l0 [x]", *levels, SAMPLE])


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (SAMPLE.replace("96", "-96"), 9, "`matrix_size_a` must not be negative"),
        (SAMPLE.replace("96", "0"), 9, "`matrix_size_a` must be a whole number from 1"),
        (SAMPLE.replace("96", "9.6"), 9, "whole number"),
        (SAMPLE.replace("96", "9" * 400), 9, "finite"),
        (SAMPLE.replace("96", "[1, 2]"), 9, "single value"),
        (SAMPLE.replace("2000.5", "-1"), 8, "`target_stress` must not be negative"),
        (SAMPLE.replace("2000.5", ".nan"), 8, "must be a number"),
        (SAMPLE.replace("2000.5", "nan"), 8, "finite"),
        (SAMPLE.replace("2000.5", ""), 8, "`target_stress` has no value"),
        (SAMPLE.replace("target_stress", "target_stres"), 3, "needs `target_stress`; it has"),
        (SAMPLE.replace("perf", "iet"), 3, "needs `target_power`"),
        (SAMPLE.replace("  module: perf\n", ""), 3, "no `module`"),
        (SAMPLE.replace("true", "maybe"), 6, "true or false"),
        (SAMPLE.replace("all", "gpu0"), 4, "`all` or a list of numbers"),
        (SAMPLE + "  tolerance: 5\n", 13, "fraction"),
        (SAMPLE + "  alpha: 0\n", 13, "`alpha` must have a magnitude"),
        (SAMPLE + "  transa: 0\n", 13, "given twice"),
        (SAMPLE + "  ops_type: dgemm\n  data_type: fp16_r\n", 3, "different types"),
        (SAMPLE + "- just text\n", 13, "key: value"),
        (SAMPLE + "---\n" + SAMPLE, 15, "second YAML document"),
        (SAMPLE.replace("  parallel", "     parallel"), 6, "broken YAML"),
        (SAMPLE.replace("all", "*nowhere"), 4, "broken YAML"),
        (SAMPLE.replace("all", "a\0l"), 4, "not a YAML text file"),
        (bomb(), 7, "aliases expand to more than"),
        ("actions: &a [*a]", 1, "aliases expand to more than"),
        ("actions: " + "[" * 100, 1, "nested more than"),
        ("actions: []", 1, "one or more"),
        ("- gst", 1, "needs a list of `actions`"),
        ("# nothing\n", 1, "empty"),
    ],
    ids=lambda value: str(value)[:30] if "\n" not in str(value) else "",
)
def test_bad_input_names_the_file_the_line_and_the_cause(tmp_path, text, line, cause):
    path = tmp_path / "bad.conf"
    path.write_text(text)
    result = validate(path, "--json", status=2)
    assert result.stdout == ""
    assert f"bad.conf, line {line}: " in result.stderr
    assert cause in result.stderr


def test_a_file_that_cannot_be_read_is_bad_input(tmp_path):
    (huge := tmp_path / "huge.gz").write_bytes(gzip.compress(b"#" * (8 << 20)))
    (cut := tmp_path / "cut.gz").write_bytes(gzip.compress(SAMPLE.encode())[:40])
    causes = {tmp_path / "no": "No such file", tmp_path: "directory", huge: "1 MiB", cut: "ended"}
    for path, cause in causes.items():
        assert cause in validate(path, status=2).stderr


@pytest.mark.parametrize(
    "keys",
    [
        {"matrix_size_a": 2_000_000, "matrix_size_b": 2_000_000},
        {"gemm_mode": "strided_batched", "batch_size": 2**31 - 1},
        {"lda": 2**31 - 1, "matrix_size_c": 100_000},
    ],
)
def test_matrices_that_do_not_fit_are_refused_before_anything_runs(conf, keys):
    path = conf(action(name="small"), action(name="large", **keys))
    validate(path, "--dry-run", "--device", "cpu")  # loads the libraries
    tracemalloc.start()
    result = validate(path, "--device", "cpu", status=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert re.search(r"line 11: the action 'large' needs .*iB of host memory", result.stderr)
    assert result.stdout == ""
    assert peak < 16 << 20


def test_a_dry_run_warns_of_matrices_that_do_not_fit(conf):
    path = conf(action(matrix_size_a=2_000_000, matrix_size_b=2_000_000))
    [warning] = report(path, "--dry-run", "--device", "cpu")["warnings"]
    assert "of host memory" in warning


def test_a_device_refuses_what_its_own_memory_cannot_hold(conf, devices, monkeypatch):
    [engine] = devices(1.0)
    monkeypatch.setattr(engine, "free_bytes", lambda: 100_000)
    assert "of memory on cuda:0" in validate(conf(action()), status=2).stderr


def test_a_memory_limit_of_the_container_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    (tmp_path / "fs/cgroup/memory").mkdir(parents=True)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / "fs/cgroup" / name).write_text("1000000\n")
    assert memory.available_bytes() < 1_000_000
