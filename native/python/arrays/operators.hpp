// The operators of sl.Array, and the protocols through which NumPy's functions reach it.
#pragma once

#include <vector>

#include "python/arrays/array.hpp"

namespace starloom::arrays {

void add_operators(std::vector<PyType_Slot>& slots);
// Once the Python side is there.
void find_operators();

PyObject* array_ufunc(PyObject* self, PyObject* const* values, Py_ssize_t count,
                      PyObject* keywords);
PyObject* array_function(PyObject* self, PyObject* const* values, Py_ssize_t count);

}  // namespace starloom::arrays
