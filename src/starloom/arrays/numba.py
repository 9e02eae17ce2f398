"""Lets Numba's functions take sl.Arrays, and call the functions of `starloom.numpy`."""

from typing import Any

import numpy as np
from numba.core import cgutils, entrypoints, types
from numba.core.boxing import unbox_array
from numba.core.pythonapi import NativeValue, _unboxers
from numba.core.registry import cpu_target
from numba.extending import typeof_impl

from starloom._core import arrays as native


def register() -> None:
    """Numba calls it through an entry point, before it first compiles."""
    typeof_impl.register(native.Array)(
        lambda array, context: typeof_impl(np.asarray(array), context)
    )

    # A function with a signature gets whatever it is called with, so no type of our own would do.
    def unbox(kind: Any, value: Any, c: Any) -> Any:
        first = unbox_array(kind, value, c)
        result = cgutils.alloca_once_value(c.builder, first.value)
        failed = cgutils.alloca_once_value(c.builder, first.is_error)
        with c.builder.if_then(first.is_error, likely=False):
            c.pyapi.err_clear()
            plain = c.pyapi.call_method(value, "__array__")
            with c.builder.if_then(cgutils.is_not_null(c.builder, plain)):
                second = unbox_array(kind, plain, c)
                c.builder.store(second.value, result)
                c.builder.store(second.is_error, failed)
                c.pyapi.decref(plain)
        return NativeValue(c.builder.load(result), is_error=c.builder.load(failed))

    _unboxers.functions[types.Array] = unbox


def type_of_function(original: object) -> object:
    entrypoints.init_all()
    context = cpu_target.typing_context
    context.refresh()
    return context.resolve_value_type(original)
