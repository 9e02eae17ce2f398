import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from in_process import invoke
from outside import program, shared_data

from starloom.cli import app
from starloom.models import Footprint, Key, Link, Store, Summary, cpu_hardware
from starloom.models.series import file_series
from starloom.models.starpu.model_file import read_model

SAMPLE = Path(__file__).parent / "samples" / "axpy.box"
CPU = Key("gemm", "blas", "c0de", cpu_hardware(), "cpu")
GPU = Key("gemm", "cublas", "beef", "Some GPU (cuda)", "cuda")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def models(*arguments, status=0):
    return invoke(app, "models", *arguments, status=status)


def report(*arguments, status=0):
    return json.loads(models(*arguments, "--json", status=status).stdout)


def rows(*arguments):
    names = ("device", "size_bytes", "mean_s", "std_s", "samples")
    return [
        tuple(round(entry[name], 12) if name.endswith("_s") else entry[name] for name in names)
        for entry in report("show", *arguments)["entries"]
    ]


def tiles(n, dtype="<f4"):
    return Footprint((((n, n), dtype),) * 3)


def learn(key=CPU, footprint=None, mean=0.08, count=16):
    Store().add([(key, footprint or tiles(960), Summary(count, mean, count * 1e-6), False)])


SAMPLE_ROWS = [
    ("cpu", 4096, 10e-6, 1e-6, 20),
    ("cpu", 8192, 20e-6, 2e-6, 30),
    ("cuda0", 4096, 5e-6, 0.5e-6, 10),
]


@pytest.mark.parametrize("command", ["list", "show", "plot", "import", "export", "reset"])
def test_help_has_an_example(command):
    assert f"Example: starloom models {command}" in models(command, "--help").stdout


def test_list():
    assert "No models yet" in models("list", status=1).stdout
    learn()
    Store().set_link("host", "gpu", Link(1e-5, 2e9))
    found = report("list")
    assert [(m["name"], m["device"], m["samples"]) for m in found["models"]] == [
        ("gemm", "cpu", 16)
    ]
    assert found["links"] == [{"from": "host", "to": "gpu", "latency_s": 1e-5, "bytes_per_s": 2e9}]
    assert "2 GB/s" in models("list").stdout


def test_show_a_stored_model():
    learn()
    learn(GPU, mean=0.003)
    assert rows("gemm") == [("cpu", 11059200, 0.08, 1e-3, 16), ("cuda", 11059200, 0.003, 1e-3, 16)]
    assert len(rows("gemm", "--hardware", "some gpu")) == 1
    assert "80 ms  1 ms       16  float32[960,960], " in models("show", "gemm").stdout


def test_a_task_wins_over_a_file_unless_that_is_written_as_a_path():
    shutil.copy(SAMPLE, "gemm")
    assert rows("gemm") == SAMPLE_ROWS
    learn()
    assert (len(rows("gemm")), rows("./gemm")) == (1, SAMPLE_ROWS)


def test_show_and_import_match_every_real_file():
    for answers in shared_data("starpu", "perfmodels").glob("*/expected.json"):
        for name, expected in json.loads(answers.read_text()).items():
            path = answers.with_name(name)
            if expected.get("malformed"):
                for command in ("show", "import"):
                    assert ", line " in models(command, path, status=2).stderr
                continue
            entries = [e for a in expected["archs"] for i in a["impls"] for e in i["entries"]]
            wanted = [
                (e["size"], round(e["mean"] / 1e6, 12), round(e["dev"] / 1e6, 12), e["n"])
                for e in entries
            ]
            if not (entries or any(one.regressions for one in file_series(path, "time")[0])):
                assert report("show", path, status=1)["entries"] == []
                continue
            found = [row[1:] for row in rows(path)]
            assert found == [pytest.approx(row, abs=2e-12) for row in wanted], path
            usable = any(row[-1] for row in found) or any(
                fit["form"] != "terms" for fit in report("show", path)["regressions"]
            )
            task = str(path.relative_to(answers.parent.parent))
            models("import", path, "--name", task, status=0 if usable else 1)
            if sampled := sorted(row for row in found if row[-1]):
                stored = sorted(row[1:] for row in rows(path.relative_to(answers.parent.parent)))
                assert stored == [pytest.approx(row, abs=2e-12) for row in sampled], path


def test_show_gives_a_files_regressions():
    path = shared_data("starpu", "perfmodels", "run-1.4.12", "loops_multiple.node0")
    (fit,) = report("show", path)["regressions"]
    assert fit["terms"] == ["intercept", "M^2*N", "N*K"]
    assert fit["coefficients"] == pytest.approx([4.021943e-5, 1.049451e-7, 7.512014e-7])
    assert "no samples" in report("import", path, status=1)["notes"][0]


def test_importing_twice_counts_once():
    for source in (SAMPLE, SAMPLE):
        assert report("import", source)["entries"] == 3
    assert rows("axpy") == SAMPLE_ROWS


def test_one_bad_file_imports_nothing():
    Path("folder").mkdir()
    shutil.copy(SAMPLE, "folder")
    Path("folder/bad.box").write_text("45\n1\n")
    assert "bad.box, line 2" in models("import", "folder", status=2).stderr
    assert Store().models() == []


def test_a_local_import_answers_until_a_run_has_measured():
    key, vector = Key("mine", "body", "c0de", cpu_hardware(), "cpu"), Footprint((((512,), "<f8"),))
    models("import", SAMPLE, "--name", "mine")
    assert Store().load(key).predict(vector) is None
    models("import", SAMPLE, "--name", "mine", "--local")
    model = Store().load(key)
    assert (model.entries, model.predict(vector).source) == ({}, "imported")
    assert model.predict(vector).mean == pytest.approx(10e-6)
    learn(key, vector, 0.5)
    assert Store().load(key).predict(vector).mean == 0.5


