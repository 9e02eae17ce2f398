"""Sends array kernels to a device, whatever they cost there.

`PYTHONPATH=tests python -m arrays.on_devices KIND FIRST COUNT` runs random programs on one.
"""

import os
import sys
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

from arrays.random_programs import check_batch
from device_tasks import runtime_with

import starloom as sl
from starloom._core import arrays as native
from starloom.arrays import offload
from starloom.devices.kernels import operations


@contextmanager
def choosing(choice):
    sl.wait()
    try:
        with mock.patch.dict(os.environ, STARLOOM_ARRAY_DEVICE=choice):
            offload.close()
            yield
    finally:
        offload.background.join()
        offload.close()


@contextmanager
def forced(kind):
    """A failure of the device is an error here, and not a reason to use the CPUs."""
    failures = []
    with choosing(f"{kind}:always"), mock.patch.object(offload, "_warn", failures.append):
        yield failures
    assert not failures, failures


@contextmanager
def only_exact_operations():
    """The others run on the CPUs, so every bit must be NumPy's."""
    with (
        mock.patch.dict(operations.ROUNDED, clear=True),
        mock.patch.dict(offload._kernels, clear=True),
    ):
        yield


@contextmanager
def late_warnings():
    """Gives a list of texts and places. Recording them in the usual way would prevent fusion."""
    shown = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, _, file, line, *__: shown.append(
            (str(text), file, line)
        )
        warnings._showwarnmsg_impl = lambda _: None
        yield shown


def queue_class(kind):
    return type(offload._queues[sl.devices.find(kind)[0]])


def launches():
    sl.wait()
    return native.device_counts()[0]


def moved():
    """The bytes that have gone to the device, and that have come back."""
    sl.wait()
    return native.device_counts()[1:]


def check_random_programs(kind, seeds):
    """The failures, and the number of kernels that the device ran."""
    check_batch(seeds)  # each loop is checked at its first use, by a kernel of its own
    # Every other batch has room for only a few arrays.
    room = runtime_with(kind, cpus=2, device_memory=8 << 10) if seeds[0] % 2 else nullcontext()
    with only_exact_operations(), forced(kind), room:
        return check_batch(seeds), launches()


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    failed = kernels = 0
    for start in range(first, first + count, 5):
        failures, launched = check_random_programs(sys.argv[1], range(start, start + 5))
        failed, kernels = failed + len(failures), kernels + launched
        for failure in failures:
            print(failure, end="\n\n", flush=True)
    print(f"{failed} of {count} programs failed. The device ran {kernels} kernels.")
    sys.exit(failed > 0)
