// The usual forms of NumPy's commonest functions and methods, without its parsing and dispatch.
#pragma once

#include <string_view>

#include "python/arrays/fallback.hpp"

namespace starloom::arrays {

// It returns null for any other form. `original` is NumPy's own function.
using Shortcut = nb::object (*)(PyObject* original, Arguments arguments);

// Throws std::out_of_range for an unknown name.
Shortcut shortcut_named(std::string_view name);

// Small products of vectors and matrices; null for any other. `name` is for warnings.
nb::object small_product(PyObject* left, PyObject* right, const char* name);
// Null if it would need a copy, or if the shape is wrong.
nb::object reshaped_view(Array& array, Arguments shape);
nb::object transposed(Array& array);

}  // namespace starloom::arrays
