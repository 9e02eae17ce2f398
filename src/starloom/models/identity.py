"""What a model is filed under: a name for the hardware."""

import os
from functools import cache

from starloom.devices.base import Device

_CPU_INFO = "/proc/cpuinfo"
# Virtual machines give many generations one name, and Arm gives none.
_GENERATION = ("cpu family", "model", "CPU implementer", "CPU part")


@cache
def cpu_hardware() -> str:
    """Such as "AMD EPYC 7B13 (x86_64 25/1)"."""
    facts = {}
    try:
        with open(_CPU_INFO, errors="replace") as lines:
            for line in lines:
                if not line.strip():  # the first core's block is enough, and all are slow to read
                    break
                name, _, value = line.partition(":")
                facts[name.strip()] = " ".join(value.split())
    except OSError:
        pass
    generation = "/".join(facts[name] for name in _GENERATION if name in facts)
    details = f"{os.uname().machine} {generation}".strip()
    return f"{facts.get('model name') or facts.get('cpu') or 'CPU'} ({details})"


def device_hardware(device: Device) -> str:
    """Such as "NVIDIA H100 80GB HBM3 (cuda)". Identical devices share it."""
    driver = " ".join(filter(None, [device.kind, device.details.get("platform")]))
    return f"{' '.join(device.name.split())} ({driver})"
