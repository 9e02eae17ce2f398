"""Runs a problem: by the library or by tiles, and in the workspace that suits its operands."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from starloom import _core
from starloom._core import arrays as native
from starloom.api import default_run, products
from starloom.api.private_runs import cpu_run, routine
from starloom.data.arguments.wrappers import opaque
from starloom.data.modes import In
from starloom.devices import discovery
from starloom.linalg import choice
from starloom.linalg.pending import Pending
from starloom.linalg.problem import Problem
from starloom.linalg.workspace import Workspace, share
from starloom.mpi.copying import simulating
from starloom.runtime.registry import active_run
from starloom.runtime.routine import Routine, routine_in
from starloom.signals import interruptible, shielded_contextmanager
from starloom.tasks.decorator import task
from starloom.tasks.task import Task

forced_tile: int | None = None  # tests set it, so that small problems take the path of large ones
_mixed_with_kernels: set[str] = set()


def uses_workers(problem: Problem, tile: int | None) -> bool:
    """If not, the library should have it, or else `run_inline`."""
    if run := active_run():
        if problem.library is None:
            return True
        if simulating():  # a machine may know the cost of the whole call alone
            return not problem.batch and (
                problem.name != "solve" or run.costs.can_run_on_cpu("getrf")
            )
        return bool(tile or forced_tile or problem.work >= products.LEAST_WORK)
    if tile is not None or forced_tile:
        return True
    if problem.work < products.LEAST_WORK or _core.in_task():
        return False
    cpus = default_run.cpus()
    if choice.is_large(problem, cpus) or problem.overwrites:
        return True
    if native.splits_here():  # ranks must round alike, whatever each has measured
        return False
    is_lazy = any(map(_is_lazy, problem.inputs))
    # The library would have to wait for it, and its threads would then spin beside the workers.
    # A program that has done that once goes on mixing the two, so measuring would not pay.
    if is_lazy and cpus > 1:
        if any(_is_lazy(each) and not native.is_stored(each) for each in problem.inputs):
            _mixed_with_kernels.add(problem.name)
        if problem.name in _mixed_with_kernels:
            return True

    def by_tiles() -> None:
        with np.errstate(all="ignore"):
            run_tiles(problem, None, waits=True)

    def by_library() -> None:
        with np.errstate(all="ignore"):
            (problem.library or partial(run_inline, problem))(*map(np.asarray, problem.inputs))

    if cpus > 1 and choice.tiles_are_faster(problem, cpus, is_lazy, by_tiles, by_library):
        return True
    if problem.name == "matmul":
        products.note_slower_on_tiles(*problem.inputs)
    return False


def run_tiles(problem: Problem, tile: int | None, waits: bool = False) -> Any:
    is_large = tile is not None or choice.is_large(problem, 1)
    with workspace(
        problem.inputs,
        forced_tile if tile is None else tile,
        may_pend=not problem.overwrites,
        waits=waits,
        seeks_devices=is_large,
    ) as work:
        outputs = _submit(work, problem, problem.inputs)
    return problem.pack(*map(work.result, outputs))


def run_alone(problem: Problem) -> Any:
    """For one that is small, and has no library."""
    native.wait_for_groups()
    outputs = run_inline(problem, *problem.inputs)
    is_lazy = any(map(_is_lazy, problem.inputs))
    return problem.pack(*(map(native.adopt, outputs) if is_lazy else outputs))


def run_inline(problem: Problem, *inputs: Any) -> Any:
    """On this thread, with the library's threads. The inputs may be a part of the problem's."""
    work = Workspace(Routine(None), None)
    outputs = _submit(work, problem, inputs, is_inline=True)
    work.finish()
    return outputs


def run_library(name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """In an open runtime BLAS has one thread, unless a task reserves the cores."""
    if not (run := active_run()):
        native.wait_for_groups()
        return function(*operands)
    is_large = max(each.size for each in operands) >= 128**2 and not simulating()
    call = calling(name, run.cpus if is_large else None)
    return call(opaque(function), *operands).result()


@shielded_contextmanager
def workspace(
    inputs: Sequence[Any],
    tile: int | None = None,
    *,
    may_pend: bool = True,
    waits: bool = False,
    uses_blas: bool = True,
    seeks_devices: bool = False,
) -> Iterator[Workspace]:
    """Tasks that are called in the block go to its workers."""
    run, is_lazy = active_run(), any(map(_is_lazy, inputs))
    # In an open runtime, other memory may be on a device, or await a task that will fail.
    may_pend &= is_lazy and not (run and (run.devices or not all(map(native.is_private, inputs))))
    work: Workspace
    with ExitStack() as stack:
        if may_pend and (group := native.open_group()):
            work = pending = Pending(group, tile, waits)
            stack.callback(pending.close)
            if uses_blas and not run:
                pending.limit_threads()
            yield work
            stack.close()
        else:
            if run or _core.in_task() or (seeks_devices and not is_lazy and discovery.select({})):
                call = stack.enter_context(routine())
            elif is_lazy or (tile is None and default_run.cpus() == 1):
                call = Routine(None)
            else:
                call = stack.enter_context(
                    routine_in(stack.enter_context(cpu_run(default_run.cpus())))
                )
            yield (work := Workspace(call, tile, gives_lazy=is_lazy))
        interruptible(work.finish)()


def _submit(
    work: Workspace, problem: Problem, given: Sequence[Any], is_inline: bool = False
) -> list[Any]:
    batch = np.broadcast_shapes(*(each.shape[:-2] for each in given)) if problem.batch else ()
    inputs = [work.take(each) for each in given]
    if problem.overwrites:
        results, outputs = [given[0]], inputs[:1]
        work.overwrite(inputs[0])
    else:
        results = [work.output(batch + each.given_shape, each.dtype) for each in problem.outputs]
        shapes = [batch + each.matrix for each in problem.outputs]
        outputs = [work.take(r).reshape(shape) for r, shape in zip(results, shapes, strict=True)]
    if not batch:
        problem.algorithm(work, *inputs, *outputs)
        return results

    inputs = [np.broadcast_to(each, batch + each.shape[-2:]) for each in inputs]
    count, cpus, axis = math.prod(batch), work.call.cpus, batch.index(max(batch))
    are_few = batch[axis] < 4 * cpus and batch[axis] % cpus and problem.work > 2e8 * count
    if is_inline or are_few or not count or (work.tile and not problem.for_stacks) or simulating():
        for index in np.ndindex(batch):
            problem.algorithm(work, *(each[index] for each in (*inputs, *outputs)))
        return results
    solve = partial(_solve_part, problem.library or partial(run_inline, problem), len(inputs))
    for part in share(batch[axis], problem.work, cpus):
        index = (*[slice(None)] * axis, part)
        sources, targets = ([a[index] for a in each] for each in (inputs, outputs))
        if problem.for_stacks:
            problem.for_stacks(work, *sources, *targets)
        else:
            work.apply(problem.name, solve, sources, targets)
    return results


def _solve_part(library: Callable[..., Any], count: int, *arrays: Any) -> None:
    results = library(*arrays[:count])
    results = results if isinstance(results, tuple | list) else [results]
    for target, result in zip(arrays[count:], results, strict=True):
        target[...] = result.reshape(target.shape)


def _is_lazy(value: object) -> bool:
    return type(value) is native.Array


@cache
def calling(name: str, threads: int | None) -> Task[Any]:
    return task(_call, name=name, threads=threads)


def _call(function: Callable[..., Any], *operands: In) -> Any:
    return function(*operands)
