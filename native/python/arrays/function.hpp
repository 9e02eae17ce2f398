// One of NumPy's functions or methods, as it works on sl.Arrays. It tries a shortcut, then a tiled
// form, and then NumPy's own code. starloom.arrays.functions makes them.
#pragma once

#include "python/arrays/shortcuts.hpp"

namespace starloom::arrays {

// `function` is one of these, or else any callable, which then gets plain arrays.
nb::object call_for_dispatcher(PyObject* function, Arguments arguments);
void bind_functions(nb::module_& module);

}  // namespace starloom::arrays
