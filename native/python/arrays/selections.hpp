// Choosing elements by a mask or by indices. Each function returns null or false if NumPy's own
// code must do the work.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// Whether it is short, contiguous and computed, so that a selection can run at once.
inline bool is_at_hand(const Array& array) {
    return array.count && array.count < array::limits.tile / 2 && !has_joined_ranks &&
           array.storage->is_ready(false) && array.is_contiguous();
}

// As `array[mask]` and `array[mask] = value`, for a mask of the array's shape.
nb::object read_masked(Array& array, Array& mask);
bool write_masked(Array& array, Array& mask, PyObject* value);
// As `source[indices]`, for one dimension and indices that are known to be within it.
nb::object take(Array& source, Array& indices);

}  // namespace starloom::arrays
