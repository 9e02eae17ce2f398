"""Runs a plan on this rank's devices, in step with the other ranks."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from starloom.energy import meters_of
from starloom.validate import memory
from starloom.validate.cluster import Cluster, Host, Share
from starloom.validate.engines.base import Engine
from starloom.validate.errors import BadInput, Unsupported
from starloom.validate.history import History
from starloom.validate.measure import Company, Measurement, SteadyLoad, Stop
from starloom.validate.plan import Action
from starloom.validate.results import Outcome, Peer, Report, Result
from starloom.validate.traffic.links import HostLink, PeerLink
from starloom.validate.traffic.memory_tests import MemoryTests
from starloom.validate.traffic.plans import Copies
from starloom.validate.traffic.stream import StreamSweep
from starloom.validate.trials import Trial, trials_of, turns_of, why_skipped
from starloom.validate.verdict import Rules, judge

_NO_MATCH = "no device matches its device, device_index and deviceid"
_POLL_S = 0.05
_GRACE_S = 0.3  # for a slice to end after Ctrl-C
_MEASUREMENTS: dict[str, type[Measurement]] = {
    "babel": StreamSweep,
    "mem": MemoryTests,
    "pebb": HostLink,
    "pbqt": PeerLink,
}


class Listener:
    """Follows a run. `event` comes from the devices' threads."""

    def started(self, action: Action, results: Sequence[Result]) -> None: ...

    def event(self, action: Action, result: Result, kind: str, value: Any) -> None: ...

    def judged(self, action: Action, results: Sequence[Result]) -> None: ...


