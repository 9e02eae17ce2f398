// Reductions. Each function returns null if NumPy's own code must do the work.
#pragma once

#include "python/arrays/ufuncs.hpp"

namespace starloom::arrays {

// As `ufunc.reduce(array, axis, keepdims=keeps_axes)`, in the type of `identity`.
nb::object reduce(Ufunc& ufunc, Array& array, PyObject* axis, bool keeps_axes, nb::handle identity);

// One pass over the dimensions in the mask `reduced`. The result keeps them, with a partial result
// for each segment, and has `identity`'s type. A null ufunc counts the true elements.
nb::object reduce_segments(Ufunc* ufunc, Array& array, unsigned reduced, nb::handle identity,
                           bool in_c_order = false);

}  // namespace starloom::arrays
