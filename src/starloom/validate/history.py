"""Keeps each device's past figures, and gives the performance models their first rates."""

import statistics
from collections import defaultdict
from dataclasses import astuple
from zlib import crc32

from starloom.models import Link, Store, cpu_hardware
from starloom.validate.engines.base import Engine
from starloom.validate.plan import LINK_MODULES, Action
from starloom.validate.results import Result
from starloom.validate.verdict import Rules, is_comparable

_RECENT = 9
_NEW_START = 0.0  # stored in place of a figure: what came before it no longer counts


class History:
    def __init__(self, host: str, ranks_on_host: int, forget: bool) -> None:
        self._store = Store()
        self._host, self._ranks_on_host, self._forget = host, ranks_on_host, forget
        self._usual: dict[tuple[str, str], float | None] = {}
        self._good: list[tuple[Action, Engine, Result]] = []

    def usual(self, action: Action, engine: Engine, result: Result) -> float | None:
        """The median of the device's latest good figures for this very load, before this run."""
        key = self._key(action, engine, result)
        if key not in self._usual:
            figures = [] if self._forget else self._store.rates(*key)[-_RECENT:]
            while _NEW_START in figures:
                del figures[: figures.index(_NEW_START) + 1]
            self._usual[key] = statistics.median(figures) if figures else None
        return self._usual[key]

    def note(self, action: Action, engine: Engine, result: Result, rules: Rules) -> None:
        """A wrong or slow run is left out, so that a fault does not become the norm."""
        if not (action.is_timed and is_comparable(action, result)):
            return
        figure = result.figure(action) or 0
        is_slow = result.straggler or figure <= rules.of_history * (result.history or 0)
        if result.completed and result.correct and not (is_slow or result.speed == "missed"):
            self._good.append((action, engine, result))

    def save(self) -> None:
        figures = defaultdict[tuple[str, str], list[float]](list)
        for action, engine, result in self._good:
            figures[self._key(action, engine, result)].append(result.figure(action) or 0)
        for key, values in figures.items():
            if self._forget:
                self._store.add_rate(*key, _NEW_START)
            self._store.add_rate(*key, statistics.median(values))
        self._seed_models()

    def _seed_models(self) -> None:
        flops = defaultdict[tuple[str, str], float](float)
        links = defaultdict[tuple[str, str], list[Link]](list)
        for action, engine, result in self._good:
            rate = (result.rate or 0) * 1e9
            if action.gemm:
                key = engine.hardware, f"flops/{action.gemm.precision}"
                flops[key] = max(flops[key], rate / (engine.threads or 1))
            elif action.module in LINK_MODULES and result.latency_s is not None:
                ends = cpu_hardware(), engine.hardware
                ends = ends if action.module == "upload" else (ends[1], ends[0])
                links[ends].append(Link(result.latency_s, rate))
        for key, best in flops.items():
            if self._forget or best > max(self._store.rates(*key)[-1:], default=0):
                self._store.add_rate(*key, best)
        for ends, measured in links.items():
            middle = sorted(measured, key=lambda link: link.bytes_per_s)[len(measured) // 2]
            self._store.set_link(*ends, middle)

    def _key(self, action: Action, engine: Engine, result: Result) -> tuple[str, str]:
        """Only the same load under the same conditions is comparable."""
        load: tuple[object, ...] = (
            action.gemm and astuple(action.gemm),
            (action.copy_bytes, action.hot_calls, action.copy_matrix, action.parallel),
            (engine.threads, self._ranks_on_host),
        )
        if action.traffic:
            load += (astuple(action.traffic), result.peer, result.company)
        what = f"{action.module}/{crc32(repr(load).encode()):08x}"
        return engine.hardware, f"validate/{self._host}/{engine.identity}/{what}"
