// Runs a costly loop once for each stretch of equal inputs.
//
// Fields often have such stretches: a background that nothing has reached yet, padding, or a
// coordinate that is the same along a row.
#pragma once

#include "array/loop.hpp"

namespace starloom::array {

inline bool is_costly(const Loop& loop) { return !loop.is_exact && loop.nanoseconds >= 2; }

// Each step must be the size of an element, or zero for an input. Returns the floating-point
// exceptions that the loop has raised.
int call_sparing_repeats(const Loop& loop, char* const* arguments, intptr_t count,
                         const intptr_t* steps);

}  // namespace starloom::array
