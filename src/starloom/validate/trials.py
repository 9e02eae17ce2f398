"""Which devices, or pairs of them, an action runs on, and which of those run at once."""

from collections.abc import Sequence
from typing import NamedTuple

from starloom.validate.engines.base import Engine
from starloom.validate.errors import Unsupported
from starloom.validate.plan import Action
from starloom.validate.traffic.plans import Copies, Stream

_LINK_NAMES = {2: "PCIe", 4: "xGMI"}


class Trial(NamedTuple):
    engine: Engine
    peer: Engine | None = None


Turn = list[Trial]


def trials_of(action: Action, own: Sequence[Engine], devices: Sequence[Engine]) -> list[Trial]:
    """One for each of `own` that the action selects, or for pbqt one for each of its peers."""
    selected = [
        engine
        for engine in own
        if action.family in (None, engine.family)
        and engine.gpu_id in (action.ids or [engine.gpu_id])
        and engine.index in (action.indexes or [engine.index])
        and action.pci_device in (0, engine.pci_device)
    ]
    if action.module != "pbqt" or not isinstance(plan := action.traffic, Copies):
        return [Trial(engine) for engine in selected]
    devices = devices[: plan.first_devices or None]
    trials = []
    for engine in (each for each in selected if each in devices):
        trials += [Trial(engine, peer) for peer in _peers(engine, plan, devices)] or [Trial(engine)]
    return trials


def _peers(engine: Engine, plan: Copies, devices: Sequence[Engine]) -> list[Engine]:
    """The other devices of its kind or, if there are none, of any kind."""
    others = [device for device in devices if device is not engine]
    if plan.to_itself == "if alone":  # the default suite has an action for each family
        return [device for device in others if device.family == engine.family] or [engine]
    if not plan.peer_ids:
        others = [device for device in others if device.kind == engine.kind] or others
    return [
        device
        for device in others + [engine] * (plan.to_itself == "also")
        if device.gpu_id in (plan.peer_ids or [device.gpu_id])
        and plan.peer_pci_device in (0, device.pci_device)
    ]


def turns_of(action: Action, trials: Sequence[Trial]) -> tuple[list[Turn], list[Turn]]:
    """The turns without the CPU, and with it.

    The CPU goes alone: its load would starve the threads that feed the accelerators.
    """
    with_cpu = [trial for trial in trials if any(end and end.kind == "cpu" for end in trial)]
    others = [trial for trial in trials if trial not in with_cpu]
    turns = [others] if action.parallel and others else [[trial] for trial in others]
    return turns, [[trial] for trial in with_cpu]


def why_skipped(action: Action, trial: Trial) -> str | None:
    (engine, peer), plan = trial, action.traffic
    try:
        if action.gemm:
            engine.adapt(action.gemm)
        if isinstance(plan, Stream):
            engine.require_dtype(plan.dtype)
        if isinstance(plan, Copies):
            if action.module == "pbqt" and peer is None:
                return "it has no peer, and pbqt copies between two devices"
            if plan.only_direct and peer and not peer.reaches(engine):
                return "they have no direct link, and `a2a_direct` is on"
            if plan.link_type is not None and engine.link_type not in (None, plan.link_type):
                return f"its link is {_LINK_NAMES[engine.link_type]}, and not the `link_type`"
    except Unsupported as why:
        return str(why)
    except Exception:  # set-up meets it again, and fails with it
        return None
    return None
