// Records this rank's slab of an operation on split arrays, with the messages that it needs.
#pragma once

#include "python/arrays/ranks/job.hpp"

namespace starloom::arrays::ranks {

// As `arrays::perform`. Empty if the operation is each rank's own.
std::optional<bool> perform(const array::Operation& operation, std::span<Array* const> arrays);

// For a new array that no operation defines. False if it is too small to be split. It is split
// along its outermost axis if `is_by_rows`, and otherwise along the one that suits its shape.
bool split_new(Array& array, bool zeroed, bool is_by_rows = false);

}  // namespace starloom::arrays::ranks
