"""The speed of a recorded run's links."""

import numpy as np

from starloom.models import Link
from starloom.trace.arrays import Array, Flags, Reals, find_rows
from starloom.trace.model import Trace, known, numbers

USUAL_LINK = Link(10e-6, 8e9)  # what the policies assume of a link that was never measured
_SMALL_BYTES = 16 << 10  # the time of such a message is nearly all latency


def fitted(nbytes: Array, seconds: Reals) -> Link:
    """The link of the median copy, so that the few which were held up do not slow them all."""
    nbytes, seconds = nbytes[seconds > 0], seconds[seconds > 0]
    small = nbytes <= _SMALL_BYTES
    if small.all():
        latency_s = float(np.median(seconds)) if len(seconds) else USUAL_LINK.latency_s
        return Link(latency_s, USUAL_LINK.bytes_per_s)
    latency_s = float(np.median(seconds[small])) if small.any() else USUAL_LINK.latency_s
    latency_s = min(latency_s, float(np.median(seconds[~small])) / 2)
    each_s = np.median((seconds[~small] - latency_s) / nbytes[~small])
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
