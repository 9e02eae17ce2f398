"""The options that every run has, checked, with the environment's defaults."""

import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass

from starloom._core.setup import OBJECTIVES
from starloom.devices.registry import back_end_of
from starloom.runtime.policy import Policy

SCHEDULERS = ("auto", "eager", "ws", "dmda", "dmdas", "heteroprio")
CALIBRATION = ("auto", "force", "freeze")
MAX_WORKERS = 4096
MAX_DEVICES = 63
DEFAULT_WINDOW = 8192

StrPath = str | os.PathLike[str]
_CALIBRATION_NUMBERS = {"0": "freeze", "1": "auto", "2": "force"}


@dataclass(kw_only=True, repr=False)
class Options:
    cpus: int | None
    scheduler: str | Policy
    objective: str
    calibrate: str | None
    window: int

    def __post_init__(self) -> None:
        self.cpus = checked_limit("cpus", self.cpus, 0, MAX_WORKERS)
        self.window = _count("window", self.window, 1, 2**30)
        _choose("objective", self.objective, OBJECTIVES)
        if isinstance(self.scheduler, str):
            _choose("scheduler", self.scheduler, SCHEDULERS)
        elif isinstance(self.scheduler, type) or not isinstance(self.scheduler, Policy):
            raise ValueError(
                f"unknown scheduler {self.scheduler!r}; give one of {', '.join(SCHEDULERS)} "
                "by name, or an object with a place(task, workers) method"
            )
        if self.objective != "time" and self.scheduler != "auto":
            raise ValueError(f"objective={self.objective!r} needs the scheduler 'auto'")
        if self.calibrate is not None:
            _choose("calibrate", self.calibrate, CALIBRATION)
        else:
            self.calibrate = default_calibration()


def default_calibration() -> str:
    wish = os.environ.get("STARLOOM_CALIBRATE", "").strip().lower() or "auto"
    _choose("STARLOOM_CALIBRATE", wish := _CALIBRATION_NUMBERS.get(wish, wish), CALIBRATION)
    return wish


def _choose(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


def _count(name: str, value: int, least: int, most: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= count <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {count}")
    return count


def device_counts(devices: Mapping[str, int | None] | None, **named: int | None) -> dict[str, int]:
    """`devices=`, joined with the arguments `cuda=` and `opencl=`. A count of None is left out."""
    if not (devices is None or isinstance(devices, Mapping)):
        raise TypeError(f'devices must be a dict, as in devices={{"cuda": 1}}, not {devices!r}')
    counts = {}
    for kind, count in (*named.items(), *(devices or {}).items()):
        back_end_of(kind)
        if count is not None:
            if kind in counts:
                raise ValueError(f"the number of {kind} devices is given twice")
            counts[kind] = _count(kind, count, 0, MAX_DEVICES)
    return counts


def checked_limit(name: str, value: int | None, least: int, most: int) -> int | None:
    return None if value is None else _count(name, value, least, most)
