"""What native/python/arrays looks up by name."""
# ruff: noqa: F401

from operator import getitem, setitem

from numpy import add, matmul, maximum, minimum, where

from starloom.api.default_run import default_session
from starloom.arrays.device_choice import device_allowance, lost_on_device, run_device_section
from starloom.arrays.forms.indexing import get_tiled, set_tiled
from starloom.arrays.forms.products import tiled_product
from starloom.arrays.forms.reductions import identity_of
from starloom.arrays.forms.ufuncs import tiled_ufunc
from starloom.arrays.functions import FUNCTIONS
from starloom.arrays.libraries import adapt_class, audience_of
from starloom.arrays.loops import UFUNCS, check_loop, find_loop, ufunc_for_power
from starloom.arrays.methods import set_layout
from starloom.arrays.warning import called_from, warn, warning_settings
from starloom.arrays.workers import cache_bytes, describe_kernel, wait_for_tasks
