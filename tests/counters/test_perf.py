"""Software events for real, against known counts; the PMU's logic on a played kernel."""

import errno
import json
import os
import re
import resource
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import outside
import pytest
from doubles.page_faults import fault, require_perf
from doubles.unprivileged import unprivileged
from support import run_python

from starloom import counters
from starloom.counters import events, perf


@pytest.fixture(autouse=True)
def _perf():
    require_perf()
    before = os.listdir("/proc/self/fd")
    yield
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_page_faults_and_nesting():
    with counters.measure(["page-faults", "minor-faults,major-faults"]) as outer:
        fault(1000)
        with counters.measure("faults") as inner:
            fault(3000)
    assert 3000 <= inner.values["faults"] < 3100
    assert 4000 <= outer.values["minor-faults"] <= outer.values["page-faults"] < 4200
    assert (outer.missing, outer.scaled) == ({}, {})


def test_the_task_clock_counts_running_time_in_a_group():
    with counters.measure("page-faults,task-clock", scope="thread") as c:
        start = time.thread_time_ns()
        while time.thread_time_ns() - start < 30e6:
            pass
        time.sleep(0.1)
    assert 29e6 < c.values["task-clock"] < c.seconds * 1e9 - 90e6
    assert c.units["task-clock"] == "ns"


@pytest.mark.parametrize(("scope", "expected"), [("process", 7000), ("thread", 1000)])
def test_threads_old_and_new(scope, expected):
    with ThreadPoolExecutor(1) as old:
        old.submit(int).result()
        with counters.measure("page-faults", scope=scope) as c:
            fault(1000)
            old.submit(fault, 2000).result()
            (new := threading.Thread(target=fault, args=(4000,))).start()
            new.join()
    assert expected <= c.values["page-faults"] < expected + 300


def test_an_event_that_cannot_be_counted_says_why():
    with counters.measure("cycles,cs:u,nopmu/x/,page-faults") as c:
        fault(10)
    assert c.values["page-faults"] >= 10
    assert c.values["cycles"] is None or c.values["cycles"] > 0
    assert {name for name, value in c.values.items() if value is None} == set(c.missing)
    assert "only in the kernel" in c.missing["cs:u"].why
    assert "no PMU named 'nopmu'" in c.missing["nopmu/x/"].why


def test_without_privilege_a_kernel_event_is_not_zero():
    with unprivileged(), counters.measure("context-switches,page-faults", scope="thread") as c:
        fault(500)
        time.sleep(0.01)
    if c.values["context-switches"] is None:
        assert c.missing["context-switches"].cause == "permission"
        assert c.user_only == ["page-faults"] or "page-faults" in c.missing
    else:
        assert c.values["context-switches"] > 0
    assert "page-faults" in c.missing or c.values["page-faults"] >= 500


@pytest.mark.thorough
def test_running_out_of_descriptors_is_reported():
    done = run_python("""
        import os, resource, threading
        stop = threading.Event()
        for _ in range(40):
            threading.Thread(target=stop.wait, daemon=True).start()
        measure = sl.counters.measure
        resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
        with measure("page-faults") as c:
            pass
        print(c.values, c.missing["page-faults"])
    """)
    assert "None" in done.stdout
    assert "ulimit -n" in done.stdout


@pytest.mark.parametrize(
    ("pmu", "paranoid", "name", "with_kernel", "without", "cause", "words"),
    [
        ("software", 2, "cycles", "ENOENT", "ENOENT", "absent", "no PMU"),
        ("software", 4, "cycles", "EACCES", "EACCES", "absent", "no PMU"),
        ("cpu", 2, "cycles", "EACCES", "ENOENT", "absent", "no such counter. See"),
        ("cpu", 2, "LLC-loads", "EACCES", "EINVAL", "absent", "no such counter. See"),
        ("cpu", 4, "cycles", "EACCES", "EACCES", "permission", "paranoid=2"),
        ("cpu", 2, "cs", "EACCES", "EACCES", "permission", "paranoid=1"),
        ("cpu", 2, "faults", "EPERM", "EPERM", "permission", "a filter"),
        ("msr", 2, "msr/config=0/", "EACCES", "EINVAL", "permission", "paranoid=1"),
        ("msr", 2, "msr/config=0/u", "EACCES", "EINVAL", "absent", "Leave out the :u"),
        ("cpu", 2, "cycles", "EACCES", "ENOSPC", "busy", "too many events"),
        ("software", 2, "faults", "ENFILE", "ENFILE", "failed", "fs.file-max"),
    ],
)
def test_a_refusal_names_its_real_cause(
    tmp_path, monkeypatch, pmu, paranoid, name, with_kernel, without, cause, words
):
    def open_event(packed, thread, leader):
        excludes_kernel = struct.unpack_from("Q", packed, 40)[0] & 1 << 5
        raise OSError(getattr(errno, without if excludes_kernel else with_kernel), "refused")

    (folder := tmp_path / "bus/event_source/devices" / pmu).mkdir(parents=True)
    (folder / "type").write_text("9\n")
    (tmp_path / "paranoid").write_text(f"{paranoid}\n")
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    monkeypatch.setattr(perf, "_PARANOID", tmp_path / "paranoid")
    monkeypatch.setattr(perf, "open_event", open_event)
    refusal = counters.measure(name).missing[name]
    assert refusal.cause == cause
    assert words in str(refusal)


