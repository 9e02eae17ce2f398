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

def has_other_views(array: Any) -> bool:
    """Whether any other array shows the same memory."""

def is_shared(array: Any) -> bool:
    """The same, but always true while arrays are split, since ranks collect at other times."""

def expose(array: Any, pins: bool) -> Any:
    """A plain view. With `pins`, the memory counts as exposed for good."""

def adopt(plain: Any) -> Any:
    """An sl.Array on the same memory, or else the argument."""

def warning_of_writes(view: Array) -> Array: ...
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

def fill_bins(values: Any, weights: Any, edges: Any, block: int, totals: Any) -> None:
    """A row of totals for each block of values. It takes plain arrays, and releases the GIL."""

def reduce(ufunc: object, array: Any, axis: object, keepdims: bool, identity: object) -> Any:
    """In the type of the identity."""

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

def open_device(
    driver: object, capacity: int, largest_buffer: int, link_bytes_per_s: float, is_forced: bool, /
) -> bool:
    """For a starloom.arrays.offload.Driver. False if another is open."""

def look_for_device() -> None:
    """At the next flush, however little work there has been."""

def has_device() -> bool: ...
def multiply_on_device(a: Any, b: Any, out: Any, on_cpus_s: float, /) -> bool:
    """For stacks of matrices. False if it is left to the CPUs."""

def device_lessons() -> tuple[list[Any], float, float]:
    """The kernels' new samples, the seconds gained so far, and the link's bytes per second or 0."""

def device_busy_s() -> float: ...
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
def line_times() -> list[tuple[CodeType, int, int, list[tuple[str, int, int, int, int]]]]:
    """Code, instruction and nanoseconds; for each delay its cause, count, wait, NumPy's time and
    the bytes gathered from other ranks."""

def set_alarm(seconds: float, text: str, exits: bool) -> Callable[[], None]:
    """Unless the result is called by then, a thread that needs no GIL writes the text."""

def watch_new_libraries(watches: bool) -> None:
    """Says whether the file handler sees the calls of the libraries loaded since last time."""

def set_file_handler(
    handler: Callable[[str, bytes, bytes | None, int, int], int | None] | None, with_reads: bool
) -> None:
    """It gets a C function's name, one or two paths, flags and a mode, on any Python thread."""

def join_ranks(
    mpi: dict[str, int], room: int, describe: Callable[[CodeType | None, int], str]
) -> None:
    """From now on this thread's large arrays are split. `mpi` has MPI's addresses and handles,
    and `room` is the most bytes to gather."""

def leave_ranks() -> None:
    """Collective, and straight after `meet`."""

def let_threads_run(lets: bool) -> None:
    """While this is on, no wait for another rank keeps the GIL."""

def splits_here() -> bool:
    """Whether this thread's new arrays may be split."""

def is_split(array: object) -> bool: ...
def smallest_split() -> int: ...
def split_empty(shape: Sequence[int], dtype: object, is_by_rows: bool) -> Any:
    """None if it would not be split. With `is_by_rows` any size is, along the outermost axis."""

def own_part(array: Any, writes: bool) -> tuple[Any, int, int, int, object] | None:
    """A plain view, the axis that is cut, the range of it that this rank owns, and a value that
    is equal for arrays which are cut alike.

    Use only that range, and only until the array is next used. None unless the array is split, and
    each index of one axis has one owner.
    """

def combine(data: memoryview) -> None:
    """Collective. Each bit becomes the `or` of that bit on all ranks."""

def make_all_whole(cause: str, must: bool) -> None:
    """Gathers every split array. Unless it must, it leaves those that there is no room for."""

def compare_later(data: bytes) -> None: ...
def meet(place: str, vote: int) -> int | None:
    """Waits for all ranks, and gives the largest vote. None if they differ and nothing has been
    split; if something has, that ends the job."""

def report_failure(text: str) -> None:
    """Rank 0 shows the first, and aborts the job unless all ranks soon end."""

def traffic() -> tuple[int, int]:
    """The messages that this rank has sent, and their bytes. Gathering is not counted."""

def set_form_on_ranks(function: object, form: Callable[..., object]) -> None:
    """It is tried first wherever arrays may be split."""
