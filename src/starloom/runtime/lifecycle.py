"""Opens and closes a run, and closes at exit those that the program forgot."""

import atexit
import sys
from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING

import starloom.forks  # noqa: F401  (for its hooks)
from starloom import _core
from starloom._core.setup import OBJECTIVES
from starloom.data import pool
from starloom.runtime.extension import Operations, Run
from starloom.runtime.local import LocalOperations
from starloom.runtime.policy import decider
from starloom.runtime.records import Records
from starloom.runtime.registry import open_runs
from starloom.signals import RLock, interruptible, shielded
from starloom.termination import before_sigterm
from starloom.threads import Periodic

if TYPE_CHECKING:  # `import starloom` need not wait for it
    from starloom.runtime.stats import Stats

_RECORD_PERIOD_S = 0.1


def finish_outer_run() -> None:
    """Before this thread opens another. The two don't see each other's tasks or copies."""
    mine = [run for session, run in open_runs.copy().items() if session.opened_by_this_thread]
    if mine and not _core.in_task():  # a task's body has none, whatever its thread opened
        interruptible(mine[-1].operations.drain)()
        LocalOperations(mine[-1]).hand_back(None)


@shielded
def open_run(run: Run, shared: bool) -> None:
    """If `shared`, it also takes the calls of threads that have no run of their own."""
    unstarted = list(run.extensions)
    try:
        with ExitStack() as undo:
            undo.callback(run.on_close.close)
            undo.callback(run.on_stop.close)
            run.on_close.callback(pool.keep_idle_blocks(max(run.cpus, 1)))
            for extension in run.extensions:
                extension.configure(run)
            run.costs.session = run.session = _make_session(run)
            undo.callback(run.session.close, cancel=True, at_exit=False)
            run.costs.cpus = run.cpus
            run.on_close.callback(before_sigterm(run.costs.save))
            run.on_close.callback(run.costs.save)
            operations: Operations = LocalOperations(run)
            while unstarted:
                extension = unstarted.pop(0)
                extension.start(run)
                operations = extension.wrap(operations)
            run.operations = operations
            if run.setup.records or run.setup.traces:
                _pass_on_records(run)
            undo.pop_all()
    except BaseException as error:
        for extension in unstarted:
            extension.abort(error)
        raise
    open_runs[run.session] = run
    run.session.open(shared)


def _make_session(run: Run) -> _core.Session:
    options, setup = run.options, run.setup
    if isinstance(options.scheduler, str):
        setup.policy = options.scheduler
    else:
        setup.policy, setup.decide = "outside", decider(options.scheduler, setup.workers())
    if options.objective != "time" and (setup.idle_watts or not run.runs_bodies):
        setup.objective = OBJECTIVES.index(options.objective)
        run.costs.weigh_energy(options.objective, setup.idle_watts / len(setup.workers()))
    setup.window = options.window * setup.nodes
    return _core.Session(setup)


def _pass_on_records(run: Run) -> None:
    from starloom.trace.recording import layout  # most runs record nothing

    def pass_on() -> None:
        with in_order:
            records = Records.take(run.session, layout.RECORDS["tasks"][1])
            for extension in run.extensions:
                extension.record(records)

    in_order = RLock()
    run.on_close.callback(before_sigterm(pass_on))
    run.on_close.callback(pass_on)
    run.on_close.callback(Periodic("records", _RECORD_PERIOD_S, pass_on).stop)


@shielded
def close_run(run: Run, error: BaseException | None, at_exit: bool = False) -> None:
    try:
        run.operations.finish(error, at_exit)
    finally:
        if run.session.closed and not run.session.inherited:
            run.on_close.close()


def stats_of(run: Run) -> "Stats":
    from starloom.runtime.stats import Stats

    _, _, ran, makespan_s = run.session.counts()
    tasks = Counter(cpu=ran[0])
    for device, count in zip(run.setup.devices, ran[1:], strict=True):
        tasks[device.kind] += count
    device_time_s = {device.kind: 0.0 for device in run.setup.devices}
    stats = Stats(makespan_s=makespan_s, tasks_by_device=dict(tasks), device_time_s=device_time_s)
    for extension in run.extensions:
        stats = extension.amend(stats)
    return stats


@atexit.register
def _close_forgotten_runs() -> None:
    ended_by = getattr(sys, "last_value", None)
    interrupt = ended_by if isinstance(ended_by, KeyboardInterrupt) else None
    with ExitStack() as stack:
        for run in open_runs.copy().values():
            stack.callback(close_run, run, interrupt, at_exit=True)
