"""Hardware and software counts for any code: perf's events on CPUs, CUPTI's metrics on GPUs."""

from starloom.counters.cupti.catalogue import Catalogue
from starloom.counters.cupti.ranges import RangeProfiler
from starloom.counters.cupti.sampler import Report, Sampler
from starloom.counters.errors import CounterError
from starloom.counters.listing import inventory
from starloom.counters.window import Counts, measure

__all__ = [
    "Catalogue",
    "CounterError",
    "Counts",
    "RangeProfiler",
    "Report",
    "Sampler",
    "inventory",
    "measure",
]
