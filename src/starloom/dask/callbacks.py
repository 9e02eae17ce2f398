"""Dask's callbacks, and the `state` that they read."""

import threading
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from dask.callbacks import unpack_callbacks
from dask.local import finish_task, start_state_from_dask

from starloom.dask.steps import Computation, Key, Step
from starloom.signals import shielded_contextmanager


class ComputationWithCallbacks(Computation):
    """Calls back from the workers, one at a time, right before and after each step."""

    def __init__(self, graph: dict[Key, Any], wanted: set[Key], callbacks: Sequence[Any]) -> None:
        super().__init__(tiny_bytes=0)
        self.all_tiny = False  # so the steps always run in Dask's order
        self._graph = graph
        self._wanted = wanted
        self._callbacks = callbacks
        _, self._on_state, self._before, self._after, _ = unpack_callbacks(callbacks)
        self._state: dict[str, Any] = {}
        self._ranks: Mapping[Key, int] = {}
        self._positions: dict[Key, int] = {}  # in the state's list of ready keys

    @shielded_contextmanager
    def reported(self) -> Iterator[None]:
        """Plan inside this block, since a callback may change the graph as it starts."""
        finishers, failed = [], True
        try:
            for start, _, _, _, finish in self._callbacks:
                if start:
                    start(self._graph)
                finishers.append(finish)
            yield
            failed = False
        finally:
            for finish in filter(None, finishers):
                finish(self._graph, self._state, failed)

    def begin(self, ranks: Mapping[Key, int], cache: MutableMapping[Key, Any] | None) -> None:
        """Make the `state`, after planning and before any step runs."""
        self._ranks = ranks
        # Given the cache, Dask would not wait for keys that an earlier run left in it.
        self._state = state = start_state_from_dask(self._graph, {}, ranks.get, self._wanted)
        if cache is not None:
            cache.update(state["cache"])
            state["cache"] = cache
        self._positions = {key: position for position, key in enumerate(state["ready"])}
        for callback in self._on_state:
            callback(self._graph, state)

    def evaluate(self, step: Step, values: dict[Key, Any]) -> Any:
        key, graph, state = step.key, self._graph, self._state
        ready, positions = state["ready"], self._positions
        with self.lock:
            if self.abandoned:  # `finish` may have been called, and must stay the last callback
                return None
            position, last = positions.pop(key), ready.pop()
            if position < len(ready):
                ready[position], positions[last] = last, position
            state["running"].add(key)
            for callback in self._before:
                callback(key, graph, state)
        value = step.node(values)
        with self.lock:
            if self.abandoned:
                return None
            state["cache"][key] = value
            count = len(ready)
            finish_task(graph, key, state, self._wanted, self._ranks.get)
            positions.update((other, at) for at, other in enumerate(ready[count:], count))
            for callback in self._after:
                callback(key, value, graph, state, threading.get_ident())
        return value
