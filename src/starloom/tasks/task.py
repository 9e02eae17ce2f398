"""`sl.Task`."""

import copyreg
import functools
import inspect
import itertools
import operator
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from starloom import _core
from starloom._core import Future
from starloom.data.annotations import globals_of, signature_of
from starloom.data.arguments.code import is_own_function
from starloom.data.arguments.kinds import Kind, Rule
from starloom.data.arguments.registry import register
from starloom.data.modes import Mode
from starloom.devices.registry import ALL_KINDS, kinds_in, mask_of, number_of
from starloom.tasks.definition import Amount, Definition, Errors, Implementation, Retries
from starloom.tasks.native_body import NativeBody, is_native, native
from starloom.tasks.signature import Planner

R = TypeVar("R")
Kinds = str | Iterable[str]

Body = TypeVar("Body")

_MOST_THREADS = 4095  # what the extension has bits for


class Task(_core.Callable, Generic[R]):
    """A function whose calls are submitted to the active runtime. Make one with `sl.task`."""

    name: str
    definition: Definition

    def __init__(
        self,
        body: object,
        name: str | None,
        on: Kinds,
        flops: Amount | None,
        modes: Mapping[Any, object],
        local_names: Mapping[str, Any],
        footprint: str | Iterable[str | int] = (),
        terms: Mapping[str, Callable[..., float]] | None = None,
        cost: Amount | None = None,
        *,
        threads: int | None = None,
        retries: int = 0,
        retry_on: Errors = Exception,
        tolerance: float | None = None,
        repeatable: bool = True,
        label: str | None = None,
        stores_models: bool = True,
    ) -> None:
        """`label` names the first implementation, in place of its function's name."""
        if is_native(body):
            body = native(body)
        if isinstance(body, Task):
            raise TypeError(f"{body.name}() is a task already")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        _check_amount("flops", flops)
        _check_amount("cost", cost)
        if not (tolerance is None or (isinstance(tolerance, Real) and tolerance >= 0)):
            raise ValueError(f"tolerance must be a number that is at least 0, not {tolerance!r}")
        if not isinstance(modes, Mapping):
            raise TypeError(f'modes must be a dict, as in modes={{"y": sl.InOut}}, not {modes!r}')
        terms = _checked_terms(terms)
        kinds = _device_kinds(on)

        if isinstance(body, NativeBody):
            _require_cpu(kinds)
            prototype = body.prototype
            self.name = name or prototype.name or "native"
            names = ChainMap(dict(local_names), globals_of(body.source))
            planner = Planner(self.name, body.signature(), modes, names, prototype.parameters)
            super().__init__(self.name, planner, body.address, prototype.returns, body.error)
        else:
            function = _require_plain_function(body)
            functools.update_wrapper(self, function, updated=())
            self.name = name or getattr(function, "__name__", type(function).__name__)
            names = ChainMap(dict(local_names), globals_of(function))
            signature = _checked_signature(self.name, function)
            planner = Planner(self.name, signature, modes, names, function=function)
            super().__init__(self.name, planner)
        _core.set_threads(self, _checked_threads(threads))
        self.flops = flops
        if (again := _checked_retries(retries, retry_on)).most:
            _core.set_retries(self, again)
        self.definition = Definition(planner, [], terms, tolerance, bool(repeatable), again)
        planner.name_scalars([footprint] if isinstance(footprint, str) else footprint)
        planner.passes_defaults = bool(terms) or callable(cost) or callable(flops)
        self._stores_models = stores_models
        self._add(kinds, body, body, cost, label)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Future[R]: ...

    def on(self, *kinds: str, cost: Amount | None = None) -> Callable[[Body], Body]:
        """A decorator that adds an implementation, with the same parameters, for these devices.

        The modes are the task's. Where a kind has several implementations, the models choose.
        """
        _check_amount("cost", cost)
        if kinds and callable(kinds[0]):
            raise TypeError(f'on() needs a kind of device, as in @{self.name}.on("cuda")')
        chosen = _device_kinds(kinds)

        def decorate(body: Body) -> Body:
            if isinstance(body, NativeBody) or is_native(body):
                _require_cpu(chosen)
                modes = self.definition.planner.modes_by_position()
                native_task = Task[Any](body, self.name, "cpu", None, modes, {})
                self._add(
                    chosen,
                    lambda *a, **k: native_task(*a, **k).result(),
                    native(body) if is_native(body) else body,
                    cost,
                )
            else:
                self.definition.planner.check_fits(signature_of(_require_plain_function(body)))
                self._add(chosen, body, body, cost)
            return body

        return decorate

    def _add(
        self,
        kinds: tuple[str, ...],
        body: object,
        source: object,
        cost: Amount | None,
        label: str | None = None,
    ) -> None:
        name = getattr(source, "__name__", type(source).__name__)
        compiled = source if isinstance(source, NativeBody) else None
        if isinstance(source, NativeBody):
            name, source = source.prototype.name or "native", source.source or source.owner
        name = label or name
        for kind in dict.fromkeys(kinds):
            taken = {other.label for other in self.definition.implementations if other.kind == kind}
            labels = (f"{name}#{number}" for number in itertools.count(2))
            free = next(filter(lambda label: label not in taken, itertools.chain([name], labels)))
            added = Implementation(free, kind, source, cost, self._stores_models, compiled)
            self.definition.implementations.append(added)
            _core.implement(self, number_of(kind), _with_self_shown(body))

    def options(
        self,
        *,
        priority: int = 0,
        on: Kinds | None = None,
        after: Future[Any] | Iterable[Future[Any]] | None = None,
        threads: int | None = None,
        **unknown: Any,
    ) -> Callable[..., Future[R]]:
        """This task with settings for the calls made through the result.

        Among ready tasks, higher `priority` goes first. `on` restricts the kinds of device.
        `after` names futures that must succeed first, for an order that no argument shows.
        `threads` replaces the task's own.
        """
        if unknown:
            raise TypeError(
                f"unknown option {next(iter(unknown))!r} for {self.name}(); "
                "the options are 'priority', 'on', 'after' and 'threads'"
            )
        try:
            priority = operator.index(priority)
        except TypeError:
            raise TypeError(f"priority must be an integer, not {priority!r}") from None
        if abs(priority) >= 2**63:
            raise ValueError(f"priority must fit in 64 bits, which {priority} does not")
        allowed = ALL_KINDS
        if on is not None:
            kinds = _device_kinds(on)
            own = {implementation.kind for implementation in self.definition.implementations}
            if own.isdisjoint(kinds):
                has = ", ".join(map(repr, sorted(own)))
                raise ValueError(f"{self.name}() has no implementation on {on!r}, only on {has}")
            allowed = mask_of(kinds)
        earlier = () if after is None else _futures(after)
        return _core.with_options(self, priority, earlier, allowed, _checked_threads(threads))

    def __get__(self, instance: object, owner: type | None = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if another process can import it, and otherwise as its functions."""
        name, module = getattr(self, "__qualname__", ""), getattr(self, "__module__", "")
        found: object = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        is_global = isinstance(found, Task) and _core.task_of(found) is _core.task_of(self)
        if is_global and not _is_pickled_by_value(module):
            return name if found is self else (_identity, (found,))
        first, *others = self.definition.implementations
        options = {
            "name": self.name,
            "on": first.kind,
            "flops": self.flops,
            "modes": self.definition.planner.declared_modes(),
            "local_names": {},
            "footprint": tuple(self.definition.planner.scalars),
            "terms": self.definition.terms,
            "cost": first.cost,
            "threads": _core.options_of(self)[3] or None,
            "retries": self.definition.retries.most,
            "retry_on": self.definition.retries.on,
            "tolerance": self.definition.tolerance,
            "repeatable": self.definition.repeatable,
        }
        later = [(each.kind, each.native or each.source, each.cost) for each in others]
        # As state, so that a body may refer to its own task.
        state = first.native or first.source, options, later
        return _blank, (), state, None, None, _restore

    def __repr__(self) -> str:
        return f"<starloom.Task {self.name}>"


def _is_pickled_by_value(module: str) -> bool:
    """Whether cloudpickle is at work, and sends a plain function of this module as its code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("starloom.", "pickle")):
        frame = frame.f_back
    if not frame or "cloudpickle" not in frame.f_globals.get("__name__", ""):
        return False
    by_value = frame.f_globals.get("list_registry_pickle_by_value", set)()
    return module == "__main__" or any(f"{module}.".startswith(f"{each}.") for each in by_value)


