// Threads that a body starts are part of that body: their calls run at once, as its own do.
#pragma once

#include "bind/python.hpp"

namespace starloom {

// From now on, a thread that is started from inside a task is marked with that task's session.
void watch_thread_starts();
// That session's Python object for this thread, or null.
PyObject* session_that_started_thread();

}  // namespace starloom
