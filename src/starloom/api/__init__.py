"""`sl.Runtime`: the one place that joins the runtime to its extensions."""

from starloom import _core
from starloom.api.private_runs import run_on_device
from starloom.data.foreign import Resident
from starloom.data.owned import Data
from starloom.runtime import hooks, numba_threads

_core.install(hooks, Data, Resident, run_on_device)
numba_threads.watch()
