import os

import pytest

from starloom.devices import cgroups, cpu


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Makes a tree of groups, a folder at a time so that its paths can have any length."""

    def play(groups, files, mounts=""):
        for name, text in files.items():
            monkeypatch.chdir(tmp_path)
            *folders, last = f"fs/cgroup/{name}".split("/")
            for folder in folders:
                os.makedirs(folder, exist_ok=True)
                os.chdir(folder)
            with open(last, "w", encoding="utf-8") as file:
                file.write(text)
        os.chdir(tmp_path)
        (tmp_path / "groups").write_bytes(os.fsencode(f"3:pids:/elsewhere\n{groups}\n"))
        (tmp_path / "mounts").write_text(f"1 0 8:1 / / rw - ext4 /dev/root rw\n{mounts}\n")
        monkeypatch.setenv("STARLOOM_SYSFS", str(tmp_path))
        monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "groups")
        monkeypatch.setattr(cgroups, "_MOUNTS", tmp_path / "mounts")
        monkeypatch.setattr(cpu, "affinity_cores", lambda: 16)

    return play


LONG = "/".join(["x" * 250] * 20)
ODD = "a:b \x0c\udcff.slice"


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
        pytest.param(f"0::/{LONG}", {f"{LONG}/cpu.max": "2 1"}, 2, id="long"),
        pytest.param(f"0::/{ODD}", {f"{ODD}/cpu.max": "2 1"}, 2, id="odd"),
        ("0::/../other", {"cpu.max": "2 1"}, 16),
        ("nonsense", {"cpu.max": "2 0"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_cores(play, groups, files, cores):
    play(groups, files)
    descriptors = len(os.listdir("/proc/self/fd"))
    assert cpu.usable_cores() == cores
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_a_group_inside_a_container_is_found_through_the_table_of_mounts(play):
    play(
        "4:cpuacct,cpu:/docker/a b/inner\n0::/job",
        {
            "cpuacct,cpu/inner/cpu.cfs_quota_us": "30",
            "cpuacct,cpu/inner/cpu.cfs_period_us": "10",
            "unified/job/memory.max": "5000",
        },
        "2 1 0:3 /docker/a\\040b /sys/fs/cgroup/cpuacct,cpu rw shared:1 - cgroup x rw,cpuacct,cpu\n"
        "3 1 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
    )
    assert (cpu.usable_cores(), cgroups.memory_limit()) == (3, 5000)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max\n"}, None),
        ("0::/a/b", {"a/b/memory.max": "900\n", "a/memory.max": "700\n"}, 700),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        ("4:memory:/a/b", {"memory/a/memory.limit_in_bytes": "4096\n"}, 4096),
    ],
)
def test_the_tightest_memory_limit_counts(play, groups, files, limit):
    play(groups, files)
    assert cgroups.memory_limit() == limit


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_affinity_mask_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cpu.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
