"""A Dask graph as steps that refer to each other, and drop each result after its last use."""

import gc
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from dask._task_spec import Alias, DataNode, GraphNode, convert_legacy_task

from starloom._core import Future, disown
from starloom.dask.sizes import NUMBERS, bytes_of, placeholder
from starloom.runtime.plain_calls import PlainCall
from starloom.signals import RLock

Key = Hashable
P = ParamSpec("P")
T = TypeVar("T")
_LEAVE = object()  # on `plan`'s stack: the latest node entered has had its dependencies planned


class StoppedError(Exception):
    """Ends a step in the runtime. The real exception goes to the caller of `get` untouched."""


class Computation:
    """The state that the steps of one call to `get` share.

    Of a step's fields only `uses` needs the lock. The submitter is done with `inputs` before the
    step starts, and the runtime orders the write of `value` before its reads.
    """

    def __init__(self, tiny_bytes: int) -> None:
        self.tiny_bytes = tiny_bytes
        self.all_tiny = True  # of the results so far
        self.error: BaseException | None = None
        self.lock = RLock()
        self.stopped: list[Step] = []  # those that have raised StoppedError
        self.abandoned = False  # the caller has left, and will see no failure

    def stop(self, error: BaseException) -> None:
        with self.lock:
            if self.error is None:
                self.error = error

    def abandon(self, error: BaseException) -> None:
        """After this, `stopped` no longer grows."""
        with self.lock:
            self.abandoned = True
        self.stop(error)

    def evaluate(self, step: "Step", values: dict[Key, Any]) -> Any:
        node = step.node
        if type(node) is tuple:
            arguments = node[1:]
            return node[0](*map(values.get, arguments, arguments))
        return node(values)


class Step(PlainCall):
    """One task of the graph. `node` is Dask's description of it, or None for plain data."""

    __slots__ = ("computation", "future", "inputs", "key", "node", "uses", "value")

    def __init__(self, computation: Computation, key: Key, node: Any) -> None:
        self.computation = computation
        self.key = key
        self.node = node
        self.inputs: dict[Key, Step] | None = None  # dropped when it runs
        self.future: Future[Any] | None = None
        self.value: Any = None
        # The consumers that have yet to take `value`. Reference counts won't do: without the GIL,
        # a step is freed by the thread that made it, and that thread is waiting.
        self.uses = 0

    def producers(self) -> Iterable["Step"]:
        return self.inputs.values() if self.inputs else ()

    def run(self) -> object:
        computation, inputs, self.inputs = self.computation, self.inputs, None
        if computation.error is None:
            try:
                values = {}
                if inputs:
                    with computation.lock:
                        for key, step in inputs.items():
                            values[key] = step.value
                            step.uses -= 1
                            if not step.uses:
                                step.value = None
                self.value = value = computation.evaluate(self, values)
                if type(value) in NUMBERS:
                    return None
                disown(value)
                size = bytes_of(value)
            except BaseException as error:
                computation.stop(error)
            else:
                if size is None or size > computation.tiny_bytes:
                    computation.all_tiny = False
                return placeholder(size)
        with computation.lock:
            if computation.abandoned:
                return None
            computation.stopped.append(self)
        raise StoppedError


def _collector_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Planning makes many objects and no garbage, and each collection walks the whole graph."""

    @wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():  # perhaps another thread's pause, which may be ending right now
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused


@_collector_paused
def plan(
    computation: Computation, graph: Mapping[Key, Any], wanted: Iterable[Key], keep_aliases: bool
) -> tuple[list[Step], dict[Key, Step]]:
    """The steps that the wanted keys need, depth first, and the step that gives each such key."""
    sequence: list[Step] = []
    planned: dict[Key, Step] = {}
    entered: dict[Key, Any] = {}  # the nodes on the path from a wanted key
    wanted = list(wanted)
    stack = wanted[::-1]
    while stack:
        key = stack.pop()
        if key is _LEAVE:
            key, (node, dependencies) = entered.popitem()
        elif key in planned:
            continue
        else:
            try:
                node = graph[key]
            except KeyError:
                raise _missing(key, list(entered)) from None
            dependencies = _flat_dependencies(node, graph) if type(node) is tuple else None
            if dependencies is None:
                if not isinstance(node, GraphNode):
                    node = convert_legacy_task(key, node, graph)
                if not isinstance(node, GraphNode) or type(node) is DataNode:
                    planned[key] = step = Step(computation, key, None)
                    step.value = node() if type(node) is DataNode else node
                    continue
                dependencies = node.dependencies
            if dependencies:
                if key in entered:
                    raise _cycle(key, list(entered))
                entered[key] = node, dependencies
                stack.append(_LEAVE)
                stack.extend(dependencies)
                continue
        if type(node) is Alias and not keep_aliases:
            planned[key] = planned[node.target]
            continue
        planned[key] = step = Step(computation, key, node)
        if dependencies:
            step.inputs = inputs = {}
            for dependency in dependencies:
                inputs[dependency] = planned[dependency]
            for earlier in inputs.values():
                earlier.uses += 1
        sequence.append(step)
    outputs = {key: planned[key] for key in wanted}
    for step in outputs.values():
        step.uses += 1
    return sequence, outputs


def _flat_dependencies(task: tuple[Any, ...], graph: Mapping[Key, Any]) -> list[Key] | None:
    """The keys that a call needs, if it takes only keys, numbers and strings. Otherwise None.

    Such a call runs as it stands, since Dask's conversion would cost more than all the rest.
    """
    if not (task and callable(task[0])):
        return None
    dependencies = []
    for argument in task[1:]:
        kind = type(argument)
        if kind is tuple:
            try:
                if argument not in graph:
                    return None
            except TypeError:  # it holds something unhashable
                return None
            dependencies.append(argument)
        elif kind is not str and kind is not int and kind is not float:
            return None
        elif argument in graph:
            dependencies.append(argument)
    return dependencies


@_collector_paused
def reordered(steps: list[Step], ranks: Mapping[Key, int]) -> list[Step]:
    """The order in which Dask runs them on one thread: the latest to be ready, and then by rank."""
    steps = sorted(steps, key=lambda step: ranks[step.key], reverse=True)
    consumers: dict[Step, list[Step]] = {step: [] for step in steps}
    missing: dict[Step, int] = {}
    for step in steps:
        for earlier in step.producers():
            if earlier in consumers:
                consumers[earlier].append(step)
                missing[step] = missing.get(step, 0) + 1
    ready = [step for step in steps if step not in missing]
    sequence = []
    while ready:
        sequence.append(step := ready.pop())
        for consumer in consumers[step]:
            missing[consumer] -= 1
            if not missing[consumer]:
                ready.append(consumer)
    return sequence


def _cycle(key: Key, path: list[Key]) -> RuntimeError:
    keys = "\n  -> ".join(map(str, [*path[path.index(key) :], key]))
    return RuntimeError(f"Cycle detected between the following keys:\n  -> {keys}")


def _missing(key: Key, path: list[Key]) -> Exception:
    if path:
        return ValueError(f"Missing dependency {key} for dependent {path[-1]}")
    return KeyError(key)
