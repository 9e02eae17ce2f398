"""Flags, outputs and signals."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest
from device_tasks import hide_device_libraries
from doubles.simulated_engine import SimulatedEngine
from support import eventually
from validate.helpers import COMMAND, UNTHREADED, action, report, results, validate

STAMP = r"\[RESULT\] \[ *\d+\.\d{6}\] "


def has_line(text, message):
    return re.search(f"^{STAMP}{re.escape(message)}$", text, re.MULTILINE)


def test_a_script_gets_rvs_lines_and_summary(conf, devices):
    devices(SimulatedEngine(gflops=123.5, gpu_id=4258))
    gst = action(name="stress", target_stress=100, duration=0)
    path = conf(gst, action("perf", name="burst", target_stress=200, hot_calls=4), {"module": "gm"})
    output = validate("-c", path, status=1).stdout
    assert has_line(output, "[stress] [GPU::  4258] GFLOPS 123")
    assert has_line(output, "[stress] [GPU::  4258] GFLOPS 123 Target GFLOPS: 100 met: TRUE")
    assert has_line(
        output, "[burst] perf 4258 Gflops 123.500000 Target stress : 200.000000 met :FALSE"
    )
    assert "| stress                           | GST            | PASS            |" in output
    assert re.findall(r"\| (FAIL|SKIP) ", output) == ["FAIL", "SKIP"]


@pytest.mark.parametrize("flag", ["-j", "--json"])
def test_rvs_json_has_its_layout(conf, devices, tmp_path, flag):
    devices(SimulatedEngine(0, 2.5, gpu_id=77), SimulatedEngine(1, 1.5, gpu_id=88))
    validate("-c", conf(action(target_stress=2)), flag, tmp_path / "out.json", status=1)
    layout = json.loads((tmp_path / "out.json").read_text())
    first, second = layout["gst"]["a"]
    assert (list(layout), layout["version"]) == (["version", "gst"], "1.0")
    facts = {"gpu_id": "77", "gpu_index": "0", "dtype": "sgemm", "target": "2", "gflops": "2"}
    assert first == facts | {"pass": "true"}
    assert second["pass"] == "false"


def test_j_without_a_file_makes_one(conf, devices, tmp_path, monkeypatch):
    devices(1.0)
    monkeypatch.setattr("starloom.cli.validate_run._JSON_FOLDER", str(tmp_path))
    path = validate("-c", conf(action()), "-j", "-d", 1).stderr.split()[-1]
    assert "gst" in json.loads(Path(path).read_text())


def test_the_log_file_follows_the_level_and_can_be_added_to(conf, devices, tmp_path):
    devices(1.0)
    path, log = conf(action(target_stress=5, duration=20)), tmp_path / "log"

    def levels(*flags):
        result = validate(path, "-l", log, "-q", *flags, status=1)
        assert result.stdout == ""
        assert result.stderr.startswith("FAILED: 1 failed. a, cuda:0: 1 is below 4.75 GFLOP/s")
        return set(re.findall(r"^\[(.{6})\]", log.read_text(), re.MULTILINE))

    assert levels("-v") == {"RESULT", "ERROR ", "INFO  ", "DEBUG ", "TRACE "}
    assert levels() == {"RESULT", "ERROR "}
    assert levels("-d", 0) == set()
    assert levels("-d", 1) == levels("--debugLevel=1", "-a") == {"RESULT"}
    assert log.read_text().count("met: FALSE") == 2


def test_actions_are_selected_by_name_or_position(conf):
    path = conf(*(action(name=name) for name in "abcd"))
    chosen = report(path, "--dry-run", "-s", "d,1")["actions"]
    assert [entry["name"] for entry in chosen] == ["b", "d"]


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        ({"device": "500 700"}, [], [0, 2]),
        ({"device_index": "1 2"}, [], [1, 2]),
        ({"device": 500}, ["-i", "1,700"], [1, 2]),
        ({"deviceid": 29857}, [], [1]),
    ],
)
def test_devices_are_selected_by_id_or_index(conf, devices, keys, flags, expected):
    engines = devices(*(SimulatedEngine(i, gpu_id=500 + 100 * i) for i in range(3)))
    engines[1].pci_device = 29857
    assert [r["index"] for r in results(conf(action(duration=20, **keys)), *flags)] == expected


def test_t_sets_every_duration_in_seconds(conf, devices):
    devices(1.0)
    path = conf(
        action(duration=600_000, ramp_interval=60_000, hot_calls=0), action("perf", hot_calls=10**9)
    )
    found = results(path, "-t", 0.25)
    assert [result["seconds"] for result in found] == pytest.approx([0.25] * 2, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-s", "nope"], "no action has the name or position 'nope'"),
        (["-s", "1"], "from 0 to 0"),
        (["-s", ""], "needs a value"),
        (["-i", "9"], "no device has the index or id 9"),
        (["-i", "x"], "takes numbers"),
        (["--device", "tpu"], "cpu, cuda, opencl"),
        (["-t", "-1"], "-t"),
        (["-t", "inf"], "finite"),
        (["-n", "0"], "-n"),
        (["-d", "6"], "-d"),
        (["--parallel=perhaps"], "true or false"),
        (["-c", "other.conf"], "not both"),
        (["-r", "1"], "Give the file with -c"),
        (["--junit", "no/such/folder.xml"], "cannot write"),
        (["-l", "same", "-j", "same"], "would overwrite"),
        (["-j", "node.conf"], "would overwrite the file of the configuration"),
    ],
)
def test_bad_usage_is_refused_before_the_run(conf, devices, tmp_path, monkeypatch, flags, cause):
    [engine] = devices(1.0)
    monkeypatch.chdir(tmp_path)
    path = conf(action())
    text = path.read_text()
    assert cause in validate(path, *flags, status=2).stderr
    assert (engine.calls, path.read_text()) == (0, text)


@pytest.mark.parametrize("flag", ["-j", "-l", "--junit"])
def test_a_configuration_given_as_an_output_is_kept(conf, devices, flag):
    devices(1.0)
    text = (path := conf(action())).read_text()
    assert "would overwrite a configuration" in validate(flag, path, status=2).stderr
    assert path.read_text() == text


def test_a_kind_of_device_that_is_missing_comes_with_its_remedy(monkeypatch):
    hide_device_libraries(monkeypatch)
    assert "pip install" in validate("--device", "cuda", status=2).stderr


def test_gpus_that_cannot_be_used_are_a_skip(conf, monkeypatch):
    hide_device_libraries(monkeypatch)
    monkeypatch.setattr("starloom.validate.engines.discovery._DRIVERS", [__file__])
    found = report(conf(action(duration=20, target_stress=0)))
    assert found["verdict"].startswith("PASSED WITH SKIPS")
    assert "CuPy is not installed" in found["actions"][-1]["reason"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
@pytest.mark.parametrize("flag", ["-l", "-j", "--junit"])
def test_a_full_disk_does_not_cost_the_results(conf, devices, flag):
    devices(1.0)
    result = validate(conf(action(duration=20)), "--json", flag, "/dev/full", status=2)
    assert json.loads(result.stdout)["passed"]
    assert result.stderr.count("cannot write /dev/full") == 1


def test_the_informational_flags():
    assert "Example: starloom validate" in validate("-h").stdout
    assert report("--listTests")["modules"] == [
        "perf",
        "gst",
        "iet",
        "babel",
        "mem",
        "pebb",
        "pbqt",
    ]
    assert report("-g", "--device", "cpu")["devices"][0]["device"] == "cpu"
    assert re.fullmatch(r"\d[\w.]+\n", validate("--version").stdout)


def test_a_large_table_keeps_the_rows_that_need_attention(conf, devices, monkeypatch):
    monkeypatch.setattr("starloom.validate.table._MAX_PASSED_ROWS", 2)
    devices(3.0, 2.9, 1.0, 3.1)
    rows = validate(conf(action(duration=20)), "-d", 0).stdout.splitlines()[6:8]
    assert rows[0].split()[:7] == ["a", "3", "results", "2.9", "to", "3.1", "GFLOP/s"]
    assert rows[1].split()[:3] == ["a", "cuda:2", "1"]


def test_junit_has_a_case_for_each_device(conf, devices, tmp_path):
    devices(1.0, 0.1)
    path = conf(action(target_stress=1), {"name": "b", "module": "gm"})
    validate(path, "--junit", tmp_path / "j.xml", status=1)
    root = ElementTree.parse(tmp_path / "j.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    [failed] = root.findall(".//testcase[failure]")
    assert failed.get("name") == "cuda:1"
    assert "is below 0.95 GFLOP/s" in failed.find("failure").get("message")


def test_junit_does_not_pass_a_run_of_skips(conf, tmp_path):
    validate(conf({"module": "gm"}), "--junit", tmp_path / "j.xml", "--device", "cpu", status=1)
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("failures") == "1"


def test_a_name_stays_text_everywhere(conf, devices, tmp_path):
    devices(1.0)
    name = '[/bold] <a&"b> :smile: \x1b[2J\n[RESULT]'
    shown = r'[/bold] <a&"b> :smile: \x1b[2J\n[RESULT]'
    path = conf(action(name=name, duration=20, **{"\x1bkey": 1}), {"module": "gm"})
    for flags in (["--dry-run"], ["--junit", tmp_path / "j.xml"]):
        output = validate(path, *flags).output
        assert shown in output
        assert "\x1b" not in output
    assert ElementTree.parse(tmp_path / "j.xml").find("testsuite").get("name") == shown
    assert report(path)["actions"][0]["name"] == name
    assert "\x1b" not in validate(conf({"module": "\x1b[31m"}), status=2).output


def interrupt(path, *flags):
    """Presses Ctrl-C once the log shows an interval of the action b."""
    log = path.with_suffix(".log")
    command = [*COMMAND, path, "--device", "cpu", "-l", log, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert eventually(lambda: log.exists() and "[b] [GPU::     0] G" in log.read_text())
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=20)[0]
        finally:
            process.kill()
    assert process.returncode == 130
    return output


@pytest.mark.thorough
def test_ctrl_c_reports_what_was_measured(conf, tmp_path):
    endless = action(name="b", duration=3_600_000, log_interval=20, count=0, **UNTHREADED)
    path = conf(action(duration=20, target_stress=0, **UNTHREADED), endless, action(name="c"))
    found = json.loads(interrupt(path, "--json", "--junit", tmp_path / "j.xml"))
    assert (found["passed"], found["interrupted"]) == (False, True)
    assert [entry["status"] for entry in found["actions"]] == ["passed", "interrupted", "not run"]
    assert found["actions"][1]["results"][0]["gflops"] > 0
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("errors") == "2"


@pytest.mark.thorough
def test_a_signal_does_not_wait_for_a_call_that_never_ends(conf):
    script = """
import os, signal, sys, threading
from starloom.cli import main
from starloom.validate.engines.cpu import CpuEngine
def hang(self):
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()
CpuEngine.finish = hang
main()
"""
    command = [COMMAND[0], "-c", script, "validate", conf(action()), "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 130
    assert done.stdout.splitlines()[-1] == "INTERRUPTED: 1 interrupted"
    assert "GFLOPS" not in done.stdout


@pytest.mark.thorough
def test_a_terminal_gets_a_live_table(conf):
    ours, theirs = pty.openpty()
    command = [*COMMAND, conf(action(duration=2500)), "--device", "cpu"]
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        chunks = []
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # how a terminal ends
            while chunk := terminal.read(4096):
                chunks.append(chunk)
    screen = b"".join(chunks).decode()
    assert process.returncode == 0
    assert "Action 1 of 1" in screen
    assert "━" in screen
    assert "[RESULT]" not in screen
    assert "PASSED: 1 passed" in screen.splitlines()[-1]
