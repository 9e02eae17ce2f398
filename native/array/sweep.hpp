// Runs a chain's machine code over one block.
#pragma once

#include "array/kernel.hpp"

namespace starloom::array {

struct Block {
    int ndim;
    const Extents &start, &extents;
    const Extents& packed;  // the strides of a value, in elements
};

// `values` has the address of each value's first element.
void sweep(const Kernel& kernel, const Chain& chain, const Block& block, char* const* values,
           char* spills);

}  // namespace starloom::array
