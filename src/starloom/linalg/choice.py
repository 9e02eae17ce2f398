"""Chooses between tiles and one call with the library's threads, from their measured times.

Each class of problem is measured once for a machine. So the choice, and with it the rounding of a
result, stays the same from call to call and from run to run.
"""

import math
import timeit
from collections.abc import Callable

from starloom.linalg.problem import Problem
from starloom.runtime.options import default_calibration

# In flops for each core. Above it, starting the workers no longer counts, and measuring takes long.
_MOST_MEASURED = 1e9
_ROUNDS = 3
_WARMING_UP_S = 0.02  # the library's threads may need that long to find cores of their own
# The library's threads spin after a call, on the cores that the next array operations need.
_LEAD_NEEDED_BY_TILES = {False: 1.03, True: 0.92}

Way = Callable[[], object]

_known: dict[object, bool] = {}


def is_large(problem: Problem, cpus: int) -> bool:
    return problem.work > _MOST_MEASURED * cpus


def tiles_are_faster(
    problem: Problem, cpus: int, is_lazy: bool, by_tiles: Way, by_library: Way
) -> bool:
    """Either way must return when its results are finished."""
    arrays = tuple((tuple(map(_rounded, a.shape)), a.dtype.str) for a in problem.inputs)
    kind = problem.name, arrays, cpus, is_lazy
    if kind not in _known:
        from starloom.models import Footprint, Key, Store, Summary, cpu_hardware

        footprint = Footprint(arrays, (("cores", cpus), ("on sl.Array", int(is_lazy))))
        ways = {"tiles": by_tiles, "library": by_library}
        keys = [Key(f"linalg.{problem.name}", way, "", cpu_hardware(), "cpu") for way in ways]
        store, calibrate = Store(), default_calibration()
        stored = [store.entries(key).get(footprint) for key in keys]
        times = [each for each in stored if each and calibrate != "force"]
        if len(times) < len(keys):
            times = [Summary(1, each) for each in _measure(by_tiles, by_library)]
            if calibrate != "freeze":
                store.add((key, footprint, t, True) for key, t in zip(keys, times, strict=True))
        _known.setdefault(kind, times[0].mean * _LEAD_NEEDED_BY_TILES[is_lazy] < times[1].mean)
    return _known[kind]


def _rounded(length: int) -> int:
    return int(2 ** round(math.log2(length))) if length else 0


def _measure(by_tiles: Way, by_library: Way) -> tuple[float, float]:
    """The first call pays for starting threads, and other programs can only add to a time."""
    tiles_s = min(timeit.repeat(by_tiles, number=1, repeat=_ROUNDS))
    library = timeit.repeat(by_library, number=1, repeat=_ROUNDS)
    while min(library) > tiles_s and sum(library) < _WARMING_UP_S:
        library.append(timeit.timeit(by_library, number=1))
    return tiles_s, min(library)
