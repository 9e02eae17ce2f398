"""Takes hold of one GPU's counters, and lets go of everything in reverse order."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from starloom.counters.cupti import library, structs
from starloom.counters.cupti.catalogue import Catalogue, MetricSet
from starloom.counters.cupti.library import Cupti, cuda
from starloom.counters.errors import CounterError

_CLOCK_RATE_KHZ = 13  # CU_DEVICE_ATTRIBUTE_CLOCK_RATE
# No callback is ever enabled, so the driver never calls into Python.
_NO_CALLBACK = ctypes.CFUNCTYPE(None)(lambda: None)

_lock = threading.RLock()  # guards the two below: CUPTI allows one subscriber in a process
_held: set[int] = set()
_subscription = ExitStack()


class Gpu:
    """`ordinal` is CUDA's, as in CuPy and PyTorch."""

    def __init__(self, ordinal: int, sampling: bool) -> None:
        count, self._device, self.context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
        cuda("cuDeviceGetCount", ctypes.byref(count))
        if not 0 <= ordinal < count.value:
            raise ValueError(f"there is no GPU {ordinal}: CUDA sees {count.value}")
        self.cupti, self.ordinal = library.cupti(), ordinal
        self._process = os.getpid()
        with ExitStack() as self._closing:
            _hold(self.cupti, ordinal)
            self._closing.callback(_release, ordinal)
            cuda("cuDeviceGet", ctypes.byref(self._device), ordinal)
            cuda("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), self._device)
            self._closing.callback(cuda, "cuDevicePrimaryCtxRelease_v2", self._device)
            with self.current():
                chip = self.cupti.call("DeviceGetChipName", deviceIndex=ordinal).pChipName.decode()
                self.catalogue = Catalogue(chip, sampling, availability=self._available(sampling))
            self._closing = self._closing.pop_all()

    def _available(self, sampling: bool) -> Any:
        function = f"{'PmSampling' if sampling else 'Profiler'}GetCounterAvailability"
        where = {"deviceIndex": self.ordinal} if sampling else {"ctx": self.context}
        size = self.cupti.call(function, **where).counterAvailabilityImageSize
        image = structs.image(size)
        self.cupti.call(
            function, **where, counterAvailabilityImageSize=size, pCounterAvailabilityImage=image
        )
        return image

    def prepare(self, sets: Iterable[tuple[str, ...]]) -> list[MetricSet]:
        return [MetricSet(self._closing.enter_context(self.catalogue.host()), s) for s in sets]

    def clock_hz(self) -> float:
        rate = ctypes.c_int()
        cuda("cuDeviceGetAttribute", ctypes.byref(rate), _CLOCK_RATE_KHZ, self._device)
        return rate.value * 1e3

    @contextmanager
    def current(self) -> Iterator[None]:
        cuda("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            cuda("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def synchronize(self) -> None:
        with self.current():
            cuda("cuCtxSynchronize")

    @property
    def inherited(self) -> bool:
        """A forked child must not call CUDA, not even to clean up."""
        return os.getpid() != self._process

    def close(self) -> None:
        """Every step is tried. A broken context refuses some, and then there is no more to do."""
        if not self.inherited:
            with suppress(CounterError):
                self._closing.close()


def _hold(cupti: Cupti, ordinal: int) -> None:
    # Recent versions of PyTorch's profiler don't subscribe, so CUPTI would not report them.
    if getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
        raise CounterError("another profiler is attached (torch.profiler)", "Stop it", "busy")
    with _lock:
        if ordinal in _held:
            why = f"this process already collects counters on GPU {ordinal}"
            raise CounterError(why, "End that measurement first: they can't be nested", "busy")
        if not _held:
            with ExitStack() as undo:
                undo.callback(cupti.library.cuptiUnsubscribe, _subscribe(cupti))
                cupti.call("ProfilerInitialize")
                undo.callback(cupti.call, "ProfilerDeInitialize")
                _subscription.push(undo.pop_all())
        _held.add(ordinal)


def _release(ordinal: int) -> None:
    with _lock:
        _held.remove(ordinal)
        if not _held:
            _subscription.close()


def _subscribe(cupti: Cupti) -> ctypes.c_void_p:
    handle, holder = ctypes.c_void_p(), ctypes.create_string_buffer(256)
    if hasattr(cupti.library, "cuptiSubscribe_v2"):
        about = structs.parameters(
            "Subscribe_v2",
            subscriberName=b"Starloom",
            oldSubscriberName=holder,
            oldSubscriberSize=len(holder),
        )
        code = cupti.library.cuptiSubscribe_v2(
            ctypes.byref(handle), _NO_CALLBACK, None, ctypes.byref(about)
        )
    else:
        code = cupti.library.cuptiSubscribe(ctypes.byref(handle), _NO_CALLBACK, None)
    name = holder.value.decode(errors="replace")
    cupti.check("Subscribe", code, f" ({name})" if name else "")
    return handle
