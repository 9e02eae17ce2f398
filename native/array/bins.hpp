// Sorts values into the equal bins of a histogram.
#pragma once

#include <span>

namespace starloom::array {

// Adds each value's weight, or else one, to its bin's total. As in NumPy, the last bin includes its
// upper edge, and values outside the edges count for nothing.
void add_to_bins(std::span<const double> values, const double* weights,
                 std::span<const double> edges, double* totals);

}  // namespace starloom::array
