#pragma once

#include "engine/layout_index.hpp"
#include "engine/region.hpp"

namespace starloom {

using RegionIndex = LayoutIndex<Region>;

}  // namespace starloom
