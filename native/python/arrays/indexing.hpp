// `array[key]` and `array[key] = value`.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// The index must lie within the first axis.
nb::object get_row(Array& array, int64_t index);
nb::object get_item(Array& array, PyObject* key);
// A null value deletes, which NumPy refuses.
void set_item(Array& array, PyObject* key, PyObject* value);

}  // namespace starloom::arrays
