"""What went between ranks."""

import numpy as np
import pyarrow as pa

from starloom.trace.arrays import Array, groups, load_curve
from starloom.trace.model import Trace, conform, matched, numbers, text_column

INCOMING = "bandwidth in"
OUTGOING = "bandwidth out"
_FALLBACK_NS = 1000


def bandwidth(trace: Trace) -> pa.Table:
    """Each rank's incoming and outgoing bytes per second, with the columns of `tracks`.

    A message's bytes are spread evenly over its flight.
    """
    messages = matched(trace.messages)
    flight = numbers(messages["sent"]), numbers(messages["received"]), numbers(messages["bytes"])
    curves = []
    for name, end in ((INCOMING, "to_rank"), (OUTGOING, "from_rank")):
        for rank, times, values in rate_curves(numbers(messages[end]), *flight):
            same = np.zeros(len(times), np.int8)
            columns = {"name": text_column(same, [name]), "unit": text_column(same, ["B/s"])}
            curves.append(conform("tracks", {**columns, "time": times, "value": values}, rank))
    return pa.concat_tables(curves or [conform("tracks", {})]).unify_dictionaries()


def rate_curves(
    owner: Array, start: Array, end: Array, sizes: Array
) -> list[tuple[int, Array, Array]]:
    """For each owner, the times at which its bytes per second change, and the new values."""
    sizes = np.maximum(sizes, 0).astype(np.float64)
    span = end - start
    # A repaired message has no plausible duration, so it goes at the best rate of the others.
    plausible = span > 1
    best = (sizes[plausible] / span[plausible]).max(initial=0)
    assumed = np.clip(sizes / best, 1, 1e15).astype(np.int64) if best else _FALLBACK_NS
    span = np.where(plausible, span, assumed)
    rates = sizes / span * 1e9
    curves = []
    for (who,), rows in groups(owner):
        # Summing floats would leave a remainder, perhaps negative, where the curve is zero.
        step = max(rates[rows].sum(), 1.0) / 2.0**62
        weights = np.rint(rates[rows] / step).astype(np.int64)
        times, totals = load_curve(start[rows], start[rows] + span[rows], weights)
        curves.append((who, times, totals * step))
    return curves


def communication_matrix(trace: Trace) -> pa.Table:
    """`from_rank`, `to_rank`, `count` and `bytes` for each pair of ranks with a whole message."""
    ends = ["from_rank", "to_rank"]
    sums = matched(trace.messages).group_by(ends).aggregate([("sent", "count"), ("bytes", "sum")])
    matrix = sums.select([*ends, "sent_count", "bytes_sum"])
    return matrix.rename_columns([*ends, "count", "bytes"]).sort_by(
        [(e, "ascending") for e in ends]
    )
