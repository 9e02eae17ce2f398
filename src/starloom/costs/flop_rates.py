"""A first guess for a task that has `flops` and no samples, from `starloom validate`'s rates."""

from functools import cache

import numpy as np

from starloom.costs.calls import Call
from starloom.models import Estimate, Footprint, Store


class FlopRates:
    def __init__(self, store: Store) -> None:
        self._rates = cache(store.rates)

    def estimate(self, call: Call, footprint: Footprint, hardware: str) -> Estimate | None:
        if call.task.flops is None:
            return None
        rates = self._rates(hardware, f"flops/{_precision(footprint)}")
        rate = rates[-1] if rates else None  # each replaces those before it
        flops = call.flops() if rate else None
        return Estimate(flops / rate, flops / rate, "flops") if rate and flops else None


def _precision(footprint: Footprint) -> str:
    """The widest real type that the call computes in. Indices and masks don't count."""
    dtypes = [np.dtype(dtype) for _, dtype in footprint.arrays if dtype]
    if reals := [np.finfo(dtype).dtype for dtype in dtypes if dtype.kind in "fc"]:
        return max(reals, key=lambda dtype: dtype.itemsize).name
    return dtypes[0].name if dtypes else "float64"
