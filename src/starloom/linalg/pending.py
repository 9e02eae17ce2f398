"""The workspace for sl.Arrays. The call returns while its tasks still run, if that is safe."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from numpy.typing import NDArray

from starloom._core import arrays as native
from starloom.linalg import callers
from starloom.linalg.windows import Matrix
from starloom.linalg.workspace import DType, Workspace
from starloom.runtime.library_threads import limits
from starloom.runtime.registry import open_runs
from starloom.runtime.routine import Routine
from starloom.signals import interruptible


class Pending(Workspace):
    def __init__(self, group: native.TaskGroup, tile: int | None, waits: bool) -> None:
        super().__init__(Routine(open_runs[group.session]), tile)
        self._group, self._must_wait = group, waits
        self._outputs: list[Any] = []
        self._kept: list[Any] = []  # what the checks read; a view does not keep its memory
        self._launch = 0
        self._error: Exception | None = None

    def limit_threads(self) -> None:
        """The default runtime leaves BLAS its threads, except while tiles are pending."""
        limits.acquire(self._group)
        limits.apply()

    def take(self, array: Any) -> Matrix:
        self._must_wait |= not native.is_private(array)
        if type(array) is not native.Array:
            return array
        return self._group.take(array, any(array is each for each in self._outputs))

    def output(self, shape: tuple[int, ...], dtype: DType) -> Any:
        self._outputs.append(array := self._group.empty(shape, dtype))
        return array

    def whole(self, rows: int, columns: int, dtype: DType) -> Matrix:
        self._kept.append(array := self._group.empty((rows, columns), dtype))
        return self._group.take(array, True)

    def _allocate(self, shape: tuple[int, int], dtype: DType) -> NDArray[Any]:
        view: NDArray[Any] = self._group.take(self._group.empty(shape, dtype), True)
        return view

    def close(self) -> None:
        """Call it whatever happens, since the tasks so far need their memory."""
        group = self._group
        self._launch = group.close(lambda: limits.release(group))
        self._outputs.clear()

    def finish(self) -> None:
        can_fail = bool(self._checks or self._applied)
        caller = callers.caller()
        if self._must_wait or (can_fail and callers.could_handle_an_error(caller)):
            interruptible(native.wait_through)(self._launch)
            self._raise_if_bad()
        elif can_fail and caller:
            native.add_check(self._launch, self._late_check(caller))

    def _late_check(self, caller: FrameType) -> Callable[[], None]:
        place = f"{caller.f_code.co_filename}, line {caller.f_lineno}"

        def check() -> None:
            if self._error is None:
                try:
                    return self._raise_if_bad()
                except Exception as error:
                    error.add_note(f"This is the error of the call at {place}.")
                    self._error = error
            raise self._error.with_traceback(None)

        return check
