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
    """Make a task of a Python function or a C function.

    Annotate the parameters that it writes with `sl.Out`, `sl.InOut`, `sl.Commute` or `sl.Reduce`,
    or give them in `modes`, by name or position. `flops` is a number or a function of the
    arguments.

    Its cost is learned for each set of array shapes and types. `footprint` names the numeric
    parameters that it also depends on, and `terms` gives the functions of the arguments that it is
    linear in. `cost`, in seconds or as a function of the arguments, replaces the learning.

    `threads` reserves that many cores for the threads of its BLAS, OpenMP or Numba. By default
    those may use the cores that would otherwise idle.

    A body that raises one of `retry_on` runs again on its inputs as they were, up to `retries`
    times.

    The rest is for `Runtime(check=True)`. `tolerance` is how far implementations may differ, as a
    share of an array's largest magnitude. With `repeatable=False`, no body runs an extra time.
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
