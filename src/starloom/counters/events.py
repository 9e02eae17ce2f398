"""Perf's event names, and the numbers that the kernel knows them by."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from starloom.counters.errors import CounterError, out_of_files, unknown
from starloom.devices.cpu import sysfs_mount

HARDWARE, SOFTWARE, TRACEPOINT, CACHE, RAW = range(5)

_HARDWARE = (
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend idle-cycles-frontend",
    "stalled-cycles-backend idle-cycles-backend",
    "ref-cycles",
)
_SOFTWARE = (
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "",
    "",
    "cgroup-switches",
)
_CLOCKS, _IN_THE_KERNEL = (0, 1), (3, 4, 11)
_CACHES = ("L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node")
_OPERATIONS = (("load", "loads"), ("store", "stores"), ("prefetch", "prefetches"))
_HYBRID = ("cpu_core", "cpu_atom")
_FIELDS = ("config", "config1", "config2")


@dataclass(frozen=True)
class Event:
    type: int
    config: int
    config1: int = 0
    config2: int = 0
    user: bool = True
    kernel: bool | None = None  # None: where allowed
    unit: str = ""
    scale: float = 1.0

    @property
    def only_in_kernel(self) -> bool:
        """Such an event opens without the kernel's side, and then always reads 0."""
        return self.type == TRACEPOINT or (self.type == SOFTWARE and self.config in _IN_THE_KERNEL)

    @property
    def needs_core_pmu(self) -> bool:
        return self.type in (HARDWARE, CACHE, RAW)

    @property
    def pmu(self) -> int:
        """Only events of one PMU can share a group."""
        if self.type in (HARDWARE, CACHE):
            return self.config >> 32 or RAW
        return SOFTWARE if self.type == TRACEPOINT else self.type


def _generic() -> Iterator[tuple[list[str], Event]]:
    for config, names in enumerate(_SOFTWARE):
        yield names.split(), Event(SOFTWARE, config, unit="ns" if config in _CLOCKS else "")
    for config, names in enumerate(_HARDWARE):
        yield names.split(), Event(HARDWARE, config)
    for cache, name in enumerate(_CACHES):
        for operation, (one, many) in enumerate(_OPERATIONS):
            yield [f"{name}-{many}"], Event(CACHE, cache | operation << 8)
            yield [f"{name}-{one}-misses"], Event(CACHE, cache | operation << 8 | 1 << 16)


GENERIC = {name: event for names, event in _generic() for name in names}
PRIMARY_NAMES = [names[0] for names, _ in _generic() if names]


def is_gpu_metric(name: str) -> bool:
    """CUPTI's names are unit__quantity, and none of perf's has two underscores outside a PMU's."""
    return "__" in name and "/" not in name and ":" not in name and name.isprintable()


def split(names: str | Iterable[str]) -> list[str]:
    """Separate at commas, except those inside pmu/a=1,b=2/. Repeats are dropped."""
    texts = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"counters are named by strings, such as 'page-faults', not {names!r}")
    found = (part.strip() for t in texts for part in re.findall(r"(?:/[^/]*/|[^,])+", t))
    return list(dict.fromkeys(filter(None, found)))


def parse(name: str) -> list[Event]:
    """The events whose sum is `name`: one, or one for each kind of core of a hybrid CPU.

    Raises ValueError for an unknown name, and CounterError for one that can't be counted here.
    """
    match = re.fullmatch(r"(.*?)(?:(?::|(?<=/))([uk]+))?", name)
    if not (match and name.isprintable()):
        raise unknown("event", name, GENERIC, "starloom counters list")
    events = _parse(match[1])
    if modifiers := match[2]:
        return [replace(e, user="u" in modifiers, kernel="k" in modifiers) for e in events]
    return events


