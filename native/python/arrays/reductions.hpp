// Reductions, and the selections that need one first. Each returns null or false if NumPy's own
// code must do the work.
#pragma once

#include "python/arrays/ufuncs.hpp"

namespace starloom::arrays {

// One pass over the dimensions in the mask `reduced`. The result keeps them, with a partial result
// for each segment, and has `identity`'s type. A null ufunc counts the true elements.
nb::object reduce_segments(Ufunc* ufunc, Array& array, unsigned reduced, nb::handle identity,
                           bool in_c_order = false);

// As `array[mask]` and `array[mask] = value`, for a mask of the array's shape.
nb::object read_masked(Array& array, Array& mask);
bool write_masked(Array& array, Array& mask, PyObject* value);
// As `source[indices]`, for one dimension and indices that are known to be within it.
nb::object take(Array& source, Array& indices);

}  // namespace starloom::arrays
