// Lets Python save what it must before SIGTERM ends the process.
//
// A Python handler would not run while the main thread is in a long call of a library, and the
// program would see it as set. So a handler in C wakes a thread, which then ends the process.
#pragma once

#include <nanobind/nanobind.h>

namespace termination {

void bind(nanobind::module_& module);

}  // namespace termination
