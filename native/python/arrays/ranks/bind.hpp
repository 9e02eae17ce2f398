#pragma once

#include "python/python.hpp"

namespace starloom::arrays::ranks {

void bind(nb::module_& module);

}  // namespace starloom::arrays::ranks
