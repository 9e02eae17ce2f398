"""Histograms with equal bins. The workers fill one for each block, and those are added in turn."""

from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_integer, is_lazy
from starloom.runtime.registry import active_run

_BLOCK = 65536  # NumPy's, so that sums of weights have its bits
_MOST_BINS = _BLOCK // 8
_WORK = 100.0  # for one value, in flops' worth of time


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    from starloom.linalg.running import workspace
    from starloom.linalg.workspace import share

    given = [a] if weights is None else [a, weights]
    if not (is_integer(bins) and 0 < bins <= _MOST_BINS and all(map(partial(_suits, a), given))):
        return NotImplemented
    if native.splits_here() or (active_run() and not native.can_open_group()):
        return NotImplemented
    ends = (a.min(), a.max()) if range is None else range
    try:
        edges = np.array(np.histogram_bin_edges(np.empty(0), bins, ends))
    except (TypeError, ValueError):
        return NotImplemented
    if edges.dtype != a.dtype or not np.all(edges[:-1] < edges[1:]):
        return NotImplemented

    with workspace(given, uses_blas=False) as work:
        sources = [work.take(each).reshape(-1) for each in given]
        blocks = work.output((-(-a.size // _BLOCK), bins), a.dtype)
        target = work.take(blocks)
        for part in share(len(target), _WORK * a.size, work.call.cpus):
            values = [each[part.start * _BLOCK : part.stop * _BLOCK] for each in sources]
            work.apply("histogram", partial(_fill, edges), values, [target[part]])
    totals = np.add.accumulate(np.asarray(work.result(blocks)))[-1]
    totals = totals.astype(np.intp if weights is None else a.dtype)
    if density:
        totals = totals / np.diff(edges) / totals.sum()
    return native.adopt(totals), native.adopt(edges)


def _suits(a: Any, each: Any) -> bool:
    is_large = is_lazy(a) and is_lazy(each) and a.size >= 4 * native.tile_size()
    return bool(
        is_large and each.shape == a.shape and each.dtype == float and each.flags.contiguous
    )


def _fill(edges: Any, values: Any, *others: Any) -> None:
    *weights, totals = others
    native.fill_bins(values, weights[0] if weights else None, edges, _BLOCK, totals)
