"""Sees through the binding that OpenMP gives to threads that it did not start.

GNU's runtime binds the thread that loads it to the first *place*, and so it does to any other
thread at its first parallel region. LLVM's and Intel's bind a thread at its first call.
"""

import ctypes
import os
from typing import Any

_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def binds_threads() -> bool:
    return hasattr(os, "sched_setaffinity") and any(name in os.environ for name in _VARIABLES)


def unbound_cores() -> set[int]:
    """This thread's cores, widened to all places if it is bound to one of them."""
    own = os.sched_getaffinity(0)
    if len(own) == os.cpu_count():  # looking for the libraries takes milliseconds
        return own
    from threadpoolctl import ThreadpoolController

    cores = set(own)
    for library in ThreadpoolController().lib_controllers:
        if library.user_api == "openmp" and hasattr(library.dynlib, "omp_get_num_places"):
            places = _places(library.dynlib)
            # The first place of a second runtime may lie inside that of the first.
            if any(own <= place for place in places):
                cores.update(*places)
    os.sched_setaffinity(0, own)  # asking may have bound it
    return cores


def bind_now(runtime: Any) -> None:
    """An empty parallel region. A runtime binds a thread only once, so the caller can undo it."""
    if hasattr(runtime, "GOMP_parallel"):  # LLVM's and Intel's have it too
        runtime.GOMP_parallel(ctypes.CDLL(None).free, None, 1, 0)


def _places(runtime: Any) -> list[set[int]]:
    places = []
    for place in range(runtime.omp_get_num_places()):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        places.append(set(cores))
    return places
