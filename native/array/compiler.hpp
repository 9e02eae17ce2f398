// Turns fused operations into a kernel.
#pragma once

#include "array/kernel.hpp"
#include "array/planner.hpp"

namespace starloom::array {

// Every buffer that the plan stores must have its memory.
void compile(Kernel& kernel, const Fusion& fusion, std::span<const Operation> log,
             const Plan& plan);

}  // namespace starloom::array
