"""The arguments of `sl.Runtime` that turn extensions on, checked."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

from starloom.devices.discovery import Counts
from starloom.runtime.options import Options, StrPath, checked_limit

if TYPE_CHECKING:
    from starloom.simulation import Machine

_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass(kw_only=True, repr=False)
class AllOptions(Options):
    devices: Counts
    device_memory: int | None
    memory: int | None
    spill_dir: StrPath | None
    trace: StrPath | None
    counters: Iterable[str]
    comm: object
    comm_memory: int | None
    simulate: "Machine | None"
    sample_log: StrPath | None
    check: bool
    progress: bool
    stall_s: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.measures_energy = True  # if there are meters
        self.device_memory = _bytes("device_memory", self.device_memory)
        self.memory = _bytes("memory", self.memory)
        if not (self.spill_dir is None or isinstance(self.spill_dir, str | os.PathLike)):
            raise TypeError(f"spill_dir must be a path, not {self.spill_dir!r}")
        self.comm_memory = _bytes("comm_memory", self.comm_memory)
        self.stall_s = None if self.stall_s is None else _seconds("stall_s", self.stall_s)
        self.check = _switch("check", self.check, "STARLOOM_CHECK")
        self.trace = _path("trace", self.trace, "STARLOOM_TRACE")
        self.sample_log = _path("sample_log", self.sample_log, "STARLOOM_SAMPLE_LOG")
        counters = self.counters
        if counters and not isinstance(counters, Iterable):
            raise TypeError(f'counters takes names of events, as ["page-faults"], not {counters!r}')
        self.counters = tuple([counters] if isinstance(counters, str) else counters or ())
        if self.simulate is not None:
            self._check_simulation()

    def _check_simulation(self) -> None:
        from starloom.simulation import Machine

        if not isinstance(self.simulate, Machine):
            raise TypeError(
                f"simulate takes an sl.Machine, as from sl.Machine.load, not {self.simulate!r}"
            )
        if self.comm is not None:
            raise ValueError("a simulation runs in one process; give the machine nodes, not comm")
        if self.counters:
            raise ValueError("a simulation runs no code, so it has no counters")
        if self.simulate.nodes > 1 and not isinstance(self.scheduler, str):
            raise ValueError("a policy written in Python can be simulated on one node only")


def _path(name: str, value: StrPath | None, variable: str) -> StrPath | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    return (os.environ.get(variable) or None) if value is None else value


def _switch(name: str, value: bool, variable: str) -> bool:
    """The environment can turn it on, since the argument's default can't be told from False."""
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    wish = os.environ.get(variable, "").strip().lower()
    if wish not in _YES + _NO:
        raise ValueError(f"{variable} must be 1 or 0, not {wish!r}")
    return bool(value) or wish in _YES


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None for off, not {value!r}")
    return float(value)


def _bytes(name: str, value: float | None) -> int | None:
    is_whole = isinstance(value, float) and value.is_integer()  # such as 2e9
    return checked_limit(name, int(value) if is_whole else value, 1, 2**62)  # type: ignore[arg-type]
