"""What `site/sitecustomize.py` does to each module."""

import ctypes
import os
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from doubles.played_cuda import build

_FOLDER = Path(os.environ["PLAYED_CUDA"])
_WORK_WITHOUT_A_DRIVER = {"cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion"}


@cache
def library():
    """Once libraries of NVIDIA's names are loaded, nothing looks for the real ones."""
    for soname in build.LIBRARIES:
        ctypes.CDLL(_FOLDER / soname)
    played = ctypes.CDLL(_FOLDER / "libplayed.so")
    played.played_redirect.restype = played.played_has_context.restype = ctypes.c_bool
    played.played_used_bytes.restype = ctypes.c_size_t
    played.played_leave_free.argtypes = [ctypes.c_int, ctypes.c_size_t]
    return played


def runtime(module):
    """The CUDA runtime is linked into this module, and talks to a driver in ways that NVIDIA does
    not publish. So each of its functions is made to jump to ours.
    """
    played = library()
    functions = {
        name: int(address, 16)
        for address, kind, name in build.symbols(module.__file__, "--defined-only")
        if kind in "tT"
    }
    entry = ctypes.CDLL(module.__file__).PyInit_runtime
    base = ctypes.cast(entry, ctypes.c_void_p).value - functions["PyInit_runtime"]
    for name in functions.keys() - _WORK_WITHOUT_A_DRIVER:
        if re.fullmatch(r"cuda[A-Z]\w+", name):
            ours = getattr(played, name, played.played_unknown_call)
            assert played.played_redirect(ctypes.c_void_p(base + functions[name]), ours), name


def blas(_module):
    from scipy.linalg import cython_blas, cython_lapack

    from starloom.tasks.native_body import capsule_address

    capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    for name in (p + routine for p in "sd" for routine in ("gemm", "syrk", "trsm", "potrf")):
        address = ctypes.c_void_p(capsule_address(capsules[name]))
        library().played_set_routine(name.encode(), address)


def compiler(module):
    with_nvrtc = module._NVRTCProgram.compile

    def compile_twice(program, options=(), log_stream=None):
        cubin, lowered = with_nvrtc(program, options, log_stream)
        if program.method != "cubin":  # CuPy only asks for the compiler's version
            return cubin, lowered
        symbols = {name.decode() for name in re.findall(rb"\0\.nv\.constant0\.(\w+)", cubin)}
        expressions = {symbol: symbol for symbol in symbols if not symbol.startswith("_Z")}
        expressions |= {symbol: text for text, symbol in (lowered or {}).items()}
        return build.kernels(_FOLDER, program.src, options, expressions).encode(), lowered

    module._NVRTCProgram.compile = compile_twice


def device_files(built_in):
    built_in._has_driver = lambda: True


def blaslt(module):
    from doubles import fake_blaslt

    module._open = lambda vendor: fake_blaslt.library


def vendor(engine):
    """There is no ROCm build of CuPy here, so only the validation engine is told of AMD's GPU."""
    from doubles.fake_blaslt import IS_AMD

    if IS_AMD:
        properties = {"gcnArchName": b"gfx942:sramecc+:xnack-"}
        engine.runtime = SimpleNamespace(is_hip=True, getDeviceProperties=lambda _: properties)
