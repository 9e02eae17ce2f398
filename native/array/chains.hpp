// Finds the chains in a kernel: instructions in a row that can run as one loop of machine code,
// with the values between them in the processor's registers.
#pragma once

#include "array/kernel.hpp"

namespace starloom::array {

// Whether a chain could do all that the operation needs.
bool suits_chain(const Operation& operation);
// It may reorder the instructions. Call it before registers are assigned.
void find_chains(Kernel& kernel, std::pmr::memory_resource& scratch);

}  // namespace starloom::array