def test_a_group_that_no_longer_fits_has_too_many_events(monkeypatch):
    def open_event(packed, thread, leader):
        raise OSError(errno.EINVAL, "full")

    counts = counters.measure("faults,task-clock")
    monkeypatch.setattr(perf, "open_event", open_event)
    with counts:
        pass
    assert "too many events" in counts.missing["faults"].why


def test_the_real_msr_pmu_needs_permission_and_is_not_absent():
    if "msr/tsc/" not in events.pmu_events():
        pytest.skip("this machine has no msr PMU")
    with unprivileged():
        missing = counters.measure("msr/tsc/").missing
    assert all(refusal.cause == "permission" for refusal in missing.values())


def test_with_no_descriptor_left_the_files_are_to_blame():
    early, limits = counters.measure("faults"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with early, counters.measure("cycles,software/config=2/") as late:
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    refusals = [*early.missing.values(), *late.missing.values()]
    assert ["ulimit -n" in refusal.remedy for refusal in refusals] == [True] * 3


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["page-fault"], ValueError, "Did you mean 'page-faults'"),
        (["Cycles"], ValueError, "Did you mean 'cycles'"),
        (["cycles:pppp"], ValueError, "no event named"),
        (["a\0b/\n"], ValueError, "no event named"),
        (["none/\x1b[2J/"], ValueError, "no event named"),
        ([], ValueError, "at least one"),
        ([3], TypeError, "strings"),
    ],
)
def test_bad_names(names, error, message):
    with pytest.raises(error, match=message):
        counters.measure(names)


