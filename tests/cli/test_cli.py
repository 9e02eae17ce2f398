import json

import numpy as np
import pytest
from doubles.fake_meters import Zone
from typer.testing import CliRunner

import starloom as sl
from starloom.cli import app


def starloom(*arguments):
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize(("dtype", "bound"), [("float64", 1e-14), ("float32", 1e-5)])
def test_demo_reports_a_checked_factorisation(dtype, bound):
    arguments = ["demo", "cholesky", "--n", "300", "--tile", "64", "--dtype", dtype, "--json"]
    report = json.loads(starloom(*arguments).stdout)
    assert 0 < report["residual"] < bound
    assert report["gflops"] == pytest.approx(300**3 / 3e9 / report["seconds"])
    assert report["tasks_by_device"]["cpu"] >= 35


def test_demo_prints_the_rate():
    result = starloom("demo", "cholesky", "--n", "1", "--scheduler", "eager")
    assert result.exit_code == 0
    assert "GFLOP/s" in result.stdout


@pytest.mark.parametrize("error", [1e-6, np.nan])
def test_demo_notices_one_wrong_element(monkeypatch, error):
    correct = sl.linalg.cholesky

    def planted(a, **options):
        correct(a, **options)[-1, 0] += error

    monkeypatch.setattr(sl.linalg, "cholesky", planted)
    result = starloom("demo", "cholesky", "--n", "100", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["passed"] is False


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--n", "0", "--n"),
        ("--n", "10000000", "GiB"),
        ("--tile", "x", "--tile"),
        ("--dtype", "int8", "float32"),
        ("--scheduler", "fifo", "eager"),
    ],
)
def test_bad_input_exits_2_with_the_cause(option, value, cause):
    result = starloom("demo", "cholesky", option, value, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_info():
    report = json.loads(starloom("info", "--json").stdout)
    assert report["devices"][0]["workers"] == sl.Runtime().cpus
    assert report["versions"]["starloom"] == sl.__version__
    assert all(missing["why"] for missing in report["missing"])
    assert report["devices"][0]["name"] in starloom("info").stdout


def test_info_lists_meters_and_counters_or_why_not(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    report = json.loads(starloom("info", "--json").stdout)
    remedies = {missing["what"]: missing["remedy"] for missing in report["missing"]}
    assert "modprobe" in remedies["cpu meter"]
    families = {family["name"] for family in report["counters"]} | set(remedies)
    assert {"software counters", "hardware counters", "nvidia counters"} <= families
    Zone(tmp_path, "intel-rapl:0", "package-0")
    assert "package-0 through powercap" in starloom("info").stdout


@pytest.mark.parametrize(
    "command", [[], ["info"], ["energy"], ["counters"], ["demo"], ["demo", "cholesky"]]
)
def test_help_has_an_example(command):
    assert "Example: starloom" in starloom(*command, "--help").stdout


def test_version_and_short_help():
    assert starloom("--version").stdout.strip() == sl.__version__
    assert "Example:" in starloom("trace", "summary", "-h").stdout
    summaries = starloom("-h").stdout.partition("Commands:")[2]
    assert "validate" in summaries
    assert "..." not in summaries


@pytest.mark.parametrize("command", ["energy", "counters"])
def test_a_wrapped_command_gets_its_own_short_help_option(command):
    assert starloom(command, "sh", "-c", 'test "$0" = -h && exit 7', "-h").exit_code == 7
