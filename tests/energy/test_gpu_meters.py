"""NVML and AMD SMI: the logic on stand-ins, and the real meter where there is a GPU."""

import sys
import time
from types import SimpleNamespace

import numpy as np
import outside
import pytest
from device_tasks import require
from doubles.fake_meters import FakeAmdSmi, FakeNvml

from starloom import energy
from starloom.devices import discovery


def device(**details):
    return SimpleNamespace(kind="cuda", name="card", is_cpu=False, details=details)


def nvidia(number, **answers):
    return {
        "UUID": f"GPU-0000000{number}-aaaa-bbbb-cccc-dddddddddddd",
        "PciInfo": SimpleNamespace(busId=f"00000000:{number}B:00.0"),
        "TotalEnergyConsumption": 1000,
        "PowerUsage": 70_000,
    } | answers


@pytest.fixture
def with_nvml(monkeypatch):
    real = outside.module("pynvml")
    return lambda *gpus: monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(real, *gpus))


def test_a_gpu_is_matched_by_uuid_or_pci_address(with_nvml):
    with_nvml(nvidia(1), nvidia(2))
    for details in (
        {"uuid": "00000002-aaaa-bbbb-cccc-dddddddddddd"},
        {"uuid": None, "pci_bus_id": "0000:2B:00.0"},
    ):
        assert [m.name for m in energy.meters_of(device(**details)).meters] == ["gpu-0000:2b:00.0"]
    unmatched = energy.meters_of(device(pci_bus_id="0000:3B:00.0"))
    assert not unmatched.meters
    assert "0000:3b:00.0" in unmatched.missing[0].why
    assert not energy.meters_of(device()).meters


def test_an_opencl_gpus_address(with_nvml):
    outside.module("pyopencl")
    from starloom.devices.opencl import _pci_address

    place = SimpleNamespace(bus=-63, device=0, function=0)  # AMD's are signed bytes
    amd = SimpleNamespace(extensions="cl_amd_device_attribute_query", topology_amd=place)
    numbers = {"pci_bus_id_nv": 0x2B, "pci_slot_id_nv": 8, "pci_domain_id_nv": 1}
    card = SimpleNamespace(extensions="cl_nv_device_attribute_query", **numbers)
    assert (_pci_address(amd), _pci_address(card)) == ("c1:00.0", "0001:2b:01.0")

    twins = [nvidia(n, PciInfo=SimpleNamespace(busId=f"0000000{n}:C1:00.0")) for n in (1, 2)]
    with_nvml(twins[1])
    assert energy.meters_of(device(pci_bus_id="c1:00.0")).meters
    with_nvml(*twins)
    assert not energy.meters_of(device(pci_bus_id="c1:00.0")).meters


def test_a_mig_slice_has_no_meter_of_its_own(with_nvml):
    with_nvml(nvidia(1, MigMode=[1, 1]))
    found = energy.meters_of(device(uuid="ffff", pci_bus_id="0000:1b:00.0"))
    assert not found.meters
    assert "slice" in found.missing[0].why


def test_nvml_counters_fallback_and_refusals(with_nvml):
    counted, old = nvidia(1), nvidia(2, TotalEnergyConsumption=None)
    with_nvml(counted, old, nvidia(3, TotalEnergyConsumption=None, PowerUsage=None), 4)
    found = energy.find("gpu")
    with energy.measure(meters=found.meters) as m:
        counted["TotalEnergyConsumption"] += 250_000
        time.sleep(0.2)
    assert m.by_domain["gpu-0000:1b:00.0"] == pytest.approx(250)
    assert m.watts_by_domain["gpu-0000:2b:00.0"] == pytest.approx(70, rel=0.2)
    assert m.integrated == ["gpu-0000:2b:00.0"]
    assert [item.cause for item in found.missing[:2]] == ["absent", "permission"]


def test_nvml_health(with_nvml):
    real = sys.modules["pynvml"]
    field = real.c_nvmlFieldValue_t()
    field.value.uiVal = 310_000
    clocks = {real.NVML_CLOCK_SM: 1410, real.NVML_CLOCK_MEM: 2619}
    with_nvml(
        nvidia(
            1,
            FieldValues=lambda ids: [{real.NVML_FI_DEV_POWER_INSTANT: field}[i] for i in ids],
            Temperature={real.NVML_TEMPERATURE_GPU: 71}.get,
            ClockInfo=clocks.get,
            CurrentClocksEventReasons=real.nvmlClocksEventReasonSwPowerCap
            | real.nvmlClocksEventReasonGpuIdle,
        ),
        nvidia(2),
    )
    full, bare = (energy.Sensors(device(pci_bus_id=f"{n}b:00.0")).read() for n in (1, 2))
    assert full == energy.Health(71, 1410, 2619, 310, ("power cap",))
    assert bare == energy.Health(watts=70)


def test_the_real_binding_with_no_driver_is_explained():
    outside.module("pynvml")
    found = energy.find("gpu")
    assert found.meters or "nvidia-smi" in found.missing[0].remedy


@pytest.mark.parametrize("key", ["energy_accumulator", "power"])
def test_amd_counters(monkeypatch, key):
    def amd(address, count, watts, **answers):
        return {
            "gpu_device_bdf": address,
            "energy_count": {key: count, "counter_resolution": 15.3},
            "power_info": {"current_socket_power": "N/A", "average_socket_power": watts},
        } | answers

    counted = amd("0000:c1:00.0", 5, 90, temp_metric=66, clock_info=lambda _: {"clk": 1700})
    stuck, second_die = amd("0000:c2:00.0", 5, 40), amd("0000:c3:00.0", 0, 0)
    split = [amd(f"0000:c4:00.{n}", 5, 10) for n in range(2)]
    monkeypatch.setitem(sys.modules, "amdsmi", FakeAmdSmi(counted, stuck, second_die, *split))
    found = energy.find("gpu")
    with energy.measure(meters=[meter for meter in found.meters if meter.source == "amdsmi"]) as m:
        counted["energy_count"][key] += 10**7
        time.sleep(0.2)
    assert m.by_domain["gpu-0000:c1:00.0"] == pytest.approx(153)
    assert m.watts_by_domain["gpu-0000:c2:00.0"] == pytest.approx(40, rel=0.2)
    assert m.integrated == ["gpu-0000:c2:00.0", "gpu-0000:c4:00.0"]
    assert "other die" in found.missing[-1].remedy
    assert not energy.meters_of(device(pci_bus_id="0000:c4:00.1")).meters
    health = energy.Sensors(device(pci_bus_id="0000:C1:00.0")).read()
    assert health == energy.Health(66, 1700, 1700, 90, None)


@pytest.mark.needs_driver
def test_on_a_gpu_energy_agrees_with_integrated_power():
    require("cuda")
    import cupy

    found = energy.meters_of(discovery.find("cuda")[0])
    assert found.meters, found.missing
    a = cupy.ones((4096, 4096), np.float32)

    def work(seconds):
        samples = [(time.monotonic(), found.meters[0].watts())]
        while samples[-1][0] < samples[0][0] + seconds:
            a @ a
            cupy.cuda.Device().synchronize()
            samples.append((time.monotonic(), found.meters[0].watts()))
        return np.transpose(samples)

    work(2)  # some GPUs report a mean over the last second
    with energy.measure(meters=found.meters) as m:
        times, watts = work(10)
    assert m.joules == pytest.approx(np.trapezoid(watts, times), rel=0.05)
    assert not m.too_short
    assert not m.integrated
