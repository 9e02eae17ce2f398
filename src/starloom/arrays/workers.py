"""How array operations meet the runtime that serves them."""

from types import CodeType

from starloom import _core
from starloom._core import arrays as native
from starloom.api import default_run
from starloom.arrays.device_choice import look_if_it_paid
from starloom.arrays.device_times import kernel_name
from starloom.runtime.registry import active_run, open_runs


def wait(*arrays: object) -> None:
    """Finish the pending work on these arrays, or all of it. Only timing needs this."""
    for array in arrays:
        if native.is_on_device(array):  # there it can stay
            native.settle_everything()
        elif isinstance(array, native.Array):
            native.settle(array)
    if not arrays:
        native.settle_everything()
    if run := active_run():
        run.operations.wait(arrays)


def configure(cpus: int | None, trace: str | None) -> None:
    """Call it before the first operation. A trace starts now, so that a bad folder fails now."""
    default_run.configure(cpus, trace)
    if trace:
        native.start_workers()


def cache_bytes() -> int:
    from starloom.devices.cpu import affinity
    from starloom.devices.topology import cache_share

    return cache_share(affinity())


def describe_kernel(
    session: _core.Session,
    structure: int,
    in_tile: int,
    elements: int,
    code: CodeType | None,
    instruction: int,
) -> int | None:
    """The profile for one tile of a fused kernel, which is named for the line that it ends on."""
    from starloom.models import Footprint

    if (run := open_runs.get(session)) is None:
        return None
    name = kernel_name(code, instruction)
    look_if_it_paid(run, name, f"{structure:016x}", elements)
    return run.costs.describe_native(name, f"{structure:016x}", Footprint((((in_tile,), "|u1"),)))


def wait_for_tasks(session: _core.Session, view: object) -> None:
    if (run := open_runs.get(session)) and not session.closed:
        run.operations.wait((view,))