@pytest.fixture
def pmus(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    files = {
        "cpu_core/type": "4",
        "cpu_core/format/event": "config:0-7,32-35",
        "cpu_core/format/umask": "config:8-15",
        "cpu_core/format/edge": "config:18",
        "cpu_core/format/ldlat": "config1:0-15",
        "cpu_core/events/mem-loads": "event=0xcd,umask=0x1,ldlat=3",
        "cpu_core/events/mem-loads.scale": "2",
        "cpu_atom/type": "10",
        "uncore_imc/type": "12",
        "uncore_imc/cpumask": "0",
    }
    for name, text in files.items():
        (path := tmp_path / "bus/event_source/devices" / name).parent.mkdir(0o755, True, True)
        path.write_text(text + "\n")


def test_names_of_a_pmu(pmus):
    assert events.split("a,cpu/event=1,umask=2/u, b,a") == ["a", "cpu/event=1,umask=2/u", "b"]
    assert events.parse("cpu_core/event=0x1c0,umask=2,edge/u") == [
        events.Event(4, 0x1_0004_02C0, kernel=False)
    ]
    assert events.parse("mem-loads") == [events.Event(4, 0x1CD, 3, scale=2)]
    assert events.parse("r1a8:k") == [events.Event(4, 0x1A8, user=False, kernel=True)]
    assert [e.config for e in events.parse("instructions")] == [4 << 32 | 1, 10 << 32 | 1]
    for name, message in {
        "umask=256": "not fit",
        "umask=x": "not a number",
        "umsk=1": "mean",
    }.items():
        with pytest.raises(ValueError, match=message):
            events.parse(f"cpu_core/{name}/")
    with pytest.raises(counters.CounterError, match="whole sockets"):
        events.parse("uncore_imc/config=1/")


def test_scaling_when_multiplexed_and_across_kinds_of_core(pmus):
    core, atom = events.parse("instructions")
    plan = perf.Plan([[core], [atom]], {"both": [core, atom], "core": [core]})
    raw = [
        [(300, 100, 60), (100, 100, 40)],  # all the time, on one kind or the other
        [(300, 100, 25), (0, 100, 0)],
        [(0, 100, 0), (0, 100, 0)],
    ]
    values, shares = plan.scaled("both", np.array(raw))
    np.testing.assert_array_equal(values, [400, 1200, np.nan])
    np.testing.assert_array_equal(shares, [1, 0.25, 0])


def test_groups_are_as_large_as_the_pmu_can_run(monkeypatch, tmp_path):
    """The PMU has four counters and the watchdog holds one. Each group runs half of the time."""
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    members, reads = {}, {}

    def open_event(packed, thread, leader):
        if leader >= 0 and len(members[leader]) == 4:
            raise OSError(errno.EINVAL, "full")
        descriptor = os.open(os.devnull, os.O_RDONLY)
        members[descriptor] = members[leader] if leader >= 0 else []
        members[descriptor].append(struct.unpack_from("IIQ", packed))
        reads[descriptor] = 0
        return descriptor

    def read_event(descriptor):
        reads[descriptor] += 1
        return tuple(reads[descriptor] * n for n in (70, 100, 50 * (len(members[descriptor]) < 4)))

    monkeypatch.setattr(perf, "open_event", open_event)
    monkeypatch.setattr(perf, "read_event", read_event)
    monkeypatch.setattr(perf, "enable", lambda _: None)
    names = ["cycles", "instructions", "faults", "branches", "LLC-loads", "cpu-cycles", "r1"]
    assert [len(group) for group in perf.Plan.of(names).groups] == [3, 1, 2]
    with counters.measure(names, scope="thread") as c:
        pass
    assert (c.values, c.scaled) == (dict.fromkeys(names, 140), dict.fromkeys(names, 0.5))


@pytest.mark.thorough
def test_names_mean_what_they_mean_to_perf():
    program, compared = outside.program("perf"), 0
    for name, event in events.GENERIC.items():
        command = [program, "stat", "-vv", "-e", name, "true"]
        text = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        if attributes := text.partition("perf_event_attr:")[2].partition("-----")[0]:
            fields = dict(re.findall(r"^\s*(type|config)\s+(\w+)", attributes, re.MULTILINE))
            numbers = (
                int(fields.get("type", "0"), 0),
                int(fields.get("config", "0"), 0) & 0xFFFFFFFF,
            )
            assert numbers == (event.type, event.config), name
            compared += 1
    assert compared > 40  # perf refuses the pairs of cache and operation that make no sense


def starloom(*arguments):
    command = [sys.executable, "-m", "starloom", "counters", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.measures_memory
def test_the_command_counts_its_children_and_not_itself():
    child = "import mmap; m = mmap.mmap(-1, 4096 * {0}, 2); m.madvise(15); m[::4096] = b'1' * {0}"
    reports = []
    for pages in (1, 20_001):
        shell = [
            "sh",
            "-c",
            '"$0" -S -c "$1"; echo out; exit 4',
            sys.executable,
            child.format(pages),
        ]
        done = starloom("-e", "page-faults,cs:u", "--json", "--", *shell)
        assert (done.returncode, done.stderr) == (4, "out\n")
        reports.append(json.loads(done.stdout))
    few, many = (report["values"]["page-faults"] for report in reports)
    assert few < 3000
    assert many - few == pytest.approx(20_000, abs=100)
    assert reports[0]["values"]["cs:u"] is None
    assert reports[0]["missing"][0]["what"] == "cs:u"


@pytest.mark.thorough
def test_the_command_as_text():
    done = starloom("-e", "faults", "-e", "cs:u", "echo", "list")
    assert (done.returncode, done.stdout) == (0, "list\n")
    assert re.search(r"\d+ +faults.*\n *not counted +cs:u", done.stderr)


@pytest.mark.thorough
def test_listing_and_inventory():
    listed = {row["name"]: row for row in json.loads(starloom("list", "--json").stdout)["events"]}
    assert listed["page-faults"]["available"]
    assert all(row["available"] or row["why"] for row in listed.values())
    found = counters.inventory()
    assert "page-faults" in found["counters"][0]["description"]
    assert len(found["counters"]) + len(found["missing"]) == 3


@pytest.mark.thorough
def test_a_misspelt_name_stops_before_the_command_runs(tmp_path):
    done = starloom("-e", "page-fault", "--", "touch", tmp_path / "ran")
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert "Did you mean 'page-faults'" in done.stderr
