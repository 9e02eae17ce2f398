"""Takes what the caller gave to a function of `sl.linalg`, and has its problem solved."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from starloom._core import Future
from starloom._core import arrays as native
from starloom.api.private_runs import routine
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.linalg import running
from starloom.linalg.algorithms.householder import OutOfRangeError
from starloom.linalg.on_ranks import OnRanks
from starloom.linalg.problem import Problem
from starloom.mpi.copying import simulating
from starloom.mpi.scattering import active_cluster, scatter, without_pruning
from starloom.runtime.registry import active_run
from starloom.runtime.routine import Routine, routine_in
from starloom.signals import interruptible, shielded_contextmanager

Describe = Callable[..., Problem | None]


def solve(
    describe: Describe,
    library: Callable[..., Any] | None,
    operands: Sequence[Any],
    tile: int | None,
    overwrite: bool = False,
) -> Any:
    """`library` takes the same operands, and gets the problems that are unusual or small."""
    if tile is not None and operator.index(tile) < 1:
        raise ValueError(f"tile must be at least 1, not {tile}")
    if any(isinstance(each, TiledArray) for each in operands):
        return _on_tiled_arrays(describe, operands, tile)
    if overwrite and not isinstance(operands[0], np.ndarray | Future | Data | native.Array):
        raise TypeError(f"overwrite=True needs an array, not {type(operands[0]).__name__}")
    if not active_run():
        return _on_arrays(describe, library, _taken(Routine(None), operands), tile, overwrite)
    with _in_open_runtime(operands, overwrite) as arrays:
        return _on_arrays(describe, library, arrays, tile, overwrite)


def _taken(call: Routine, operands: Sequence[Any]) -> list[Any]:
    return [each if type(each) is native.Array else call.take(each) for each in operands]


@shielded_contextmanager
def _in_open_runtime(operands: Sequence[Any], written: bool) -> Iterator[list[Any]]:
    """Under MPI each rank works alone, since ranks with other devices choose other tiles."""
    with routine_in(active_run()) as call, ExitStack() as stack:
        if cluster := active_cluster():
            on_every_rank = interruptible(cluster.on_every_rank)
            operands = [on_every_rank(each, written) for each in operands]
            stack.enter_context(cluster.on_this_rank_alone())
        stack.callback(call.return_inputs)
        yield _taken(call, operands)


def _on_arrays(
    describe: Describe,
    library: Callable[..., Any] | None,
    arrays: list[Any],
    tile: int | None,
    overwrite: bool,
) -> Any:
    if overwrite and not arrays[0].flags.writeable:
        raise ValueError("overwrite=True needs a writable array, and this one is read-only")
    # A subclass, such as numpy.matrix or an array with units, has a say in NumPy's result.
    are_bare = all(type(each) in (np.ndarray, np.memmap, native.Array) for each in arrays)
    bare = [each if type(each) is native.Array else np.asarray(each) for each in arrays]
    problem = describe(*bare) if are_bare or overwrite or not library else None
    if problem:
        with suppress(OutOfRangeError):
            if running.uses_workers(problem, tile):
                result = running.run_tiles(problem, tile)
                return arrays[0] if overwrite else result
        if not (problem.library and library):
            result = running.run_alone(problem)
            return arrays[0] if overwrite else result
    assert library
    result = running.run_library(problem.name if problem else "linalg", library, arrays)
    if simulating() and problem:
        return problem.pack(
            *(np.zeros(problem.batch + o.given_shape, o.dtype) for o in problem.outputs)
        )
    return result


def _on_tiled_arrays(describe: Describe, operands: Sequence[Any], tile: int | None) -> Any:
    first = operands[0]
    if not isinstance(first, TiledArray):
        raise TypeError("with a TiledArray, the first operand must be one too; use sl.mpi.scatter")
    if tile not in (None, first.tile[0]):
        raise ValueError(
            f"a TiledArray keeps its own tiles of {first.tile}, so leave out tile={tile}"
        )
    with without_pruning(), routine() as call:
        tiled = [a if isinstance(a, TiledArray) else scatter(a, first.tile[-1]) for a in operands]
        problem = describe(*tiled)
        if problem is None or problem.batch:
            given = " and ".join(f"{each.dtype} of shape {each.shape}" for each in tiled)
            raise TypeError(f"this call has no algorithm for tiles of {given}; use rt.gather first")
        return OnRanks(call, problem).solve()
