// Divides an operation among the ranks. Each records only its own slab of it.
#pragma once

#include <span>

#include "array/operation.hpp"
#include "split/spread.hpp"

namespace starloom::split {

struct Slabs {
    int axis;
    Spread spread;

    bool is_on_one_rank() const { return spread.owner(0) == spread.owner(spread.length - 1); }
};

// In elements. A smaller array is split only if it is computed from one that is.
int64_t smallest_split(int ranks);

// For a new contiguous array of this shape.
Slabs even_slabs(const array::Extents& shape, int ndim, int ranks);

// `homes` are those of the output and then the inputs, with null for what is not split.
Slabs choose_slabs(const array::Operation& operation, std::span<const Home* const> homes,
                   int ranks);
// For the buffer that the operation defines: each row is where it is computed.
Home home_of_result(const array::Operation& operation, const Slabs& slabs);
// The work at those indices of the axis, as an ordinary operation on the same buffers.
array::Operation slab_of(array::Operation operation, int axis, Range range);

}  // namespace starloom::split
