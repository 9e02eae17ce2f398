"""`starloom.dask.get`: plans a graph, and submits its steps in an order that saves memory."""

from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from dask import config
from dask._task_spec import DataNode, convert_legacy_graph
from dask.callbacks import local_callbacks
from dask.core import flatten
from dask.local import nested_get
from dask.order import order
from dask.utils import ensure_dict

from starloom._core import Future, Session, in_task, with_options
from starloom.api.private_runs import cpu_run
from starloom.dask.callbacks import ComputationWithCallbacks
from starloom.dask.naming import Namer
from starloom.dask.steps import Computation, Key, Step, StoppedError, plan, reordered
from starloom.data import pool
from starloom.runtime.extension import Run
from starloom.runtime.plain_calls import session_of
from starloom.runtime.registry import active_run
from starloom.signals import ShieldedContext
from starloom.tasks.task import Task

# Dask's ordering costs several times as much as running a tiny task. So a large graph runs depth
# first for as long as its tasks are quick, and its results would fit in memory all at once.
_ALWAYS_ORDERED = 2000
_ALL_RESULTS_BYTES = 64 << 20
_QUICK_S = 0.25
# Each number of arguments needs a plan, and each mix of sizes a model. Beyond this, a step follows
# its inputs through `after`.
_MOST_ARGUMENTS = 32


def get(
    dsk: Any,
    keys: Any,
    *,
    num_workers: int | None = None,
    cache: MutableMapping[Key, Any] | None = None,
    callbacks: Any = None,
    **ignored: object,
) -> Any:
    """Compute a key of a Dask graph, or nested lists of keys.

    It uses the open runtime, or else one of its own with `num_workers` CPU workers. Like Dask's
    schedulers, it ignores options that are meant for others.
    """
    graph = ensure_dict(dsk if isinstance(dsk, Mapping) else dsk.__dask_graph__(), copy=True)
    wanted = list(flatten(keys)) if isinstance(keys, list) else [keys]
    workers = num_workers or config.get("num_workers", None)
    if cache is None:
        cache = config.get("cache", None)
    with ShieldedContext(local_callbacks(callbacks)) as active:
        if active or cache is not None:
            for key in set(cache or ()) - graph.keys():
                graph[key] = DataNode(key, cache[key])
            graph = convert_legacy_graph(graph)
            reporting = ComputationWithCallbacks(graph, set(wanted), list(active))
            with reporting.reported():
                graph.update(convert_legacy_graph(graph))
                steps, outputs = plan(reporting, graph, wanted, keep_aliases=True)
                ranks = order(graph)
                reporting.begin(ranks, cache)
                _Driver(reporting, steps, outputs, lambda: ranks).execute(workers)
        else:
            plain = Computation(tiny_bytes=_ALL_RESULTS_BYTES // (len(graph) + 1))
            steps, outputs = plan(plain, graph, wanted, keep_aliases=False)
            driver = _Driver(plain, steps, outputs, lambda: order(convert_legacy_graph(graph)))
            driver.execute(workers)
    return nested_get(keys, {key: step.value for key, step in outputs.items()})


@dataclass
class _Driver:
    """Runs the steps of one computation, and raises the first error that any of them had."""

    computation: Computation
    steps: list[Step]  # it empties this list as it goes, since a step keeps its result alive
    outputs: dict[Key, Step]
    rank: Callable[[], Mapping[Key, int]]  # Dask's ordering

    def execute(self, workers: int | None) -> None:
        computation = self.computation
        if (run := active_run()) is not None:
            self._run_on_workers(run)
        elif _is_chain(self.steps):  # workers would gain nothing
            self._run_on_this_thread()
        elif in_task():
            self.steps[:] = reordered(self.steps, self.rank())
            self._run_on_this_thread()
        else:
            with cpu_run(workers) as run:
                self._run_on_workers(run)
        if computation.error is not None:
            try:
                raise computation.error
            finally:  # no cycle may keep the results alive
                computation.error = None
                while computation.stopped:
                    computation.stopped.pop().future = None

    def _run_on_this_thread(self) -> None:
        self.steps.reverse()
        with pool.as_numpy_allocator(1), suppress(StoppedError):
            while self.steps:
                self.steps.pop().run()

    def _run_on_workers(self, run: Run) -> None:
        session, namer, steps = session_of(run, "starloom.dask.get"), Namer(), self.steps
        with pool.as_numpy_allocator(run.cpus):
            try:
                if len(steps) > _ALWAYS_ORDERED:
                    self._submit_while_tiny(session, namer)
                if steps and self.computation.error is None:
                    steps[:] = reordered(steps, self.rank())
                    self._submit_in_order(session, namer)
                self._wait()
            except BaseException as error:
                self.computation.abandon(error)
                self._mark_seen()
                raise

    def _submit_while_tiny(self, session: Session, namer: Namer) -> None:
        """Submits steps as they were planned, until one is slow or has a large result."""
        computation, steps = self.computation, self.steps
        steps.reverse()
        while steps and computation.all_tiny and computation.error is None:
            step = steps.pop()
            task, is_first = namer.task_for(step)
            future = _start(session, task, step, 0)
            if is_first:  # wait for it, since it shows what the rest of its kind will be like
                try:
                    future.exception(_QUICK_S)
                except TimeoutError:
                    break

    def _submit_in_order(self, session: Session, namer: Namer) -> None:
        self.steps.reverse()
        priority = 0
        while self.steps and self.computation.error is None:
            step = self.steps.pop()
            priority -= 1
            _start(session, namer.task_for(step)[0], step, priority)

    def _wait(self) -> None:
        """Waits for this graph's steps alone. Each leads to an output or to an unsubmitted step."""
        last = [earlier for step in self.steps for earlier in step.producers()]
        for step in [*last, *self.outputs.values()]:
            error = None if step.future is None else step.future.exception()
            if error is not None and self.computation.error is None:
                raise CancelledError from error  # by another thread's Ctrl-C
        self._mark_seen()

    def _mark_seen(self) -> None:
        """Reads the stopped steps' failures, since the runtime raises any that nobody has read."""
        for step in list(self.computation.stopped):
            if step.future is not None:
                step.future.exception()


def _is_chain(steps: list[Step]) -> bool:
    return all(one in other.producers() for one, other in pairwise(steps))


def _start(session: Session, task: Task[Any], step: Step, priority: int) -> Future[Any]:
    futures = []
    if step.inputs:
        for earlier in step.inputs.values():
            if earlier.future is not None:
                futures.append(earlier.future)
    if len(futures) > _MOST_ARGUMENTS:
        future = session.submit_here(with_options(task, priority, tuple(futures)), (step,))
    else:
        chosen = with_options(task, priority, ()) if priority else task
        future = session.submit_here(chosen, (step, *futures))
    step.future = future
    return future
