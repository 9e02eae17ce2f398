// Runs one loop over a small box at once, with no kernel.
#pragma once

#include "array/box.hpp"
#include "array/loop.hpp"

namespace starloom::array {

// Its arrays are the loop's inputs, and then its output. Whoever guards the log guards both calls.
using LoopBox = Box<kMostLoopArguments>;

void run_over(const Loop& loop, char* const* first, LoopBox box);
// The first input is the output, with no stride along the reduced axes. The steps come in NumPy's
// order: in pairs along the innermost axis, and in turn along the others.
void reduce_over(const Loop& loop, char* result, char* input, LoopBox& box);

}  // namespace starloom::array
