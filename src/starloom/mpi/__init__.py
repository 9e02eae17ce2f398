"""Runs one task program on many MPI ranks. `sl.Runtime(comm=...)` turns it on.

These names also work in a single process, and without mpi4py.
"""

from starloom.data.arguments.wrappers import local
from starloom.data.tiled import TiledArray
from starloom.mpi.errors import DivergenceError, RankError, RemoteResultError
from starloom.mpi.launch import world
from starloom.mpi.pruned import pruning
from starloom.mpi.scattering import scatter

TiledMatrix = TiledArray

__all__ = [
    "DivergenceError",
    "RankError",
    "RemoteResultError",
    "TiledMatrix",
    "local",
    "pruning",
    "scatter",
    "world",
]
