"""The values that models, the store and machines exchange."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

IMPORTED = "imported"  # the `Key.code` of entries that another tool measured
CORES = "CPU cores"  # among a footprint's scalars, if above one; no parameter can have this name
QUANTITIES = ("time", "energy")
SERIAL = "serial"  # an unlisted quantity beside a time; see starloom.costs.serial_times
GAIN = "gain"  # another: the seconds that a device saved the latest run with an array kernel
MAX_BYTES = 1 << 63  # of one array
MAX_AMOUNT = 1e100  # of seconds or joules, so that sums of squares stay finite


@dataclass(frozen=True)
class Footprint:
    """What the cost of a call is taken to depend on. `size_bytes` is the total of its arrays.

    Attributes:
        arrays: The shape and `dtype.str` of each, in argument order.
        scalars: The names and values of the parameters that the task's `footprint` names.
        terms: The names and values of the task's `terms`.
    """

    arrays: tuple[tuple[tuple[int, ...], str], ...]
    scalars: tuple[tuple[str, float], ...] = ()
    terms: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of_size(cls, size_bytes: int) -> "Footprint":
        """The footprint of a call of which only the total bytes are known."""
        return cls((((size_bytes,), ""),))

    @property
    def cores(self) -> int:
        """How many the call had."""
        for name, value in self.scalars:
            if name == CORES and 1 < value < MAX_BYTES:
                return int(value)
        return 1

    def on_cores(self, cores: int) -> "Footprint":
        if cores == self.cores:
            return self
        scalars = [pair for pair in self.scalars if pair[0] != CORES]
        scalars += [(CORES, float(cores))] if cores > 1 else []
        return replace(self, scalars=tuple(sorted(scalars)))

    @property
    def size_only(self) -> bool:
        return len(self.arrays) == 1 and not self.arrays[0][1]

    @property
    def size_bytes(self) -> int:
        # On Python 3.11 a `cached_property` has one lock, which a fork can leave held.
        size: int | None = vars(self).get("size_bytes")
        if size is None:
            size = sum(math.prod(shape) * item_size(dtype) for shape, dtype in self.arrays)
            vars(self)["size_bytes"] = size
        return size

    def __str__(self) -> str:
        if self.size_only:
            parts = [f"{self.size_bytes} bytes"]
        else:
            parts = [array_text(shape, dtype) for shape, dtype in self.arrays]
        parts += [f"{name}={value:g}" for name, value in self.scalars + self.terms]
        return ", ".join(parts) or "no arrays"


@cache
def item_size(dtype: str) -> int:
    return np.dtype(dtype).itemsize if dtype else 1


def is_array(shape: Sequence[int], dtype: str) -> bool:
    """Whether a file's shape and `dtype.str` could be those of an argument."""
    if len(shape) > 64 or not all(0 <= length < 2 * MAX_BYTES for length in shape):
        return False
    if not dtype:  # a size alone, which StarPU's files hold in 64 bits
        return len(shape) == 1
    is_plain = re.fullmatch(r"[<>|=]?[biufcmMOSUV]\d*(\[\w+\])?", dtype)
    try:
        return bool(is_plain) and math.prod(shape) * item_size(dtype) < MAX_BYTES
    except (TypeError, ValueError):
        return False


def array_text(shape: tuple[int, ...], dtype: str) -> str:
    """Such as `float32[960,960]`."""
    described = np.dtype(dtype)
    name = described.name if described.kind in "biufc" and described.isnative else dtype
    return f"{name}[{','.join(map(str, shape))}]"


@dataclass(frozen=True)
class Key:
    """Names one model.

    Attributes:
        task: The task's name.
        implementation: Its label.
        code: The `code_hash` of the implementation.
        hardware: A device's name, or `cpu_hardware()`.
        kind: Such as `"cpu"`, `"cuda"` or `"opencl"`.
        quantity: `"time"` in seconds, or `"energy"` in joules.
    """

    task: str
    implementation: str
    code: str
    hardware: str
    kind: str
    quantity: str = "time"


@dataclass(frozen=True)
class Summary:
    """Samples, as Welford's method keeps them: `m2` is the sum of squared deviations."""

    count: int
    mean: float
    m2: float = 0.0

    @property
    def std(self) -> float:
        """The population deviation."""
        return math.sqrt(max(self.m2, 0.0) / self.count) if self.count > 0 else 0.0

    @property
    def usable(self) -> bool:
        is_bounded = math.isfinite(self.m2) and self.std < MAX_AMOUNT
        return self.count > 0 and 0 <= self.mean < MAX_AMOUNT and is_bounded

    def merge(self, other: "Summary") -> "Summary":
        """Chan's pairwise update, which subtracts no large sums from each other."""
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        step = other.mean - self.mean
        share = other.count / count
        m2 = self.m2 + other.m2 + step * step * self.count * share
        return Summary(count, self.mean + step * share, m2)

    def with_count(self, count: int) -> "Summary":
        """The same mean and deviation with another weight."""
        if count == self.count or not self.count:
            return self
        return Summary(count, self.mean, self.m2 * (count / self.count))


@dataclass(frozen=True)
class Estimate:
    """A predicted time in seconds or energy in joules, its spread, and where it comes from."""

    mean: float
    std: float
    source: str


@dataclass(frozen=True)
class Prediction:
    """What `Runtime.predict` returns.

    Attributes:
        seconds: The body's time, without transfers. On a device it comes from events.
        std_s: Its spread.
        joules: The energy above idle power, or `None` if it has not been measured.
        source: One of the model's sources, such as `"history"`. It may also be `"cost function"`,
            or `"flops"` for a task with no samples, from the rate that `starloom validate`
            measured.
    """

    seconds: float
    std_s: float
    joules: float | None
    source: str


@dataclass(frozen=True)
class Link:
    """One direction of a connection between two memories."""

    latency_s: float
    bytes_per_s: float

    def seconds(self, nbytes: float) -> float:
        """The time of one copy that has the link to itself."""
        return self.latency_s + nbytes / self.bytes_per_s