def test_energy_is_not_scaled():
    models("import", SAMPLE, "--energy")
    assert report("show", "axpy", "--energy")["entries"][0]["mean_j"] == 10
    assert "It has energy on box" in models("show", "axpy", status=2).stderr
    models("export", "axpy", "--energy", "-o", "out")
    assert report("show", "out", "--energy")["entries"][0]["mean_j"] == 10


def test_import_then_export_keeps_devices_and_footprints():
    models("import", SAMPLE)
    models("export", "axpy", "-o", "again")
    for name in ("device", "footprint"):
        before, after = ([e[name] for e in report("show", p)["entries"]] for p in (SAMPLE, "again"))
        assert before == after
    assert rows("again") == SAMPLE_ROWS


def test_export_takes_the_newest_code_and_says_what_it_left_out():
    learn(Key(**{**vars(CPU), "code": "old"}), mean=9.0)
    learn()
    learn(footprint=tiles(960, "<f8"), count=3)
    learn(footprint=tiles(0), mean=0.0, count=3)
    learn(Key(**{**vars(CPU), "hardware": "Other CPU"}), mean=7.0)
    notes = " ".join(report("export", "gemm", "-o", "out")["notes"])
    assert rows("out") == [("cpu", 0, 0, 1e-3, 3), ("cpu", 11059200, 0.08, 1e-3, 16)]
    assert read_model(Path("out")).version == 45
    for words in ("Other CPU", "share a StarPU footprint", "under 10 samples"):
        assert words in notes


def test_starpu_reads_an_export_back():
    display = program("starpu_perfmodel_display")
    learn()
    learn(footprint=tiles(320), mean=0.08 / 27)
    learn(Key(**{**vars(CPU), "implementation": "naive"}), mean=0.5)
    learn(GPU, mean=0.003)
    models("export", "gemm", "-o", "codelets/45/", "--host", "box", "--gpus", "2")
    settings = {"STARPU_PERF_MODEL_DIR": os.getcwd(), "STARPU_HOSTNAME": "box"}
    shown = subprocess.check_output(
        [display, "-s", "gemm"], env=os.environ | settings, text=True, stderr=subprocess.STDOUT
    )
    parts = shown.split("# performance model for ")[1:]
    blocks = {part.split()[0]: " ".join(part.split()) for part in parts}
    means = {"cpu0_impl0": 8e4, "cpu0_impl1": 5e5, "cuda0_impl0": 3e3, "cuda1_impl0": 3e3}
    assert list(blocks) == list(means)
    for name, mean in means.items():
        assert f"24c84a50 11059200 0.000000e+00 {mean:e} 1.000000e+03 16" in blocks[name]
    assert "d46431bb 1228800" in blocks["cpu0_impl0"]
    assert "beta = 1.500000e+00" in blocks["cpu0_impl0"]


@pytest.mark.thorough
def test_a_strange_name_stays_text_and_never_becomes_a_path(tmp_path):
    name = "../$\\bad$\x1b[31m[b]\n字"
    key = Key(name, name, "c0de", name, "cpu")
    learn(key)
    printed = [models(*words).output for words in (["list"], ["show", name], ["plot", name])]
    printed.append(models("export", name, "--host", "../h").output)
    assert "\x1b" not in "".join(printed)
    assert "\\x1b[31m[b]\\n字" in printed[0]
    assert len(list(tmp_path.iterdir())) == 2


def test_plot_has_a_curve_for_each_device_and_dtype():
    for n in (0, 100, 200, 400):
        for key, dtype in ((CPU, "<f4"), (CPU, "<f8"), (GPU, "<f4")):
            learn(key, tiles(n, dtype), n**3 * 1e-10)
    curves = report("plot", "gemm", "-o", "gemm.svg")["curves"]
    ends = sorted((curve.split(", ")[0], curve.split(", ")[-1]) for curve in curves)
    assert ends == [("cpu", "float32"), ("cpu", "float64"), ("cuda", "float32")]
    assert all(curve in Path("gemm.svg").read_text() for curve in curves)
    assert Path(report("plot", SAMPLE)["output"]).read_bytes().startswith(b"\x89PNG")


def test_reset():
    for key in (CPU, GPU, Key("other", "i", "c", "h", "cpu")):
        learn(key)
    models("reset", "gemm", "typo", status=2)
    assert report("reset", "gemm", "--hardware", "Some GPU") == {"removed": 1}
    assert report("reset", "other") == {"removed": 1}
    assert [listing.key for listing in Store().models()] == [CPU]
    assert report("reset") == {"removed": 1}
    assert Store().models() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "gem"], "Is it 'gemm'?"),
        (["show", "no/file"], "No such file"),
        (["show", "."], "directory"),
        (["import", "absent"], "absent: No such file"),
        (["export", "absent"], "no model is stored"),
        (["export", "gemm", "-o", "no/folder/file"], "no/folder/file: No such file"),
        (["plot", "gemm", "-o", "gemm.doc"], "must end in"),
        (["plot", "gemm", "--hardware", "abacus"], "no such model"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    learn()
    result = models(*arguments, "--json", status=2)
    assert (result.stdout, cause in result.stderr) == ("", True)


def test_a_corrupt_store_leaves_json_clean():
    Store().path.write_text("garbage" * 100)
    result = models("list", "--json", status=1)
    assert json.loads(result.stdout)["models"] == []
    assert "set aside" in result.stderr
