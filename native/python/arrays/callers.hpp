// Code that knows only NumPy is shown plain arrays, as far as that can be done. To its `isinstance`
// an sl.Array is one, and so is what an installed library computes from an sl.Array.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// In the order of starloom.arrays.libraries.Audience.
enum class Audience { Aware, Unaware, Library };

// That of the innermost Python frame. It may run Python.
Audience audience();
inline bool is_called_by_library() { return audience() == Audience::Library; }
nb::object plain_for_library(nb::object result, std::span<PyObject* const> given);

// For a slot or a function that may return an array. `given` are its arguments.
template <class Body>
PyObject* for_caller(std::span<PyObject* const> given, Body&& body) {
    return from_python([&] {
        nb::object result = body();
        const bool has_arrays = as_lazy(result) || PyTuple_CheckExact(result.ptr());
        return has_arrays && is_called_by_library() ? plain_for_library(std::move(result), given)
                                                    : std::move(result);
    });
}

void bind_callers(nb::module_& module);

}  // namespace starloom::arrays
