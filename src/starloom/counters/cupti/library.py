"""Loads CUPTI and the CUDA driver, checks the version, and turns error codes into advice."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from starloom.counters.cupti import structs
from starloom.counters.errors import CounterError

Call = Callable[..., Any]

# CUPTI 12.8, 12.9, and 13.0 to 13.5: their headers agree with `structs`.
KNOWN_VERSIONS = (range(26, 29), range(130000, 130600))
_NEEDS_A_DRIVER = 130200  # from here on, even listing metrics fails or crashes without one
_INSTALL = (
    "pip install nvidia-cuda-cupti==13.0.85 (for CUDA 12, nvidia-cuda-cupti-cu12==12.9.79), "
    "or name a libcupti.so in STARLOOM_CUPTI"
)
_SIBLINGS = ("libnvperf_host.so", "libnvperf_target.so")

_STOP_IT = "Stop Nsight, cuda-gdb, torch.profiler or DCGM's profiling, and try again"
_ADVICE = {
    26: ("another profiler holds the GPU's counters", _STOP_IT, "busy"),
    39: ("another profiler is attached", _STOP_IT, "busy"),
    35: (
        "GPU counters need permission (ERR_NVGPUCTRPERM)",
        "Run as root or with CAP_PERFMON, or load the nvidia module with "
        "NVreg_RestrictProfilingToAdminUsers=0",
        "permission",
    ),
    40: ("the hypervisor does not allow GPU counters", "Enable them for this vGPU", "permission"),
    27: ("CUPTI does not support this GPU", "It needs compute capability 7.5", "absent"),
    33: ("this virtual GPU has no counters", "Use a passed-through GPU", "absent"),
    41: ("confidential computing hides the GPU's counters", "Use its devtools mode", "absent"),
    42: ("a mining GPU has no counters", "", "absent"),
    43: ("this MIG slice does not have these counters", "Use a whole GPU", "absent"),
    44: ("GPUs in SLI have no counters", "Turn SLI off", "absent"),
    45: ("this GPU has no counters under WSL", "", "absent"),
    46: ("this CUPTI does not know the GPU", "Install a newer nvidia-cuda-cupti", "version"),
}


class CuptiError(CounterError):
    code = 0


class Cupti:
    def __init__(self, library: Any) -> None:
        self.library = library
        version = ctypes.c_uint32()
        if hasattr(library, "cuptiGetVersion"):
            library.cuptiGetVersion(ctypes.byref(version))
        self.version = version.value
        if not any(self.version in known for known in KNOWN_VERSIONS):
            why = f"CUPTI's API version is {self.version}; Starloom knows CUPTI 12.8 to 13.5"
            raise CounterError(why, _INSTALL, "version")
        if lacking := [name for name in structs.FIELDS if not hasattr(library, f"cupti{name}")]:
            raise CounterError(f"this CUPTI has no cupti{lacking[0]}", _INSTALL, "version")
        if self.version >= _NEEDS_A_DRIVER:
            try:
                driver()
            except CounterError as error:
                why = f"{error.why}, which CUPTI 13.2 and later need even to list metrics"
                raise CounterError(why, _INSTALL, "absent") from None

    def call(self, function: str, **fields: Any) -> Any:
        """Returns the parameters, with their outputs filled in."""
        parameters = structs.parameters(function, self.version, **fields)
        self.check(function, getattr(self.library, f"cupti{function}")(ctypes.byref(parameters)))
        return parameters

    def calls_on(self, prefix: str, **handle: int) -> Call:
        """`call` for one object's functions, which are then named without their prefix."""
        return lambda function, **fields: self.call(prefix + function, **handle, **fields)

    def check(self, function: str, code: int, detail: str = "") -> None:
        if not code:
            return
        text = ctypes.c_char_p()
        self.library.cuptiGetResultString(code, ctypes.byref(text))
        plain = f"cupti{function} gave {(text.value or b'error').decode()} ({code})"
        why, remedy, cause = _ADVICE.get(code, (plain, "Check that CUPTI matches the driver", ""))
        error = CuptiError(why + detail, remedy, cause or "failed")
        error.code = code
        raise error


def cupti() -> Cupti:
    return _load(os.environ.get("STARLOOM_CUPTI", ""))


@cache
def _load(named: str) -> Cupti:
    loaded = Cupti(_open(named))
    _load_siblings(_path_of(loaded.library))
    return loaded


def _open(named: str) -> ctypes.CDLL:
    if named:
        try:
            return ctypes.CDLL(named)
        except OSError as error:
            why = f"STARLOOM_CUPTI does not load ({error})"
            raise CounterError(why, _INSTALL, "absent") from None
    sonames = ("libcupti.so.13", "libcupti.so.12")
    for soname in sonames:  # two copies in one process would fight, so PyTorch's comes first
        with suppress(OSError):
            return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    for path in (*(folder / soname for folder in _folders() for soname in sonames), *sonames):
        with suppress(OSError):
            return ctypes.CDLL(str(path))
    raise CounterError("CUPTI is not installed", _INSTALL, "absent")


def _folders() -> Iterator[Path]:
    for entry in filter(os.path.isabs, sys.path):
        yield Path(entry, "nvidia", "cu13", "lib")
        yield Path(entry, "nvidia", "cuda_cupti", "lib")
    yield Path(sys.prefix, "lib")  # conda
    nvcc = shutil.which("nvcc")
    toolkits = [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), nvcc and Path(nvcc).parent.parent]
    for toolkit in filter(None, (*toolkits, "/usr/local/cuda")):
        yield Path(toolkit, "extras", "CUPTI", "lib64")
        yield Path(toolkit, "lib64")
        yield from sorted(Path(toolkit).glob("targets/*/lib"))


def _path_of(library: Any) -> Path:
    about = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(library.cuptiGetVersion, about)
    return Path(os.fsdecode(about[0] or b""))


def _load_siblings(path: Path) -> None:
    """CUPTI asks the loader for them by name alone, which finds none, or another version's.

    Once they are loaded, that name means them.
    """
    for folder in (path.parent, path.resolve().parent):
        if (folder / _SIBLINGS[0]).exists():
            wanted = [str(folder / name) for name in _SIBLINGS if (folder / name).exists()]
            break
    else:
        wanted = [_SIBLINGS[0]]
    try:
        for sibling in wanted:
            ctypes.CDLL(sibling)
    except OSError as error:
        why = f"{path} needs {_SIBLINGS[0]} beside it ({error})"
        raise CounterError(why, _INSTALL, "absent") from None


@cache
def driver() -> Any:
    remedy = "Check that `nvidia-smi` works"
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise CounterError("there is no NVIDIA driver", remedy, "absent") from None
    if code := library.cuInit(0):
        raise CounterError(f"the NVIDIA driver finds no GPU (error {code})", remedy, "absent")
    return library


def cuda(function: str, *arguments: Any) -> None:
    if code := getattr(driver(), function)(*arguments):
        raise CounterError(f"{function} gave CUDA error {code}")
