"""pebb and pbqt: copies between the host and a device, and between two devices."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from starloom.devices.cpu import usable_cores
from starloom.validate.engines.base import Engine, Wait
from starloom.validate.engines.host_kernels import host_kernels
from starloom.validate.engines.kernels import Kernels, Pattern, Words
from starloom.validate.operands import Check
from starloom.validate.traffic.areas import Area
from starloom.validate.traffic.plans import Copies
from starloom.validate.traffic.sweep import Pace, Step, Sweep

_CHECKING_THREADS = 8  # for the host's end of a link


@dataclass(frozen=True)
class _Route:
    """One direction of a link, for blocks of one size."""

    source: Area
    target: Area
    pattern: Pattern
    start: Callable[[], Wait]
    is_between_devices: bool = False


class _Copy(Step):
    """Both directions of a link move at the same time."""

    def __init__(self, nbytes: int, routes: Sequence[_Route]) -> None:
        self.name, self.nbytes, self._routes = str(nbytes), nbytes * len(routes), routes
        for route in routes:
            route.source.write(route.pattern)

    def prepare(self) -> None:
        """A driver may keep the source on the target's side, until the source is written again."""
        for route in self._routes:
            if route.is_between_devices:
                route.source.kernels.march(Words(route.source.buffer, 0, 1), None, route.pattern)

    def run(self, calls: int) -> None:
        for _ in range(calls):
            for wait in [route.start() for route in self._routes]:
                wait()

    def reset(self) -> None:
        for route in self._routes:
            route.target.write(route.pattern.inverse)

    def check(self, corrupt: int) -> Check:
        checks = [route.target.check(route.pattern, corrupt) for route in self._routes]
        return max(checks, key=lambda check: check.error)


class _Links(Sweep):
    def _steps(
        self, out: Callable[[int, Pattern], _Route], back: Callable[[int, Pattern], _Route]
    ) -> tuple[Sequence[Step], Pace]:
        plan = self._action.traffic
        assert isinstance(plan, Copies)
        generator = np.random.default_rng(self._result.repeat)
        ways = [(way, Pattern.random(generator)) for way in [out] * plan.out + [back] * plan.back]
        steps = [
            _Copy(nbytes, [way(nbytes, pattern) for way, pattern in ways])
            for nbytes in plan.block_sizes
        ]
        continuous = plan.back_to_back or self._company.is_crowded
        return steps, Pace(plan.passes, continuous, timed=plan.timed)


class HostLink(_Links):
    def _make(self, owned: ExitStack) -> tuple[Sequence[Step], Pace]:
        engine = self._engine
        on_device = owned.enter_context(engine.kernels())
        on_host = owned.enter_context(host_kernels(min(usable_cores(), _CHECKING_THREADS)))

        def route(uploads: bool, nbytes: int, pattern: Pattern) -> _Route:
            buffer, memory = engine.allocate(nbytes), engine.host_memory(nbytes)
            name = "the upload" if uploads else "the download"
            ends = Area.of(on_host, memory, nbytes, name), Area.of(on_device, buffer, nbytes, name)
            start = engine.start_upload if uploads else engine.start_download
            source, target = ends if uploads else ends[::-1]
            return _Route(source, target, pattern, partial(start, buffer, memory))

        return self._steps(partial(route, True), partial(route, False))


class PeerLink(_Links):
    def _make(self, owned: ExitStack) -> tuple[Sequence[Step], Pace]:
        engine, peer = self._engine, self._company.peer
        assert peer is not None
        if peer is not engine:
            owned.enter_context(peer.in_use())
        kernels = {end: owned.enter_context(end.kernels()) for end in {engine, peer}}
        self._result.direct = peer.reaches(engine)
        return self._steps(
            partial(_between, engine, peer, kernels), partial(_between, peer, engine, kernels)
        )


def _between(
    sender: Engine, receiver: Engine, kernels: dict[Engine, Kernels], nbytes: int, pattern: Pattern
) -> _Route:
    name = f"the copy from {sender.label} to {receiver.label}"
    source, target = (
        Area.of(kernels[end], end.allocate(nbytes), nbytes, name) for end in (sender, receiver)
    )
    if receiver.reaches(sender):
        start = receiver.fetcher(target.buffer, sender, source.buffer, nbytes)
        return _Route(source, target, pattern, start, is_between_devices=sender is not receiver)
    memory = (sender if sender.device else receiver).host_memory(nbytes)

    def through_the_host() -> Wait:
        sender.download(source.buffer, memory)
        return receiver.start_upload(target.buffer, memory)

    return _Route(source, target, pattern, through_the_host)
