// What the rest of the extension needs of sl.Array.
#pragma once

#include "python/python.hpp"

namespace starloom::arrays {

// The type of sl.Array. Constant once the extension is imported.
PyTypeObject* type();
// The plain view that a task of `session` gets. It is null for a call that runs inline.
nb::object view_for_task(nb::handle array, nb::handle session);
// Starts all recorded work that has an effect, for a runtime that is about to wait.
void start_recorded();

void bind(nb::module_& module);

}  // namespace starloom::arrays
