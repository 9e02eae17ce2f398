// Shows Python's side each call with which any library of this process opens or changes a file.
// That includes Python itself. starloom.arrays.ranks.files decides what becomes of them.
#pragma once

#include "python/python.hpp"

namespace starloom::arrays::ranks {

void bind_file_calls(nb::module_& module);

}  // namespace starloom::arrays::ranks
