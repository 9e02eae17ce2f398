"""`@sl.task`."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypedDict, Unpack, overload

from starloom.data.arguments.origins import note_program
from starloom.tasks.definition import Amount, Errors
from starloom.tasks.task import Kinds, R, Task


class _Options(TypedDict, total=False):
    name: str | None
    on: Kinds
    flops: Amount | None
    modes: Mapping[Any, object] | None
    footprint: str | Iterable[str | int]
    terms: Mapping[str, Callable[..., float]] | None
    cost: Amount | None
    threads: int | None
    retries: int
    retry_on: Errors
    tolerance: float | None
    repeatable: bool


class _Decorator(Protocol):
    @overload
    def __call__(self, body: Callable[..., R], /) -> Task[R]: ...
    @overload
    def __call__(self, body: object, /) -> Task[Any]: ...


@overload
def task(**options: Unpack[_Options]) -> _Decorator: ...
@overload
def task(body: Callable[..., R], /, **options: Unpack[_Options]) -> Task[R]: ...
@overload
def task(body: object, /, **options: Unpack[_Options]) -> Task[Any]: ...
def task(
    body: object = None,
    /,
    *,
    name: str | None = None,
    on: Kinds = "cpu",
    flops: Amount | None = None,
    modes: Mapping[Any, object] | None = None,
    footprint: str | Iterable[str | int] = (),
    terms: Mapping[str, Callable[..., float]] | None = None,
    cost: Amount | None = None,
    threads: int | None = None,
    retries: int = 0,
    retry_on: Errors = Exception,
    tolerance: float | None = None,
    repeatable: bool = True,
) -> Any:
    """Make a task of a Python function, a method or a C function. It is also a decorator.

    Annotate the parameters that the body writes with `sl.Out`, `sl.InOut`, `sl.Commute` or
    `sl.Reduce`. A call submits the task and returns an `sl.Future`. With no runtime open, or inside
    another task, the call runs at once, raises if the body does, and returns a done future. The
    body runs in a copy of the caller's context variables, so `np.errstate` around a call applies.

    `terms`, `cost` and `flops` are called once for each footprint, perhaps before the arrays have
    been written. So they may use only shapes, dtypes and the parameters that `footprint` names.

    Args:
        body: The function.
        name: The name in messages, traces and models. By default it is the function's.
        on: The kinds of device that the body works on.
        flops: The work of a call, as a number or a function of the arguments. It is kept as
            `task.flops`, and gives GFLOP/s in traces.
        modes: Modes by parameter name or position, for a function that can't be annotated, as in
            `sl.task(np.copyto, modes={0: sl.Out})`.
        footprint: The names or positions of numeric parameters that the time depends on, beside the
            arrays' shapes and types. Each value gets its own entry in the model.
        terms: Named functions of the arguments. The time is fitted as a constant plus a multiple of
            each, which predicts shapes and values that have not been seen.
        cost: Seconds, or a function of the arguments that gives them. That implementation is then
            neither tried out nor learned.
        threads: The cores to reserve for the body's BLAS, OpenMP or Numba threads. By default it
            has one, and a share of those that would otherwise idle.
        retries: How many more times a body that raises may run, on its inputs as they were.
        retry_on: The exceptions that lead to a retry.
        tolerance: For `check=True`, how far implementations may differ, as a share of an array's
            largest magnitude. `math.inf` turns the comparison off.
        repeatable: For `check=True`, whether the body may run an extra time.
    """
    caller = sys._getframe(1)
    note_program(caller.f_globals.get("__name__"))
    local_names = dict(caller.f_locals) if caller.f_locals is not caller.f_globals else {}

    def decorate(function: object) -> Task[Any]:
        return Task(
            function,
            name,
            on,
            flops,
            modes or {},
            local_names,
            footprint,
            terms,
            cost,
            threads=threads,
            retries=retries,
            retry_on=retry_on,
            tolerance=tolerance,
            repeatable=repeatable,
        )

    return decorate if body is None else decorate(body)
