import dataclasses
import gzip
import shutil
from pathlib import Path

import pytest
from device_tasks import require
from outside import shared_data

from starloom.devices import cpu, discovery
from starloom.models import Footprint, Key, Store, Summary, cpu_hardware, device_hardware
from starloom.models.starpu.importing import import_files
from starloom.simulation import Link, Machine

SAMPLE = Path(__file__).parent / "samples" / "machine-v1.toml"
AXPY = Path(__file__).parent.parent / "models" / "samples" / "axpy.box"
TILE = Footprint((((10, 10), "<f8"),))
GEMM_960 = Footprint((((960, 960), "<f4"),) * 3)


def hardware_of(machine):
    return {f.name: getattr(machine, f.name) for f in dataclasses.fields(machine)} | {"costs": 0}


def saved_and_loaded(machine, folder):
    machine.save(folder / "saved.toml")
    return Machine.load(folder / "saved.toml")


def real(host, folder="public-v45"):
    data = shared_data("starpu")
    return Machine.from_starpu(data / "perfmodels" / folder, data / "bus", host)


@pytest.fixture(params=["as written", "saved again"])
def sample(request, tmp_path):
    machine = Machine.load(SAMPLE)
    return machine if request.param == "as written" else saved_and_loaded(machine, tmp_path)


def test_a_file_describes_the_hardware(sample):
    assert (sample.cpus, sample.nodes, sample.network) == (4, 2, Link(2e-6, 12.5e9))
    assert (sample.host_link, sample.peers_share_host_link) == (Link(0, 16e9), True)
    assert (sample.task_overhead_s, sample.noise, sample.seed) == (1e-6, 0.2, 7)
    assert [sample.place_name(place) for place in range(4)] == ["cpu", "cuda0", "cuda1", "small"]
    assert [device.memory_bytes for device in sample.devices] == [16 * 10**9, 16 * 10**9, None]
    assert (sample.link(0, 2), sample.link(2, 0)) == (Link(1e-5, 12e9), Link(2e-5, 11e9))
    assert (sample.link(1, 2), sample.link(2, 1), sample.link(0, 0)) == (Link(0, 50e9), None, None)


def test_a_file_gives_costs_by_size_footprint_or_constant(sample):
    assert dataclasses.astuple(sample.cost("gemm", 0, TILE)) == (1, pytest.approx(0.1), "history")
    assert sample.cost("gemm", 0, Footprint.of_size(1600)).mean == pytest.approx(8**0.5)
    assert [sample.cost("gemm", place, TILE).mean for place in (1, 2)] == [0.2, 0.5]
    assert sample.cost("gemm", 1, Footprint((((10, 20), "<f4"),), (("k", 3),))).mean == 0.1
    assert [sample.cost("sort", 0, TILE, label).mean for label in (None, "merge")] == [1, 2]


def test_a_missing_cost_is_none(sample):
    assert sample.cost("gemm", 3, TILE) is sample.cost("other", 0, TILE) is None
    assert sample.cost("sort", 0, TILE, "bubble") is sample.cost("gemm", 1, GEMM_960) is None
    assert [sample.has_cost("gemm", place) for place in range(4)] == [True, True, True, False]
    with pytest.raises(IndexError, match="place -1"):
        sample.cost("gemm", -1, TILE)


def test_energy_is_joules_or_the_tasks_watts_or_the_workers(sample):
    other = Footprint((((10, 20), "<f4"),), (("k", 3),))
    calls = [("gemm", 1, TILE), ("gemm", 1, other), ("gemm", 0, TILE), ("gemm", 2, other)]
    assert [sample.cost(*call, quantity="energy").mean for call in calls] == [7, 20, 10, 100]
    assert sample.replace(cpu_busy_watts=None).cost("gemm", 0, TILE, quantity="energy") is None


