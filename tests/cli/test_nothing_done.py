"""A command that found, imported or measured nothing says so, and does not exit with 0."""

import json
import subprocess
import sys

import pytest
from doubles.fake_meters import Zone
from in_process import invoke
from support import ROOT

import starloom as sl
from starloom.cli import app

MODEL = ROOT / "tests/models/samples/axpy.box"


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path / "sys"))
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.box").write_text("45\n0\n")
    with sl.Runtime(1, 0, 0, trace="idle"):
        pass


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("models list", 1, "the store is empty"),
        ("models show ./empty.box", 1, "no entries"),
        pytest.param(
            "models plot ./empty.box -o out.png", 2, "no entry", marks=pytest.mark.thorough
        ),
        ("models import folder", 1, "no file in the folder"),
        ("models import empty.box", 1, "nothing was imported"),
        ("models export gemm -o out", 2, "no model is stored"),
        ("models reset --hardware nowhere", 1, "contains 'nowhere'"),
        ("trace summary idle", 1, "no task"),
        ("trace convert idle --to perfetto -o out", 1, "nothing was written"),
        ("explain idle -o out", 2, "no task"),
        ("simulate idle", 2, "nothing to replay"),
        ("counters list -e nopmu/x/", 1, "none of these"),
    ],
)
def test_a_command_with_nothing_to_work_on(tmp_path, command, status, words, form):
    done = invoke(app, *command.split(), *form, status=status)
    assert words in done.stderr
    assert not list(tmp_path.glob("out*"))
    if form and done.stdout:
        assert isinstance(json.loads(done.stdout), dict)


def test_an_import_of_which_part_is_usable_succeeds():
    assert "no samples" in invoke(app, "models", "import", "empty.box", MODEL).stderr
    invoke(app, "models", "list")
    invoke(app, "models", "reset")
    invoke(app, "models", "reset")  # the store is as was asked


@pytest.mark.parametrize("wrapper", ["energy", "counters -e nopmu/x/"])
@pytest.mark.parametrize(("own", "status"), [(0, 125), (3, 3)])
def test_a_wrapper_that_measured_nothing(wrapper, own, status):
    if wrapper == "energy" and sl.energy.find().meters:
        pytest.skip("this machine's GPU has a meter")
    done = invoke(app, *wrapper.split(), "--", "sh", "-c", f"exit {own}", status=status)
    assert done.stderr.endswith(("no energy was measured\n", "nothing was counted\n"))


@pytest.mark.thorough
def test_a_platform_meter_alone_is_a_measurement(tmp_path):
    zone = Zone(tmp_path / "sys", "intel-rapl:0", "psys")
    script = ["sh", "-c", 'echo 2000000 > "$0"', zone.counter]
    command = [sys.executable, "-m", "starloom", "energy", "--", *script]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == 0