def _identity(task: Task[Any]) -> Task[Any]:
    return task


def _blank() -> Task[Any]:
    return Task.__new__(Task)


def _restore(task: Task[Any], state: tuple[Any, dict[str, Any], list[Any]]) -> None:
    body, options, later = state
    Task.__init__(task, body, **options)
    for kind, other, cost in later:
        task.on(kind, cost=cost)(other)


def _copy_with(task: Task[Any], functions: Sequence[object]) -> Task[Any]:
    """For a body that calls it, and must find its variables as they were at its own call."""
    copy: Task[Any] = Task.__new__(type(task))
    _core.Callable.__init__(copy, task, tuple(functions))
    copy.__dict__ = vars(task)
    return copy


def _with_options(
    task: Task[Any],
    priority: int,
    after: tuple[Future[Any], ...],
    kinds: list[str] | None,
    threads: int,
) -> _core.Callable:
    mask = ALL_KINDS if kinds is None else mask_of(kinds)
    return _core.with_options(task, priority, after, mask, threads)


def _reduce_options(call: _core.Callable) -> tuple[Any, ...]:
    """Kinds go by name, since another process may number them differently."""
    priority, after, mask, threads = _core.options_of(call)
    kinds = None if mask == ALL_KINDS else sorted(kinds_in(mask))
    return _with_options, (_core.task_of(call), priority, after, kinds, threads)


