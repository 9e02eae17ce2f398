"""What a run will do: its actions, and the command line's changes to them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from starloom.validate.errors import BadInput
from starloom.validate.gemm import Gemm
from starloom.validate.traffic.plans import Copies, Patterns, Traffic

TRAFFIC_MODULES = ("babel", "mem", "pebb", "pbqt")
RVS_MODULES = ("perf", "gst", "iet", *TRAFFIC_MODULES)
UNSUPPORTED_RVS_MODULES = ("edp", "gm", "gpup", "peqt", "pesm", "pulse", "rcqt", "smqt", "tst")
LINK_MODULES = ("upload", "download")


@dataclass(frozen=True)
class Action:
    name: str
    module: str  # one of RVS's, or the default suite's "memory", "upload" and "download"
    where: str = "the default suite"
    unsupported: str | None = None  # why no device can run it
    unknown_keys: tuple[str, ...] = ()

    type: str | None = None  # as the file spells it
    gemm: Gemm | None = None
    copy_bytes: int = 0  # the size of each copy in a bandwidth load
    traffic: Traffic | None = None  # of one of TRAFFIC_MODULES

    target: float = 0.0  # in `unit`; 0 is none
    tolerance: float = 0.0
    max_violations: int = 0

    duration_ms: float = 0.0
    duration_is_limit: bool = False  # it ends a perf burst, too
    ramp_ms: float = 0.0
    interval_ms: float = 1000.0
    wait_ms: float = 0.0
    hot_calls: int = 0
    warm_calls: int = 0
    copy_matrix: bool = False
    count: int = 1  # 0 is endless
    parallel: bool = False

    check_every_batch: bool = False
    inject_every: int = 0  # checks; 0 is never
    inject_count: int = 0

    ids: tuple[int, ...] = ()  # empty: all
    indexes: tuple[int, ...] = ()
    pci_device: int = 0
    family: str | None = None  # the default suite has its own actions for each `Engine.family`

    @property
    def threshold(self) -> float:
        return self.target if self.module == "perf" else self.target * (1 - self.tolerance)

    @property
    def is_timed(self) -> bool:
        """Whether it has a figure to judge, besides its answers."""
        traffic = self.traffic
        return traffic.timed if isinstance(traffic, Copies) else not isinstance(traffic, Patterns)

    @property
    def peer_ids(self) -> tuple[int, ...]:
        return self.traffic.peer_ids if isinstance(self.traffic, Copies) else ()

    @property
    def rate_unit(self) -> str:
        return "GFLOP/s" if self.gemm else "GB/s"

    @property
    def unit(self) -> str:
        """The unit of the figure that is judged."""
        return "W" if self.module == "iet" else self.rate_unit

    def as_dict(self) -> dict[str, Any]:
        facts: dict[str, Any] = dict.fromkeys(("m", "n", "k"))
        if gemm := self.gemm:
            facts = {
                "type": self.type,
                **{name: getattr(gemm, name) for name in ("m", "n", "k", "batch")},
                "flop_per_call": gemm.flop,
                **{name: getattr(gemm, name) for name in ("transa", "transb", "alpha", "beta")},
                **{f"ld{name}": x.leading for name, x in zip("abc", gemm.layouts, strict=True)},
                "hot_calls": self.hot_calls,
                "copy_matrix": self.copy_matrix,
            }
        if self.traffic:
            facts |= asdict(self.traffic)
        if gemm or self.copy_bytes or self.traffic:
            facts |= {
                "duration_ms": round(self.duration_ms),
                "count": self.count,
                "parallel": self.parallel,
                "target": self.target,
                "pass_threshold": float(f"{self.threshold:.12g}"),
                "unit": self.unit,
                "max_violations": self.max_violations,
                "unknown_keys": list(self.unknown_keys),
            }
        return facts


def select(actions: Sequence[Action], wanted: Sequence[str]) -> list[Action]:
    """The actions that `wanted` gives by name or position, in the plan's order."""
    positions = set()
    for word in wanted:
        named = {i for i, action in enumerate(actions) if action.name == word}
        if not (named := named or {i for i in range(len(actions)) if str(i) == word}):
            names = ", ".join(action.name for action in actions[:20])
            raise BadInput(
                f"no action has the name or position {word!r}. "
                f"Positions go from 0 to {len(actions) - 1}, and the names start: {names}"
            )
        positions |= named
    return [action for i, action in enumerate(actions) if i in positions or not wanted]


def override(
    action: Action, duration_s: float | None, parallel: bool | None, any_device: bool
) -> Action:
    if duration_s is not None:
        duration_ms = duration_s * 1000
        ramp_ms = min(action.ramp_ms, duration_ms)
        action = replace(action, duration_ms=duration_ms, ramp_ms=ramp_ms, duration_is_limit=True)
    if parallel is not None:
        action = replace(action, parallel=parallel)
    if any_device and isinstance(action.traffic, Copies):
        action = replace(action, traffic=replace(action.traffic, peer_ids=()))
    return replace(action, ids=(), indexes=()) if any_device else action
