import os

import pytest

from starloom.devices import cpu


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "\ufeff5000 100000\r\n\r\n"}, 1),
        ("0::/", {"cpu.max": "nonsense"}, 16),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "40", "cpu/a/cpu.cfs_period_us": "10"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, monkeypatch, groups, files, cores):
    for name, text in files.items():
        path = tmp_path / "fs" / "cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    (tmp_path / "groups").write_text(f"3:memory:/elsewhere\n{groups}\n")
    monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
    monkeypatch.setattr(cpu, "_OWN_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(cpu, "affinity_cores", lambda: 16)
    assert cpu.usable_cores() == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_affinity_mask_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cpu.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