def _parse(name: str) -> list[Event]:
    if event := GENERIC.get(name):
        hybrid = [int(kind) for pmu in _HYBRID if (kind := _read(_pmus() / pmu / "type"))]
        if event.type == SOFTWARE or len(hybrid) < 2:
            return [event]
        return [replace(event, config=event.config | kind << 32) for kind in hybrid]
    if re.fullmatch(r"r[0-9a-fA-F]{1,16}", name):
        return [Event(RAW, int(name[1:], 16))]
    if match := re.fullmatch(r"(\w[\w.-]*)/([^/]+)/", name):
        return [_of_pmu(match[1], match[2])]
    aliases = pmu_events()
    if owners := [alias.partition("/")[0] for alias in aliases if alias.endswith(f"/{name}/")]:
        return [_of_pmu(pmu, name) for pmu in owners]
    match = re.fullmatch(r"(\w+):(\w{4,})", name)
    if match and match[1] not in GENERIC:
        return [_tracepoint(match[1], match[2])]
    raise unknown("event", name, [*GENERIC, *aliases], "starloom counters list")


def pmu_events() -> list[str]:
    """The names that the kernel publishes, as pmu/name/."""
    paths = sorted(_pmus().glob("*/events/*"))
    return [f"{path.parts[-3]}/{path.name}/" for path in paths if "." not in path.name]


def _of_pmu(pmu: str, terms: str) -> Event:
    folder = _pmus() / pmu
    if not (kind := _read(folder / "type")):
        remedy = "See `starloom counters list`"
        raise CounterError(f"this machine has no PMU named {pmu!r}", remedy, "absent")
    if (folder / "cpumask").exists():
        remedy = "Use `perf stat -a`, or sl.energy for joules"
        raise CounterError(f"the PMU {pmu} counts whole sockets, not threads", remedy, "absent")
    fields, unit, scale = dict.fromkeys(_FIELDS, 0), "", 1.0
    for term in terms.split(","):
        if alias := _read(folder / "events" / term):
            unit = _read(folder / "events" / f"{term}.unit")
            scale = float(_read(folder / "events" / f"{term}.scale") or 1)
        for setting in (alias or term).split(","):
            _apply(folder, setting.strip(), fields)
    config, config1, config2 = fields.values()
    return Event(int(kind), config, config1, config2, unit=unit, scale=scale)


def _apply(pmu: Path, setting: str, fields: dict[str, int]) -> None:
    """Scatter a term's value over the bits that its format file names, such as config:0-7,32-35."""
    key, _, text = setting.partition("=")
    layout = f"{key}:0-63" if key in fields else _read(pmu / "format" / key)
    field, _, spans = layout.partition(":")
    if field not in fields:
        known = [path.name for path in (*pmu.glob("events/*"), *pmu.glob("format/*"))]
        raise unknown(f"event or term of {pmu.name}", key, known, "starloom counters list")
    try:
        value = int(text or "1", 0)
    except ValueError:
        raise ValueError(f"in {pmu.name}/{setting}/, {text!r} is not a number") from None
    for span in spans.split(","):
        first, last = int(span.split("-")[0]), int(span.split("-")[-1])
        mask = (1 << (last - first + 1)) - 1
        fields[field] = fields[field] & ~(mask << first) | (value & mask) << first
        value >>= last - first + 1
    if value:
        raise ValueError(f"in {pmu.name}/{setting}/, the value does not fit in {layout}")


def _tracepoint(system: str, name: str) -> Event:
    folder = Path(sysfs_mount()) / "kernel" / "tracing" / "events"
    if number := _read(folder / system / name / "id"):
        return Event(TRACEPOINT, int(number))
    if os.access(folder, os.R_OK | os.X_OK):
        known = [f"{system}:{path.name}" for path in folder.glob(f"{system}/*")]
        raise unknown("tracepoint", f"{system}:{name}", known, "perf list tracepoint")
    remedy = "Mount tracefs there, and run as root"
    raise CounterError(f"tracepoints are listed in {folder}, which is closed", remedy, "permission")


def has_core_pmu() -> bool | None:
    """Whether the kernel drives the cores' own counters. None if sysfs does not say."""
    try:
        names = os.listdir(_pmus())
    except OSError:
        return None
    # Arm's are named after the core, and list the CPUs that they serve.
    return any(name.startswith("cpu") or (_pmus() / name / "cpus").exists() for name in names)


def _pmus() -> Path:
    return Path(sysfs_mount()) / "bus" / "event_source" / "devices"


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except ValueError:
        return ""
    except OSError as error:
        if refusal := out_of_files(error):
            raise refusal from None
        return ""