copyreg.pickle(_core.Callable, _reduce_options)
register(_core.Callable, Rule(Kind.CUSTOM, parts=_core.functions_of, by_reference=True))
register(Task, Rule(Kind.CUSTOM, parts=_core.functions_of, rebuild=_copy_with))


def _with_self_shown(body: object) -> object:
    """A callable object as its bound method, whose `self` may have a mode."""
    call = inspect.getattr_static(type(body), "__call__", None)
    return MethodType(call, body) if is_own_function(call) and callable(call) else body


def _check_amount(name: str, amount: Amount | None) -> None:
    if amount is None or callable(amount):
        return
    if not hasattr(amount, "__float__"):
        raise TypeError(f"{name} must be a number or a function of the arguments, not {amount!r}")
    if not float(amount) >= 0:
        raise ValueError(f"{name} must be a function or at least 0, not {amount!r}")


def _checked_threads(threads: int | None) -> int:
    """As the extension wants it: 0 for the default."""
    if threads is None:
        return 0
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be an integer or None, not {threads!r}")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return min(operator.index(threads), _MOST_THREADS)


def _checked_retries(most: int, on: Errors) -> Retries:
    if isinstance(most, bool) or not hasattr(most, "__index__"):
        raise TypeError(f"retries must be an integer, not {most!r}")
    if most < 0:
        raise ValueError(f"retries must be at least 0, not {most}")
    kinds = tuple(on) if isinstance(on, tuple | list) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"retry_on takes a class of exception, or a tuple of them, not {on!r}")
    return Retries(operator.index(most), kinds)


def _checked_signature(name: str, function: Callable[..., Any]) -> inspect.Signature:
    signature = signature_of(function)
    for key, parameter in signature.parameters.items():
        if isinstance(mode := parameter.default, Mode):
            raise TypeError(
                f"{name}() has `{key}={mode}`, which is a default: write `{key}: {mode}`"
            )
    return signature


def _checked_terms(terms: object) -> dict[str, Callable[..., float]]:
    if terms is None:
        return {}
    if not (
        isinstance(terms, Mapping)
        and all(isinstance(name, str) and callable(term) for name, term in terms.items())
    ):
        raise TypeError(f"terms must map names to functions of the arguments, not {terms!r}")
    return dict(terms)


def _device_kinds(on: Kinds) -> tuple[str, ...]:
    kinds = tuple(on) if isinstance(on, Iterable) and not isinstance(on, str) else (on,)
    for kind in kinds or [kinds]:
        number_of(kind)  # refuses an unknown one
    return kinds


def _require_cpu(kinds: tuple[str, ...]) -> None:
    if set(kinds) != {"cpu"}:
        raise ValueError("a native body runs on 'cpu' only; add others with @task.on(...)")


def _futures(after: Future[Any] | Iterable[Future[Any]]) -> tuple[Future[Any], ...]:
    futures = tuple(after) if isinstance(after, Iterable) else (after,)
    for future in futures:
        if not isinstance(future, Future):
            raise TypeError(f"after takes futures, not {type(future).__name__}")
    return futures


def _require_plain_function(body: object) -> Callable[..., Any]:
    if not callable(body):
        raise TypeError(f"sl.task takes a function, not {body!r}; its options go by keyword")
    is_generator = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
    if is_generator or inspect.iscoroutinefunction(body):
        raise TypeError(
            "a generator or async function can't be a task: its code would run after the task ended"
        )
    return body
