"""Whether the dies of a package have RAPL counters of their own."""

import re

from starloom.energy.meter import read_text, sysfs

_AMD_AND_HYGON = (2, 9)  # the kernel's numbers


def share_a_counter() -> bool | None:
    """AMD's do, but some kernels list the counter once for each die. None if sysfs does not say."""
    try:
        vendor = re.search(r",ven([0-9A-F]{4})", read_text(sysfs() / "devices/system/cpu/modalias"))
    except OSError:
        return None
    return vendor and int(vendor[1], 16) in _AMD_AND_HYGON
