// Ordinary tasks on sl.Arrays, for a library routine that returns before they have run.
#pragma once

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// Waits for the groups whose results may be bad, and raises if one is. That never stops raising,
// since the program would have ended at the routine's call.
void check_task_groups();
void bind_task_groups(nb::module_& module);

}  // namespace starloom::arrays
