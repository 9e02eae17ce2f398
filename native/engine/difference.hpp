#pragma once

#include <vector>

#include "engine/layout.hpp"

namespace starloom {

// Appends layouts that together hold exactly the bytes of `a` that are not in `b`. Both are memory,
// and stand for all the bytes that they cover. Returns false if that takes more than `steps`.
//
// Slices of one array leave a few pieces, whatever their size: a matrix less a column is one
// strided layout and two ends.
bool subtract(const Layout& a, const Layout& b, int64_t steps, std::vector<Layout>& pieces);

}  // namespace starloom
