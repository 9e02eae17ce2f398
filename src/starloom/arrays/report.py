"""What `starloom run --explain` ends with: the lines whose array operations cost most."""

import linecache
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from starloom._core import arrays as native
from starloom.arrays import device_times
from starloom.data import budget
from starloom.runtime.hooks import line_of
from starloom.text import printable, table

_MOST_LINES = 12
_LEAST_SHARE = 0.02  # of a line's own time, for a reason to be given
_WIDEST_SOURCE = 60
_LEAST_GATHERED = 1 << 20  # bytes

_started = 0.0


@dataclass
class _Line:
    """In seconds, and by cause."""

    busy: float = 0.0
    on_device: float = 0.0
    in_numpy: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    waited: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    waits: Counter[str] = field(default_factory=Counter)
    gathered_bytes: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> float:
        return self.busy + self.on_device + sum([*self.in_numpy.values(), *self.waited.values()])


def start() -> None:
    global _started
    _started = time.perf_counter()
    native.time_lines(True)


def text() -> str:
    native.wait_for_started()
    lines = _lines()
    heading = f"The program ran for {time.perf_counter() - _started:.3f} s."
    if (spill := budget.traffic()).written_bytes or spill.read_bytes:
        heading += (
            f" Its arrays did not fit the memory budget: {spill.written_bytes / 1e6:,.0f} MB went"
            f" to the spill file and {spill.read_bytes / 1e6:,.0f} MB came back, which took the"
            f" workers {spill.seconds:.3f} s."
        )
    launches, uploaded, downloaded = native.device_counts()
    if launches:
        heading += (
            f" A device ran {launches:,} of its kernels: {uploaded / 1e6:,.1f} MB went there and"
            f" {downloaded / 1e6:,.1f} MB came back."
        )
    worst = sorted(lines, key=lambda place: -lines[place].total)[:_MOST_LINES]
    if not worst:
        return f"{heading} It had no operations on arrays large enough to time."
    rows, reasons = (
        [("Line", "Fused", *["Device"] * bool(launches), "In NumPy", "Waiting", "Source")],
        [],
    )
    for file, number in worst:
        line, name = lines[file, number], f"{os.path.basename(file)}:{number}"
        fused = [line.busy, line.on_device] if launches else [line.busy]
        times = [*fused, sum(line.in_numpy.values()), sum(line.waited.values())]
        source = linecache.getline(file, number).strip()[:_WIDEST_SOURCE]
        rows.append((name, *(f"{each * 1e3:.1f}" if each else "-" for each in times), source))
        reasons += [printable(f"{name} {reason}") for reason in _reasons(line)]
    heading += " These lines cost most, in milliseconds. Fused time is summed over the workers."
    reasons += [
        printable(f"{os.path.basename(file)}:{number} ")
        + printable(f"gathered {size / 1e6:,.1f} MB on every rank: {cause}.")
        for (file, number), line in sorted(lines.items())
        for cause, size in line.gathered_bytes.items()
        if size >= _LEAST_GATHERED
    ]
    reasons += sorted(map(printable, device_times.notes))
    return "\n".join([heading, "", *table(rows, right=range(1, len(rows[0]) - 1)), "", *reasons])


def _lines() -> dict[tuple[str, int], _Line]:
    lines: dict[tuple[str, int], _Line] = defaultdict(_Line)
    for code, instruction, busy_ns, delays in native.line_times():
        line = lines[code.co_filename, line_of(code, instruction)]
        line.busy += busy_ns / 1e9
        for cause, count, wait_ns, numpy_ns, gathered in delays:
            line.gathered_bytes[cause] += gathered
            line.waits[cause] += count
            line.waited[cause] += wait_ns / 1e9
            line.in_numpy[cause] += numpy_ns / 1e9
    for (site, instruction), seconds in device_times.seconds_by_site.items():
        if site:
            lines[site.co_filename, line_of(site, instruction)].on_device += seconds
    return {place: line for place, line in lines.items() if line.total or +line.gathered_bytes}


def _reasons(line: _Line) -> list[str]:
    least = _LEAST_SHARE * line.total
    reasons = [
        f"fell back to NumPy's own code for {cause}: this call has no tiled form."
        for cause, seconds in line.in_numpy.items()
        if seconds > least
    ]
    for cause, seconds in line.waited.items():
        if seconds > least:
            times = "once" if line.waits[cause] == 1 else f"{line.waits[cause]:,} times"
            reasons.append(f"waited {times} for earlier work: {cause}.")
    return reasons
