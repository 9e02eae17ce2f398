"""native/python/arrays. A function that returns Any gives NotImplemented if it did nothing."""

from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any, TypeVar

from numpy import ndarray

_T = TypeVar("_T")

Array = ndarray  # to a type checker

class Function:
    __wrapped__: Any
    def __call__(self, *args: Any, **options: Any) -> Any: ...

class Method(Function): ...

def make_function(
    original: object,
    name: str,
    is_method: bool = False,
    shortcut: str = "",
    tiled: Callable[..., object] | None = None,
    smallest: int = 0,
    only_reads: int = 0,
    opens_lists: bool = True,
    adopts: bool = False,
    overrides: bool = False,
    gives_plain: bool = False,
) -> Function:
    """It tries the shortcut, then the tiled form, and then the original. See `Manner`."""

def install(hooks: ModuleType) -> None: ...
def watching_classes(build_class: _T) -> _T:
    """It passes each new class that has an `__array__` to the hook `adapt_class`."""

def replace_method(kind: type, name: str, method: object) -> None:
    """Even in a class that is written in C."""

def stop_keeping_memory() -> None:
    """Until the next large array, the pool keeps no freed blocks for arrays."""

def start_workers() -> None: ...
def set_limits(
    smallest_recorded: int,
    block: int,
    tile: int,
    window: int,
    vector_bytes: int,
    shared_ns: float,
    /,
) -> tuple[int, int, int, int, int, float]:
    """Returns the old ones. Tests lower them, so that small arrays take the path of large ones."""

def tile_size() -> int: ...
def settle(array: Any) -> None: ...
def settle_everything() -> None: ...
def wait_for_started() -> None: ...
def is_pending(array: Any) -> bool: ...
def is_stored(array: Any) -> bool:
    """Whether it has been given memory."""

def is_shared(array: Any) -> bool:
    """Whether any other array shows the same memory."""

def expose(array: Any, pins: bool) -> Any:
    """A plain view. With `pins`, the memory counts as exposed for good."""

def adopt(plain: Any) -> Any:
    """An sl.Array on the same memory, or else the argument."""

def as_owner(array: _T) -> _T:
    """Clears the `base` of a view that is all that is left of its array."""

def rebind(array: Any, other: Any) -> None: ...
def flags(array: Any) -> tuple[bool, bool, bool]:
    """Whether it is contiguous in C's order, and in Fortran's, and whether it is writeable."""

def set_writeable(array: Any, is_writeable: bool) -> None: ...
def strided_view(array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any: ...
def reshaped_view(array: Any, shape: object) -> Any: ...
def roll(array: Any, shifts: Sequence[int]) -> Any: ...
def take(vector: Any, indices: Any) -> Any:
    """The indices must be int64, and within the vector."""

def reduce_segments(ufunc: object, array: Any, axes: int, identity: object) -> Any:
    """One pass over the axes in the mask. With no ufunc, it counts."""

class TaskGroup:
    """From its opening until `close`, this thread's calls of tasks go to its session."""

    @property
    def session(self) -> Any: ...
    def take(self, array: Any, writes: bool) -> Any:
        """A plain view for its tasks, which follow the work so far. It keeps no memory alive."""

    def empty(self, shape: Sequence[int], dtype: object) -> Any: ...
    def close(self, on_retire: Callable[[], object]) -> int:
        """Returns the number of its launch."""

def open_group() -> TaskGroup | None:
    """None if the calling thread does the array work itself."""

def can_open_group() -> bool: ...
def wait_through(launch: int) -> None: ...
def wait_for_groups() -> None: ...
def add_check(launch: int, raise_if_bad: Callable[[], None]) -> None:
    """No array's value is read until that launch has finished, and the function has returned."""

def check_groups() -> None: ...
def fail_at_exit() -> None: ...
def is_private(array: object) -> bool:
    """Whether it is an sl.Array that neither tasks nor other code can reach."""

def open_device(driver: object, capacity: int, largest_buffer: int, is_forced: bool, /) -> None:
    """From now on kernels may run there. `driver` is a starloom.arrays.offload.Driver."""

def is_on_device(array: Any) -> bool:
    """Whether it is large and probably there, so that NumPy's own code would cost a transfer."""

def close_device() -> None: ...
def fetch_from_device(frees: bool, /) -> None:
    """Makes the host's memory current for all arrays."""

def run_device_section() -> None:
    """Native code calls this, through a shield, for each use of the device."""

def device_counts() -> tuple[int, int, int]:
    """Since the device was opened: launches, and the bytes that went there and came back."""

def set_most_narrow(elements: int, /) -> int:
    """Larger kernels get 64-bit indices on a device. Returns the old limit."""

def time_lines(wanted: bool) -> None: ...
def line_times() -> list[tuple[CodeType, int, int, list[tuple[str, int, int, int]]]]:
    """Code, instruction and nanoseconds; for each delay its cause, count, wait and NumPy's time."""