class Session:
    def __init__(
        self,
        cluster: Cluster,
        share: Share,
        devices: Sequence[Engine],
        host: Host,
        history: History,
        rules: Rules,
        stop: Stop,
    ) -> None:
        """`devices` are all that this rank sees. Those outside its share may still be peers."""
        self._devices = devices
        self._cluster, self._share, self._host = cluster, share, host
        self._history, self._rules, self._stop = history, rules, stop
        rank = cluster.rank if cluster.size > 1 else None
        self._result = partial(Result, host=cluster.host, rank=rank)
        self._listeners: Sequence[Listener] = ()
        self._threads: list[threading.Thread] = []
        self._has_run = False

    @property
    def is_busy(self) -> bool:
        """Whether a device is still inside a call that Ctrl-C did not wait for."""
        return any(thread.is_alive() for thread in self._threads)

    def _trials(self, action: Action) -> list[Trial]:
        return trials_of(action, self._share.engines, self._devices)

    def check_memory(self, action: Action) -> None:
        if action.unsupported:
            return
        trials = [trial for trial in self._trials(action) if not why_skipped(action, trial)]
        on_accelerators, on_the_cpu = turns_of(action, trials)
        for turn in on_accelerators + on_the_cpu:
            if short := memory.shortage(action, turn, self._share.ranks_on_host):
                raise BadInput(f"{action.where}: the action {action.name!r} needs {short}")

    def require_devices(self, action: Action) -> None:
        """Fails a dry run that names an absent device. A real run reports it as a failed result."""
        if action.unsupported:
            return
        matches = self._cluster.exchange(bool(self._trials(action)))
        reasons = [result.reasons[0] for result in self._absent(action, 0)]
        if reasons or not any(matches):
            raise BadInput(f"{action.where}: {'; '.join(reasons) or _NO_MATCH}")

    def why_skipped_here(self, action: Action) -> str | None:
        """Why none of this rank's devices can run the action."""
        reasons = [why_skipped(action, trial) for trial in self._trials(action)]
        return reasons[0] if reasons and all(reasons) else None

    def run(self, report: Report, times: int, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        start = time.monotonic()
        try:
            for _ in range(times):
                for outcome in report.outcomes:
                    if not self._run_action(outcome):
                        report.interrupted = True
                        return
        finally:
            report.seconds = time.monotonic() - start
            report.drop_what_devices_lack()
            self._history.save()

    def _run_action(self, outcome: Outcome) -> bool:
        """Runs each repetition of an action. Returns False if any rank was interrupted."""
        action = outcome.action
        if outcome.skipped:
            return True
        first = outcome.results[-1].repeat + 1 if outcome.results else 0
        for repeat in range(first, first + action.count) if action.count else count(first):
            results, stopped = self._repetition(action, repeat)
            outcome.results += results
            if stopped:
                return False
            if all(result.status == "skipped" or result.absent for result in results):
                break
        return True

    def _repetition(self, action: Action, repeat: int) -> tuple[list[Result], bool]:
        mine = {trial: self._new_result(trial, repeat) for trial in self._trials(action)}
        for trial, result in mine.items():
            if why := why_skipped(action, trial) or _why_no_power(action, trial.engine):
                result.status, result.reasons = "skipped", [why]
        ready = {trial: result for trial, result in mine.items() if result.status == "running"}
        on_accelerators, on_the_cpu = turns_of(action, list(ready))
        for turn in on_accelerators + on_the_cpu:
            for trial in turn:
                ready[trial].company = len(turn) - 1
        for trial, result in mine.items():
            result.history = self._history.usual(action, trial.engine, result)
        if ready and self._has_run:
            self._pause(action.wait_ms / 1000)
        self._has_run |= bool(ready)
        for listener in self._listeners:
            listener.started(action, list(ready.values()))

        each = _for_one_turn(action, len(on_accelerators + on_the_cpu))
        for turn in on_accelerators:
            self._run_together(each, {trial: ready[trial] for trial in turn})
        for number in range(self._share.cpu_turns):
            if any(self._cluster.exchange(self._stop.requested)):
                self._stop.requested = True
            for turn in on_the_cpu if number == self._share.cpu_turn else []:
                self._run_together(each, {trial: ready[trial] for trial in turn})

        own = [_snapshot(result) for result in mine.values()]
        own += self._absent(action, repeat)
        gathered = self._cluster.exchange((own, self._stop.requested))
        results = [result for part, _ in gathered for result in part]
        results = results or [self._absent_result("any device", _NO_MATCH, repeat)]
        judge(action, results, self._rules)
        for (engine, _), result in zip(mine, gathered[self._cluster.rank][0], strict=False):
            self._history.note(action, engine, result, self._rules)
        for listener in self._listeners:
            listener.judged(action, results)
        return results, any(stopped for _, stopped in gathered)

    def _run_together(self, action: Action, group: dict[Trial, Result]) -> None:
        if not group or self._stop.requested:
            return
        start = threading.Barrier(len(group))
        self._threads = [
            threading.Thread(target=self._measure, args=(action, *pair, start), daemon=True)
            for pair in group.items()
        ]
        for thread in self._threads:
            thread.start()
        for thread in self._threads:
            while thread.is_alive() and not self._stop.requested:
                thread.join(_POLL_S)
        deadline = time.monotonic() + _GRACE_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _measure(
        self, action: Action, trial: Trial, result: Result, start: threading.Barrier
    ) -> None:
        notify = partial(self._notify, action, result)
        company = Company(trial.peer, start.parties > 1, start.parties * self._share.ranks_on_host)
        kind = _MEASUREMENTS.get(action.module, SteadyLoad)
        measurement = kind(action, trial.engine, company, result, self._stop, notify)
        stage = "set-up"
        try:
            with ExitStack() as owned:
                try:
                    measurement.set_up(owned)
                finally:
                    start.wait()  # loads in parallel start together
                stage = "the device"
                measurement.run()
        except Exception as error:
            cause = " ".join(str(error).split())[:500] or type(error).__name__
            if isinstance(error, Unsupported) and stage == "set-up":
                result.status, result.reasons = "skipped", [cause]
            else:
                result.status, result.reasons = "failed", [f"{stage} failed: {cause}"]

    def _notify(self, action: Action, result: Result, kind: str, value: Any) -> None:
        for listener in self._listeners:
            listener.event(action, result, kind, value)

    def _absent(self, action: Action, repeat: int) -> list[Result]:
        """Devices that the action names and the host lacks, such as a GPU that left the bus."""
        if not self._share.first_on_host:
            return []
        ids = dict.fromkeys(action.ids + action.peer_ids)
        named = [("id", id) for id in ids if id not in self._host.ids]
        named += [("index", index) for index in action.indexes if index >= self._host.devices]
        return [
            self._absent_result(f"{what} {number}", f"no device has the {what} {number}", repeat)
            for what, number in named
        ]

    def _absent_result(self, device: str, why: str, repeat: int) -> Result:
        return self._result(device, repeat=repeat, status="failed", absent=True, reasons=[why])

    def _new_result(self, trial: Trial, repeat: int) -> Result:
        engine, peer = trial
        facts = (engine.name, engine.hardware, engine.threads, engine.index, engine.gpu_id)
        other = None
        if peer:
            other = Peer(peer.label, peer.hardware, peer.index, peer.gpu_id, peer.pci_address)
        return self._result(
            engine.label, *facts, repeat=repeat, address=engine.pci_address, peer=other
        )

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self._stop.requested:
            time.sleep(min(left, _POLL_S))


def _why_no_power(action: Action, engine: Engine) -> str | None:
    if action.module != "iet" or (found := meters_of(engine.device)).meters:
        return None
    return f"no power meter ({found.missing[0]})" if found.missing else "no power meter"


def _for_one_turn(action: Action, turns: int) -> Action:
    """Links that take turns share the action's duration."""
    if isinstance(action.traffic, Copies) and turns > action.traffic.full_turns:
        return replace(action, duration_ms=action.duration_ms * action.traffic.full_turns / turns)
    return action


def _snapshot(result: Result) -> Result:
    """A copy that a thread still inside a call can no longer change."""
    result = deepcopy(result)
    if result.status != "running" or result.completed:
        return result
    if result.wrong:
        return replace(result, status="failed", reasons=[f"wrong result: {result.wrong}"])
    return replace(result, status="interrupted")
