// Operations whose result has an element for each position. Each returns null or false if it has
// done nothing, and NumPy's own code must. That is also how errors get NumPy's words.
#pragma once

#include "python/arrays/ufuncs.hpp"

namespace starloom::arrays {

// `out` may be null.
nb::object apply(Ufunc& ufunc, std::span<PyObject* const> inputs, PyObject* out = nullptr,
                 NPY_CASTING casting = NPY_SAME_KIND_CASTING);
// As `target[...] = value`. With `defines`, the target is a new array.
bool assign(Array& target, PyObject* value, bool defines = false);

// `order` is 'C', or 'K' for that of the array's strides.
nb::object make_like(Array& array, int type, char order);
nb::object copy_of(Array& array, int type, char order);
// `shifts` has one for each dimension.
nb::object roll(Array& array, std::span<const int64_t> shifts);

}  // namespace starloom::arrays
