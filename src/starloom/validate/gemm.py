"""One matrix product: its sizes, types and layout in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.validate.errors import Unsupported

_MAX_COPIES = 1024


def dtype_of(name: str) -> np.dtype[Any]:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Unsupported(f"{name} needs ml_dtypes: pip install ml-dtypes") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def float_limits(name: str) -> Any:
    dtype = dtype_of(name)
    if issubclass(dtype.type, np.floating):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


class Layout(NamedTuple):
    """A batch of column-major matrices. `leading` and `stride` count elements."""

    rows: int
    columns: int
    leading: int
    stride: int
    batch: int
    type: str

    @property
    def nbytes(self) -> int:
        elements = (self.batch - 1) * self.stride + self.leading * self.columns
        return elements * dtype_of(self.type).itemsize

    def view(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """The matrices in `memory`, indexed by member of the batch, column and row."""
        dtype = dtype_of(self.type)
        strides = [step * dtype.itemsize for step in (self.stride, self.leading, 1)]
        return np.ndarray((self.batch, self.columns, self.rows), dtype, memory, strides=strides)


@dataclass(frozen=True)
class Gemm:
    """C = alpha op(A) op(B) + beta C, where op(A) is m by k. Types have NumPy's names."""

    m: int
    n: int
    k: int
    input: str = "float32"
    output: str = "float32"
    compute: str = "float32"  # or "tf32"
    transa: bool = False
    transb: bool = True
    alpha: float = 1.0
    beta: float = 1.0
    batch: int = 1
    leading: tuple[int, int, int] = (0, 0, 0)  # of A, B and C; raised to their minimum
    strides: tuple[int, int, int] = (0, 0, 0)  # likewise
    init: str = "default"
    rotating_bytes: int = 0

    @property
    def flop(self) -> int:
        return 2 * self.m * self.n * self.k * self.batch

    @property
    def precision(self) -> str:
        return "tf32" if self.compute == "tf32" else self.input

    @property
    def is_plain(self) -> bool:
        """Whether it is the SGEMM or DGEMM that every BLAS has."""
        return self.input == self.output == self.compute and self.input in ("float32", "float64")

    @property
    def types(self) -> str:
        """The input and output types, as messages name them."""
        return self.precision + (f" to {self.output}" if self.output != self.input else "")

    @property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        a = (self.k, self.m) if self.transa else (self.m, self.k)
        b = (self.n, self.k) if self.transb else (self.k, self.n)
        return (
            self._layout(0, *a, self.input),
            self._layout(1, *b, self.input),
            self._layout(2, self.m, self.n, self.output),
        )

    @property
    def copies(self) -> int:
        """How many copies of A and B are used in rotation, so that no cache holds them."""
        a, b, _ = self.layouts
        return min(max(1, -(-self.rotating_bytes // (a.nbytes + b.nbytes))), _MAX_COPIES)

    def _layout(self, which: int, rows: int, columns: int, type: str) -> Layout:
        leading = max(self.leading[which], rows)
        stride = max(self.strides[which], leading * columns)
        return Layout(rows, columns, leading, stride, self.batch, type)
