"""A stand-in for cuBLASLt or, with FAKE_GPU=mi300, hipBLASLt, on the played GPUs.

Its functions are C function pointers with the headers' types, so arguments cross as they really
do. The constants are written out again here. It can't show what a real GPU rounds or refuses.
"""

import ctypes
import itertools
import os
import sys
from ctypes import c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import ml_dtypes
import numpy as np

IS_AMD = os.environ.get("FAKE_GPU") == "mi300"
TYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 10: "i4", 14: ml_dtypes.bfloat16}
if IS_AMD:
    TYPES |= {1000: ml_dtypes.float8_e4m3fnuz, 1001: ml_dtypes.float8_e5m2fnuz}
    PREFIX, NOT_SUPPORTED, TRANSPOSED = "hipblasLt", 7, {111: False, 112: True}
    SCALES = {0: "f2", 2: "f4", 6: "f4", 7: "f8", 9: "i4"}
    ATTRIBUTES = {"MatmulDesc": {0: "transa", 1: "transb"}, "MatrixLayout": {0: "count", 1: "step"}}
else:
    TYPES |= {28: ml_dtypes.float8_e4m3fn, 29: ml_dtypes.float8_e5m2}
    PREFIX, NOT_SUPPORTED, TRANSPOSED = "cublasLt", 15, {0: False, 1: True}
    SCALES = {64: "f2", 68: "f4", 77: "f4", 70: "f8", 72: "i4"}
    ATTRIBUTES = {"MatmulDesc": {3: "transa", 4: "transb"}, "MatrixLayout": {5: "count", 6: "step"}}
ATTRIBUTES["MatmulPreference"] = {1: "workspace"}
WIDTHS = {"step": c_int64, "workspace": c_uint64}
ALGORITHM = 0x1234

alive = {}
_addresses = itertools.count(1 << 40, 64)  # beyond 32 bits, like real ones
library = SimpleNamespace()


def _export(name, *types):
    def register(function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:
                print(f"{PREFIX}{name}: {error!r}")
                return 99

        setattr(library, PREFIX + name, ctypes.CFUNCTYPE(c_int, *types)(call))

    return register


def _object(kind, *fields):
    @_export(f"{kind}Create", c_void_p, *(type for _, type in fields))
    def create(out, *values):
        address = c_void_p.from_address(out).value = next(_addresses)
        given = dict(zip((name for name, _ in fields), values, strict=True))
        alive[address] = SimpleNamespace(kind=kind, count=1, step=0, **given)

    @_export(f"{kind}Destroy", c_void_p)
    def destroy(address):
        assert alive.pop(address).kind == kind

    @_export(f"{kind}SetAttribute", c_void_p, c_int, c_void_p, c_size_t)
    def set_attribute(address, attribute, value, size):
        name = ATTRIBUTES[alive[address].kind][attribute]
        width = WIDTHS.get(name, c_int32)
        assert size == ctypes.sizeof(width)
        setattr(alive[address], name, width.from_address(value).value)


_object("")
_object("MatmulDesc", ("compute", c_int), ("scale", c_int))
_object("MatmulPreference")
_object("MatrixLayout", ("type", c_int), ("rows", c_uint64), ("columns", c_uint64), ("ld", c_int64))


@_export("MatmulAlgoGetHeuristic", *[c_void_p] * 7, c_int, c_void_p, c_void_p)
def _heuristic(handle, operation, a, b, c, d, preference, wanted, results, found):
    how, types = alive[operation], [alive[layout].type for layout in (a, b, c, d)]
    assert (alive[handle].kind, wanted) == ("", 1)
    assert np.dtype(TYPES[how.scale]) == SCALES[how.compute]
    alive[handle].workspace = alive[preference].workspace
    if types[0] in (28, 29):  # NVIDIA's rules for fp8
        is_tn = TRANSPOSED[how.transa] and not TRANSPOSED[how.transb]
        if not is_tn or types[:2] == [29, 29] or types[2] in (28, 29):
            return NOT_SUPPORTED
    ctypes.memset(results, 0, 96)
    c_uint64.from_address(results).value = ALGORITHM
    c_int.from_address(found).value = 1


def _array(address, dtype, count):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


def _matrices(address, layout):
    x = alive[layout]
    flat = _array(address, TYPES[x.type], (x.count - 1) * x.step + x.ld * x.columns)
    strides = [flat.itemsize * step for step in (x.step, 1, x.ld)]
    return np.ndarray((x.count, x.rows, x.columns), flat.dtype, flat.view("u1"), strides=strides)


@_export("Matmul", *[c_void_p] * 14, c_size_t, c_void_p)
def _matmul(handle, operation, alpha, a, a_is, b, b_is, beta, c, c_is, d, d_is, *rest):
    algorithm, workspace, workspace_bytes, stream = rest
    assert c_uint64.from_address(algorithm).value == ALGORITHM
    assert workspace
    assert workspace_bytes >= alive[handle].workspace
    cuda = sys.modules["cupy"].cuda
    assert stream == cuda.get_current_stream().ptr, "not the stream that the engine waits for"
    cuda.runtime.streamSynchronize(stream)
    assert c != d or vars(alive[c_is]) == vars(alive[d_is])
    how = alive[operation]
    alpha, beta = (_array(scalar, TYPES[how.scale], 1)[0] for scalar in (alpha, beta))
    sums = "f8" if how.scale in (1, 10) else "f4"
    left, right = (
        _matrices(x, layout).astype(sums).transpose((0, 2, 1) if TRANSPOSED[flag] else (0, 1, 2))
        for x, layout, flag in ((a, a_is, how.transa), (b, b_is, how.transb))
    )
    with np.errstate(all="ignore"):
        result = alpha * (left @ right) + (beta * _matrices(c, c_is).astype(sums) if beta else 0)
        _matrices(d, d_is)[...] = result.astype(TYPES[alive[d_is].type])