def test_replace_derives_a_machine(sample, tmp_path):
    derived = sample.replace(cpus=0, devices=sample.devices[1:], device_memory=99, nodes=1)
    for machine in (derived, saved_and_loaded(derived, tmp_path)):
        assert [device.memory_bytes for device in machine.devices] == [99, 99]
        assert (machine.cpus, machine.cost("gemm", 1, TILE).mean) == (0, 0.5)
        assert not machine.peer_links
    assert sample.cpus == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        sample.cpus = 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cpus": -1}, "cpus must be"),
        ({"cpus": 1.5}, "cpus must be"),
        ({"cpus": 0, "devices": ()}, "cpus must be"),
        ({"network": None}, "needs a network"),
        ({"device_memory": 0}, "memory_bytes must be"),
        ({"host_link": Link(0, 0)}, "bandwidth of 1 or more"),
        ({"host_link": Link(0, 1e-300)}, "bandwidth of 1 or more"),
        ({"noise": float("nan")}, "noise must be"),
    ],
)
def test_an_impossible_machine_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        Machine.load(SAMPLE).replace(**changes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2\nnew = 1", "version: .* reads version 1, not 2"),
        ("version = 1", "", "version: this key is missing"),
        ("workers = 4", "workers = ", "not valid TOML.*line 12"),
        ("workers = 4", "worker = 4", r"cpu.worker: unknown key. Is it workers\?"),
        ("workers = 4", "workers = true", "cpu.workers: expected a whole number"),
        ("count = 2", "count = 1e9", r"device\[1\].count: expected a whole number from"),
        ('hardware = "big"', 'name = "big"', r"device\[1\].name: 'big' is taken"),
        ('"opencl"', '"tpu"', r"device\[2\].kind"),
        ("link = { bytes_per_s = 4e9 }", "", r"device\[2\].link: a device needs"),
        ("= 4e9", "= 0", r"device\[2\].link.bytes_per_s: .*1 or more"),
        ("network =", "# ", "network: this key is missing"),
        ('to = "cuda1"', 'to = "cuda9"', r"peer_link\[1\].to: 'cuda9' is not among"),
        ('on = "big"', 'on = "gpu"', r"cost\[2\].on: 'gpu' is not one of"),
        ("seconds = 8.0", "seconds = nan", r"cost\[1\].entries\[2\].seconds: expected a finite"),
        ("seconds = 8.0", "seconds = -1", "0 or more"),
        ("seconds = 0.5", 'seconds = "5 ms"', "expected a number"),
        ("seconds = 0.5", "", r"cost\[3\].seconds: this key is missing"),
        ("bytes = 3200", "bytes = 800", "given twice for 800 bytes"),
        ("float64[10,10]", "real[10]", "expected a dtype and a shape"),
        ("float64[10,10]", "float64[10 10]", "expected a dtype and a shape"),
        ("noise = 0.2", "noise = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_by_file_and_key(old, new, message, tmp_path):
    (tmp_path / "bad.toml").write_text(SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"bad.toml: .*{message}"):
        Machine.load(tmp_path / "bad.toml")


def test_a_file_as_people_save_it(tmp_path):
    data = b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "machine").write_bytes(gzip.compress(data))
    assert hardware_of(Machine.load(tmp_path / "machine")) == hardware_of(Machine.load(SAMPLE))


@pytest.mark.parametrize(
    ("host", "cpus", "gpus"),
    [("attila", 9, 3), ("sirocco", 20, 4), ("hannibal", 5, 3), ("idgraf", 4, 8), ("node0", 1, 1)],
)
def test_each_gpu_of_a_starpu_host_counts_once_and_takes_a_core(host, cpus, gpus):
    machine = real(host)
    assert (machine.cpus, len(machine.devices)) == (cpus, gpus)
    assert {device.kind for device in machine.devices} == {"opencl" if host == "node0" else "cuda"}


def test_starpus_links():
    machine = real("attila")
    for ends, latency, rate in [((0, 3), 10.237367, 5191.265149), ((2, 1), 14.426969, 5297.158728)]:
        assert dataclasses.astuple(machine.link(*ends)) == pytest.approx(
            (latency / 1e6, rate * 1e6)
        )
    assert machine.host_link == Link(0, pytest.approx(6526.729932e6))


def test_each_gpu_has_its_own_entries_and_a_saved_machine_stands_alone(tmp_path):
    imported = real("sirocco")
    for machine in (imported, saved_and_loaded(imported, tmp_path)):
        means = [machine.cost("chol_model_gemm", place, GEMM_960).mean for place in range(3)]
        assert means == pytest.approx([34940.26e-6, 743.4516e-6, 754.5142e-6])
        assert machine.cost("chol_model_gemm", 1, Footprint.of_size(8 * 10**6)).source != "history"
        assert machine.has_cost("chol_model_potrf", 4)
        assert len(machine.peer_links) == 12
    assert real("hannibal").cost("chol_model_gemm", 0, GEMM_960) is None


@pytest.fixture
def box(tmp_path):
    """A StarPU sampling folder of a host with two NUMA nodes and a GPU."""
    (tmp_path / "codelets" / "45").mkdir(parents=True)
    shutil.copy(AXPY, tmp_path / "codelets" / "45")
    counts = "8 # Number of CPUs\n2 # Number of NUMA nodes\n1 # Number of CUDA nodes\n"
    (tmp_path / "box.config").write_text(counts)
    for name in ("box.bandwidth", "box.latency"):
        (tmp_path / name).write_text("0 9 4 nan\n9 0 3 nan\n5 2 0 nan\nnan nan nan nan\n")
    return tmp_path


def test_models_are_read_when_first_needed(box):
    (box / "codelets" / "45" / "broken.box").write_text("45\nmany\n")
    shutil.copy(AXPY, box / "codelets" / "outside.box")
    machine = Machine.from_starpu(box, box, "box")
    assert (machine.cpus, machine.link(0, 1).bytes_per_s) == (7, 4e6)
    assert machine.cost("axpy", 1, Footprint((((512,), "<f8"),))).mean == pytest.approx(5e-6)
    assert machine.cost("../outside", 0, TILE) is machine.cost("\0", 0, TILE) is None
    with pytest.raises(ValueError, match=r"broken\.box, line 2"):
        machine.cost("broken", 0, TILE)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("box.latency", "0 1\n1\n", "box.latency, line 2: this row has 1"),
        ("box.latency", "0 1\n1 0\n", "2 memory nodes, and box.config counts 3"),
        ("box.bandwidth", "0 9 0\n9 0 3\n5 2 0\n", "no value from ram0 to cuda0"),
        ("box.bandwidth", "", "box.bandwidth, line 1: the file ends"),
        ("box.config", "8\n", "Number of CPUs"),
    ],
)
def test_a_bad_bus_file_is_named(name, text, message, box):
    (box / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        Machine.from_starpu(box, box, "box")


def test_an_unknown_host_lists_the_known(box):
    with pytest.raises(FileNotFoundError, match=r"no bus file bux\.config\. Hosts there: box"):
        Machine.from_starpu(box, box, "bux")


def learn(task, label, code, mean, hardware=None, footprint=TILE, quantity="time"):
    key = Key(task, label, code, hardware or cpu_hardware(), "cpu", quantity)
    Store().add([(key, footprint, Summary(3, mean), False)])


def test_the_local_machine_answers_from_the_store(tmp_path):
    name = 'a "b"\\\n\x7f字😀'
    odd = Footprint(
        (((2,), "<M8[ns]"), ((), ">f8"), ((0, 1), "|b1")), (("a b", -1.5),), (("n^2", 4),)
    )
    learn(name, "slow", "old", 9.0)
    learn(name, "slow", "new", 2.0)
    learn(name, "slow", "new", 5.0, quantity="energy")
    learn(name, "slow", "new", 4.0, footprint=odd)
    learn(name, "fast", "new", 1.0)
    learn(name, "fast", "new", 0.1, hardware="another CPU")
    Store().add_rate(cpu_hardware(), "busy_watts", 60)
    local = Machine.local(cuda=0, opencl=0)
    assert (local.cpus, local.cpu_idle_watts) == (cpu.usable_cores(), None)
    assert local.cpu_busy_watts == 60 / local.cpus
    assert local.cost(name, 0, TILE, "slow", "old").mean == 9
    assert local.cost(name, 0, TILE, "slow", "edited") is None
    for machine in (local, saved_and_loaded(local, tmp_path)):
        assert [machine.cost(name, 0, TILE, label).mean for label in (None, "slow")] == [1, 2]
        assert machine.cost(name, 0, TILE, "slow", quantity="energy").mean == 5
        assert machine.cost(name, 0, odd, "slow").source == "history"


def test_the_local_machine_uses_local_imports():
    import_files(Store(), [AXPY], None, local=True, quantity="time")
    estimate = Machine.local(1, 0, 0).cost("axpy", 0, Footprint.of_size(8192), "body", "c0de")
    assert estimate.mean == pytest.approx(20e-6)


def test_local_devices_need_measured_links(tmp_path):
    require("opencl")
    with pytest.raises(RuntimeError, match="link to opencl0"):
        Machine.local(cuda=0, opencl=2)
    device = device_hardware(discovery.find("opencl")[0])
    Store().set_link(cpu_hardware(), device, Link(1e-6, 1e9))
    Store().set_link(device, cpu_hardware(), Link(2e-6, 2e9))
    learn("gemm", "body", "c0de", 3.0, hardware=device)
    local = Machine.local(cuda=0, opencl=2)
    for machine in (local, saved_and_loaded(local, tmp_path)):
        assert (machine.link(0, 2), machine.link(2, 0)) == (Link(1e-6, 1e9), Link(2e-6, 2e9))
        assert [machine.cost("gemm", place, TILE).mean for place in (1, 2)] == [3, 3]
        assert not machine.has_cost("gemm", 0)
