"""Temperature, clocks, power and throttling of one device."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from starloom.devices.base import Device
from starloom.energy.accumulator import Accumulator
from starloom.energy.discovery import meters_of
from starloom.energy.meter import Health, read_number, read_text, sysfs
from starloom.signals import RLock

_CPU_CHIPS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")
_THROTTLE_COUNTS = {
    "core_throttle_count": "core thermal",
    "package_throttle_count": "package thermal",
    "core_power_limit_count": "core power limit",
    "package_power_limit_count": "package power limit",
}


class Sensors:
    """Reads an accelerator or, for None, the CPUs.

    CPUs have counters in place of present values, so their power and throttle reasons cover the
    time since the previous reading, or since this object was made.
    """

    def __init__(self, device: Device | None = None) -> None:
        self.meters, self.missing = meters_of(device)
        self._is_cpu = device is None or device.is_cpu
        self._lock = RLock()
        self._accumulators = [Accumulator(meter) for meter in self.meters]
        self._since_s = time.monotonic()
        self._throttles = _throttle_counts() if self._is_cpu else {}

    def watts(self) -> float | None:
        with suppress(OSError):
            present = [meter.watts() for meter in self.meters]
            if present and None not in present:
                return sum(filter(None, present))
        with self._lock:
            seconds = time.monotonic() - self._since_s
            if seconds < 10 * max((meter.period_s for meter in self.meters), default=0):
                return None
            ended = self._accumulators
            self._accumulators = [Accumulator(meter) for meter in self.meters]
            self._since_s += seconds
            for accumulator in ended:
                accumulator.read(insist=True)
        if any(accumulator.failure for accumulator in ended):
            return None
        return sum(accumulator.joules for accumulator in ended) / seconds or None

    def read(self) -> Health:
        """The temperature, clocks, power and throttle reasons, as an `sl.energy.Health`."""
        if not self._is_cpu:
            return replace(self.meters[0].health() if self.meters else Health(), watts=self.watts())
        with self._lock:
            before, now = self._throttles, _throttle_counts()
            self._throttles = now
        reasons = tuple(why for why in now if now[why] > before.get(why, now[why]))
        clocks_khz = _numbers(_cpus(), "cpu[0-9]*/cpufreq/scaling_cur_freq")
        return Health(
            temperature_c=max(_cpu_temperatures(), default=None),
            clock_mhz=sum(clocks_khz) / len(clocks_khz) / 1e3 if clocks_khz else None,
            watts=self.watts(),
            throttle_reasons=reasons if now else None,
        )


def _cpus() -> Path:
    return sysfs() / "devices" / "system" / "cpu"


def _numbers(folder: Path, pattern: str) -> list[int]:
    values = []
    for path in folder.glob(pattern):
        with suppress(OSError):
            values.append(read_number(path))
    return values


def _cpu_temperatures() -> list[float]:
    millidegrees = []
    for chip in (sysfs() / "class" / "hwmon").glob("hwmon*"):
        with suppress(OSError):
            if read_text(chip / "name") in _CPU_CHIPS:
                millidegrees += _numbers(chip, "temp*_input")
    return [value / 1e3 for value in millidegrees]


def _throttle_counts() -> dict[str, int]:
    return {
        reason: sum(counts)
        for file, reason in _THROTTLE_COUNTS.items()
        if (counts := _numbers(_cpus(), f"cpu[0-9]*/thermal_throttle/{file}"))
    }
