"""Sends array kernels to a device, whatever they cost there."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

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


def launches():
    sl.wait()
    return native.device_counts()[0]


def moved():
    """The bytes that have gone to the device, and that have come back."""
    sl.wait()
    return native.device_counts()[1:]
