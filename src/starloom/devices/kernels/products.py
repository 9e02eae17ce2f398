"""Products of stacks of matrices. device_products.cpp makes their launches."""

from importlib.resources import files
from typing import NamedTuple

from starloom.devices.kernels.description import Target, Unsupported
from starloom.devices.kernels.source import NAME

_LONGEST = 2**31 - 1


class BlasLayout(NamedTuple):
    is_transposed: bool
    leading: int


def blas_layout(rows: int, columns: int, down: int, along: int) -> BlasLayout | None:
    """Of a matrix with these strides, in elements. None if BLAS can't take it."""
    layouts = (False, rows, columns, down, along), (True, columns, rows, along, down)
    for is_transposed, lines, length, leading, step in layouts:
        leading = leading if lines > 1 else length
        if (step == 1 or length == 1) and length <= leading <= _LONGEST and lines <= _LONGEST:
            return BlasLayout(is_transposed, leading)
    return None


def opencl_source(**settings: object) -> str:
    text = files("starloom.devices.kernels").joinpath("product.cl").read_text()
    return "".join(f"#define {name} {value}\n" for name, value in settings.items()) + text


def opencl_source_for_arrays(item_size: int, target: Target) -> str:
    real = "double" if item_size == 8 else "float"
    if not (target.has_float64 if item_size == 8 else target.has_float32):
        raise Unsupported(f"products of float{8 * item_size}")
    return opencl_source(FOR_ARRAYS=NAME, REAL=real, BLOCK=4, GROUP=16)
