"""Powercap and perf's power events, on sysfs trees that the tests write."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from doubles.fake_meters import ManualMeter, Zone
from doubles.unprivileged import unprivileged

from starloom import energy


def test_each_socket_and_its_memory_count_once(sysfs):
    zones = {
        ("intel-rapl:0", "psys"): 1000,  # the numbers say nothing about what a zone is
        ("intel-rapl:1", "package-0"): 100,
        ("intel-rapl:1:0", "core"): 70,
        ("intel-rapl:1:1", "uncore"): 5,
        ("intel-rapl:1:2", "dram"): 10,
        ("intel-rapl:2", "package-1"): 200,
        ("intel-rapl:2:0", "dram"): 20,
        ("intel-rapl-mmio:0", "package-0"): 100,
        ("intel-rapl-mmio:0:0", "dram"): 10,
    }
    made = [(Zone(sysfs, *names, start_uj=12345), joules) for names, joules in zones.items()]
    with energy.measure() as m:
        for zone, joules in made:
            zone.add(joules)
    assert m.by_domain == pytest.approx(
        {"package-0": 100, "dram-0": 10, "package-1": 200, "dram-1": 20}
    )
    assert m.joules == pytest.approx(330)
    assert m.platform == pytest.approx({"psys": 1000})
    assert m.watts == pytest.approx(330 / m.seconds)
    assert m.watts_by_domain["dram-1"] == pytest.approx(20 / m.seconds)
    assert (m.partial, m.integrated, m.why) == (False, [], None)


@pytest.mark.parametrize(
    "names", [["package-0", "package-1"], ["package-0-die-0", "package-0-die-1"]]
)
def test_every_die_counts_and_dram_may_be_absent(sysfs, names):
    zones = [Zone(sysfs, f"intel-rapl:{i}", name) for i, name in enumerate(names)]
    core = Zone(sysfs, "intel-rapl:0:0", "core")
    with energy.measure() as m:
        for zone in [*zones, core]:
            zone.add(7)
    assert m.by_domain == pytest.approx(dict.fromkeys(names, 7))
    assert not m.partial


def made_by(sysfs, vendor):
    (folder := sysfs / "devices/system/cpu").mkdir(parents=True, exist_ok=True)
    (folder / "modalias").write_text(f"cpu:type:x86,ven{vendor:04X}fam0019mod0011:feature:,0000\n")


def test_zones_are_numbered_in_hexadecimal(sysfs):
    zones = [Zone(sysfs, f"intel-rapl:{i:x}", f"package-{i}") for i in range(17)]
    zones += [Zone(sysfs, f"intel-rapl:{i:x}:0", "dram") for i in range(17)]
    with energy.measure() as m:
        for zone in zones:
            zone.add(1)
    assert list(m.by_domain) == [f"{kind}-{i}" for i in range(17) for kind in ("package", "dram")]
    assert m.joules == pytest.approx(34)


@pytest.mark.parametrize(
    ("vendor", "dies", "start_uj", "names"),
    [
        (2, 12, lambda package, die: 0, 2),
        (9, 2, lambda package, die: 0, 2),
        (0, 2, lambda package, die: 500, 4),
        (None, 12, lambda package, die: 0, 2),
        (None, 2, lambda package, die: 500 + package, 2),
        (None, 2, lambda package, die: 500 + die, 4),
    ],
)
def test_dies_that_share_a_counter_count_once(sysfs, vendor, dies, start_uj, names):
    if vendor is not None:
        made_by(sysfs, vendor)
    zones = [
        Zone(sysfs, f"intel-rapl:{p * dies + d:x}", f"package-{p}-die-{d}", start_uj=start_uj(p, d))
        for p in range(2)
        for d in range(dies)
    ]
    with energy.measure() as m:
        for zone in zones:
            zone.add(100)
    assert m.joules == pytest.approx(100 * names)
    assert (list(m.by_domain) == ["package-0", "package-1"]) == (names == 2)


@pytest.mark.parametrize(
    ("readings", "joules"),
    [
        ([262_000, 262_143, 4], 148),  # a wrap
        ([100_000, 100_003, 0.01, 5], None),  # a reset
        ([200_000, 100_000], None),
        ([100_000, 100_003, 100_002.9, 100_005], 5),  # a step back
        ([262_142, 0.1, 262_143.9, 3], 5),  # one across the wrap
    ],
)
def test_only_a_fall_that_the_power_can_explain_is_a_wrap(readings, joules):
    meter = ManualMeter(counter=readings[0], range_j=262_144, period_s=0.001)
    with energy.measure(meters=[meter]) as m:
        for meter.counter in readings[1:]:
            assert m.seconds  # takes a reading
    assert m.joules == pytest.approx(joules)
    assert joules or "reset" in m.why


def test_a_subzone_that_is_only_nested_is_found(sysfs):
    Zone(sysfs, "intel-rapl:0", "package-0")
    Zone(sysfs, "intel-rapl:0:0", "dram")
    (sysfs / "class/powercap/intel-rapl:0:0").unlink()
    assert [meter.name for meter in energy.find().meters] == ["package-0", "dram-0"]


def test_several_wraps_in_one_window(sysfs):
    zone = Zone(sysfs, "intel-rapl:0", "package-0", range_uj=10_000_000, start_uj=9_000_000)
    witness = ManualMeter()
    with energy.measure(meters=[*energy.find().meters, witness]) as m:
        for _ in range(6):
            zone.add(7)
            witness.polled()
        zone.add(9.5)  # the last wrap is seen by the closing reading alone
    assert m.by_domain["package-0"] == pytest.approx(51.5)


def test_no_meter_gives_none_with_the_cause_and_remedy(sysfs):
    with energy.measure() as m:
        pass
    assert (m.joules, m.watts, m.by_domain) == (None, None, {})
    assert {item.cause for item in m.missing} == {"absent"}
    assert "no RAPL zone" in m.why
    assert "modprobe" in m.why
    assert energy.inventory()["missing"][0]["what"] == "cpu meter"


@pytest.fixture
def public_sysfs(sysfs, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("STARLOOM_SYSFS", folder)
        yield Path(folder)


def test_a_closed_counter_needs_permission(public_sysfs):
    Zone(public_sysfs, "intel-rapl:0", "package-0").counter.chmod(0)
    with unprivileged(), energy.measure() as m:
        pass
    assert m.joules is None
    assert (m.missing[0].what, m.missing[0].cause) == ("package-0", "permission")
    assert "chmod" in m.missing[0].remedy


@pytest.mark.parametrize("content", ["", "n/a\n", "1.5\n", "\0\xff"])
def test_an_unreadable_counter_is_named_and_the_total_is_marked(sysfs, content):
    good = Zone(sysfs, "intel-rapl:0", "package-0")
    Zone(sysfs, "intel-rapl:1", "package-1").counter.write_text(content)
    with energy.measure() as m:
        good.add(3)
    assert (m.joules, m.partial) == (pytest.approx(3), True)
    assert (m.missing[0].what, m.missing[0].cause) == ("package-1", "failed")


def test_a_zone_that_vanishes_is_none(sysfs):
    stays, goes = (Zone(sysfs, f"intel-rapl:{i}", f"package-{i}") for i in range(2))
    with energy.measure() as m:
        stays.add(3)
        goes.add(4)
        assert m.joules == pytest.approx(7)
        shutil.rmtree(goes.path)
    assert m.by_domain == {"package-0": pytest.approx(3), "package-1": None}
    assert m.partial
    assert "could not be read" in next(i.why for i in m.missing if i.what == "package-1")


def test_files_saved_by_an_editor_read_like_the_kernels(sysfs):
    zone = Zone(sysfs, "intel-rapl:0", "package-0")
    (zone.path / "name").write_bytes(b"\xef\xbb\xbfpackage-0\r\n\r\n")
    with energy.measure() as m:
        zone.counter.write_bytes(b"\xef\xbb\xbf 2000000\r\n")
    assert m.by_domain == pytest.approx({"package-0": 2})


def power_pmu(sysfs, sockets):
    """The kernel's real CPU clock plays the energy counter: 1 ns is 1 nJ, so a CPU draws 1 W."""
    pmu = sysfs / "bus/event_source/devices/power"
    (pmu / "events").mkdir(parents=True)
    (pmu / "type").write_text("1\n")
    cpus = sorted(os.sched_getaffinity(0))[: len(sockets)]
    (pmu / "cpumask").write_text(",".join(map(str, cpus)))
    for cpu, socket in zip(cpus, sockets, strict=True):
        (topology := sysfs / f"devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text(str(socket))
    for event, scale in {
        "pkg": "1e-9",
        "ram": "2.3283064365386962890625e-10",
        "cores": "1",
    }.items():
        (pmu / f"events/energy-{event}").write_text("event=0x00\n")
        (pmu / f"events/energy-{event}.scale").write_text(scale)


@pytest.mark.parametrize(
    ("sockets", "places"), [([1, 0], ["1", "0"]), ([0, 0], ["0-die-0", "0-die-1"])]
)
def test_perf_is_used_where_powercap_is_closed(sysfs, sockets, places):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    Zone(sysfs, "intel-rapl:0", "package-0").counter.unlink()
    power_pmu(sysfs, sockets)
    if not energy.find("cpu").meters:
        pytest.skip("CPU-wide perf events need privilege")
    before = time.monotonic()
    with energy.measure() as m:
        time.sleep(0.1)
    longest = time.monotonic() - before
    assert len(m.by_domain) == 4
    for place in places:
        assert 0.099 < m.by_domain[f"package-{place}"] < longest * 1.01
        assert 0.099 < m.by_domain[f"dram-{place}"] / 0.23283 < longest * 1.01
    assert not m.partial


def test_perf_counts_the_dies_of_an_amd_package_once(sysfs):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    power_pmu(sysfs, [0, 0])
    made_by(sysfs, 2)
    if not (meters := energy.find("cpu").meters):
        pytest.skip("CPU-wide perf events need privilege")
    assert [meter.name for meter in meters] == ["package-0", "dram-0"]


def test_powercap_and_perf_are_never_added_together(sysfs):
    Zone(sysfs, "intel-rapl:0", "package-0")
    power_pmu(sysfs, [0])
    assert [meter.source for meter in energy.find("cpu").meters] == ["powercap"]


def test_closed_perf_events_need_permission(public_sysfs):
    power_pmu(public_sysfs, [0])
    with unprivileged():
        found = energy.find("cpu")
    if found.meters:
        pytest.skip("this machine lets anyone open CPU-wide events")
    assert found.missing[0].cause == "permission"
    assert "perf_event_paranoid" in found.missing[0].remedy


def test_cpu_sensors(sysfs):
    assert energy.Sensors().read() == energy.Health()
    files = {
        "class/hwmon/hwmon0/name": "nvme",
        "class/hwmon/hwmon0/temp1_input": 99000,
        "class/hwmon/hwmon1/name": "coretemp",
        "class/hwmon/hwmon1/temp1_input": 61000,
        "class/hwmon/hwmon1/temp2_input": 64500,
        "devices/system/cpu/cpu0/cpufreq/scaling_cur_freq": 2_000_000,
        "devices/system/cpu/cpu1/cpufreq/scaling_cur_freq": 3_000_000,
        "devices/system/cpu/cpu0/thermal_throttle/core_throttle_count": 5,
    }
    for name, value in files.items():
        (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
        (sysfs / name).write_text(f"{value}\n")
    zone, before = Zone(sysfs, "intel-rapl:0", "package-0"), time.monotonic()
    sensors = energy.Sensors()
    zone.add(2)
    time.sleep(0.02)
    health = sensors.read()
    assert (health.temperature_c, health.clock_mhz, health.throttle_reasons) == (64.5, 2500, ())
    assert 2 / (time.monotonic() - before) <= health.watts <= 2 / 0.02
    (sysfs / name).write_text("6\n")
    assert sensors.read().throttle_reasons == ("core thermal",)
