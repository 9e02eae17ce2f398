// Moves the kernels that make an array next to the first that needs it, so that it is still in the
// cache by then, and so that fewer temporaries exist at once.
#pragma once

#include "array/planner.hpp"

namespace starloom::array {

// What becomes of a buffer's memory in one plan.
enum class Life : uint8_t { Unstored, Ends, Lasts };

// `lives` is indexed by a buffer's `notes`.
void order_kernels(std::vector<Fusion>& fusions, std::span<const Operation> log,
                   std::span<const Life> lives);

}  // namespace starloom::array
