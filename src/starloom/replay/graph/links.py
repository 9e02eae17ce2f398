"""The speed of a recorded run's links."""

import numpy as np

from starloom.models import Link
from starloom.trace.arrays import Array, Flags, Reals, find_rows
from starloom.trace.model import Trace, known, numbers

USUAL_LINK = Link(10e-6, 8e9)  # what the policies assume of a link that was never measured
_SMALL_BYTES = 16 << 10  # the time of such a message is nearly all latency


def fitted(nbytes: Array, seconds: Reals, level: float = 0.5) -> Link:
    """The link of the copy at this quantile. A mean would follow the few that were held up."""
    nbytes, seconds = nbytes[seconds > 0], seconds[seconds > 0]
    small = nbytes <= _SMALL_BYTES
    if small.all():
        latency_s = float(np.quantile(seconds, level)) if len(seconds) else USUAL_LINK.latency_s
        return Link(latency_s, USUAL_LINK.bytes_per_s)
    latency_s = float(np.quantile(seconds[small], level)) if small.any() else USUAL_LINK.latency_s
    latency_s = min(latency_s, float(np.quantile(seconds[~small], level)) / 2)
    each_s = np.quantile((seconds[~small] - latency_s) / nbytes[~small], level)
    return Link(latency_s, float(np.clip(1 / max(each_s, 1e-18), 1, None)))


def device_links(trace: Trace, workers: Flags) -> tuple[Link, Link]:
    """To and from the memories of these workers."""
    own, copies = trace.workers.filter(workers), known(trace.transfers, "start", "end", "bytes")
    memories = [numbers(own[column]) for column in ("rank", "memory")]
    seconds = (numbers(copies["end"]) - numbers(copies["start"])) / 1e9
    upload, download = (
        fitted(numbers(copies["bytes"])[rows], seconds[rows])
        for side in ("to_memory", "from_memory")
        for rows in [find_rows(memories, [numbers(copies["rank"]), numbers(copies[side], -1)]) >= 0]
    )
    return upload, download
