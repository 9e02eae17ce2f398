"""NVIDIA GPUs, through NVML."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from starloom.energy.meter import Health, Meter, Missing, canonical_pci

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/dxg")
_POWER_INSTANT = 186  # nvmlDeviceGetPowerUsage is a mean over one second on recent GPUs
_SM_CLOCK, _MEMORY_CLOCK, _GPU_TEMPERATURE = 1, 2, 0
_THROTTLE_BITS = {  # without the bits for idling and for clocks that the user chose
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class NvmlMeter(Meter):
    source = "nvml"
    kind = "gpu"
    period_s = 0.1

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self.uuid = nvml.nvmlDeviceGetUUID(handle)
        self.pci_bus_id = canonical_pci(getattr(self._optional("PciInfo"), "busId", None))
        self.name = f"gpu-{self.pci_bus_id or self.uuid}"
        self.partitioned = bool((self._optional("MigMode") or [0])[0])
        self.has_counter = self._optional("TotalEnergyConsumption") is not None
        fields = self._optional("FieldValues", [_POWER_INSTANT])
        self._has_instant = fields is not None and fields[0].nvmlReturn == 0
        self.has_power = self._has_instant or self._optional("PowerUsage") is not None

    def _get(self, what: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)
        except self._nvml.NVMLError as error:
            raise OSError(f"NVML: {error}") from None

    def _optional(self, what: str, *arguments: object) -> Any:
        try:
            return self._get(what, *arguments)
        except (OSError, AttributeError):
            return None

    def joules(self) -> float | None:
        return self._get("TotalEnergyConsumption") * 1e-3 if self.has_counter else None

    def watts(self) -> float | None:
        if self._has_instant:
            field = self._get("FieldValues", [_POWER_INSTANT])[0]
            if field.nvmlReturn == 0:
                return float(field.value.uiVal) * 1e-3
        return self._get("PowerUsage") * 1e-3 if self.has_power else None

    def health(self) -> Health:
        bits = self._optional("CurrentClocksEventReasons")
        if bits is None:  # the name before driver 535
            bits = self._optional("CurrentClocksThrottleReasons")
        temperature = self._optional("TemperatureV", _GPU_TEMPERATURE)
        if temperature is None:
            temperature = self._optional("Temperature", _GPU_TEMPERATURE)
        reasons = tuple(reason for bit, reason in _THROTTLE_BITS.items() if (bits or 0) & bit)
        return Health(
            temperature_c=temperature,
            clock_mhz=self._optional("ClockInfo", _SM_CLOCK),
            memory_clock_mhz=self._optional("ClockInfo", _MEMORY_CLOCK),
            throttle_reasons=None if bits is None else reasons,
        )


def find() -> Iterator[Meter | Missing]:
    # Importing the binding takes 30 ms, so look for the driver first.
    if "pynvml" not in sys.modules and not any(map(os.path.exists, _DRIVER_NODES)):
        yield Missing("nvidia", "there is no NVIDIA driver", "Check that `nvidia-smi` works")
        return
    try:
        nvml = import_module("pynvml")
    except ImportError:
        yield Missing("nvidia", "nvidia-ml-py is not installed", "pip install nvidia-ml-py")
        return
    yield from _gpus(nvml)


@cache
def _gpus(nvml: Any) -> list[Meter | Missing]:
    try:
        nvml.nvmlInit()  # never shut down: the meters last as long as the process
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        return [_refusal(nvml, "nvidia", error)]
    found: list[Meter | Missing] = []
    for index in range(count):  # only to enumerate: NVML's order is not CUDA's
        try:
            meter = NvmlMeter(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError as error:
            found.append(_refusal(nvml, f"nvidia GPU {index}", error))
            continue
        why = "NVML reports neither energy nor power for it"
        unmetered = Missing(meter.name, why, "Use an external meter")
        found.append(meter if meter.has_counter or meter.has_power else unmetered)
    return found or [Missing("nvidia", "NVML sees no GPU", "Check that `nvidia-smi` works")]


def _refusal(nvml: Any, what: str, error: Any) -> Missing:
    if error.value == nvml.NVML_ERROR_NO_PERMISSION:
        return Missing(what, "NVML needs permission", "Get access to /dev/nvidia*", "permission")
    return Missing(what, f"NVML says: {error}", "Check that `nvidia-smi` works")
