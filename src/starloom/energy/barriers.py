"""Waits for work that was started and has not finished, so that a window holds all of it."""

import ctypes
import os
import sys

from starloom.barriers import wait_at_barriers


def synchronize() -> None:
    wait_at_barriers()
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)  # only if the program loaded it
    except OSError:
        _wait_for_rocm()
    else:
        _wait_for_cuda(driver)


def _wait_for_cuda(driver: ctypes.CDLL) -> None:
    """CuPy, PyTorch, JAX and Numba share each GPU's primary context. This creates none."""
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    context, popped = ctypes.c_void_p(), ctypes.c_void_p()
    if driver.cuDeviceGetCount(ctypes.byref(count)):  # not initialised
        return
    for ordinal in range(count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            or not active.value
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        ):
            continue
        if not driver.cuCtxPushCurrent_v2(context):
            driver.cuCtxSynchronize()  # a kernel's fault is sticky, and its owner will see it
            driver.cuCtxPopCurrent_v2(ctypes.byref(popped))
        driver.cuDevicePrimaryCtxRelease_v2(device)


def _wait_for_rocm() -> None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        for ordinal in range(torch.cuda.device_count()):
            torch.cuda.synchronize(ordinal)
    if cupy and os.path.exists("/dev/kfd"):
        for ordinal in range(cupy.cuda.runtime.getDeviceCount()):
            cupy.cuda.Device(ordinal).synchronize()
