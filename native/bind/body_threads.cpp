#include "bind/body_threads.hpp"

#include <cstring>

#include "bind/session.hpp"

namespace starloom {
namespace {

bool has_marked_threads = false;

// CPython raises these events in the parent, with the new thread's bound `_bootstrap` first.
int on_audit_event(const char* event, PyObject* arguments, void*) {
    if (event[0] != '_' || std::strncmp(event, "_thread.start_", 14)) return 0;
    PyObject* done = from_python([&] {
        const nb::handle session = Session::of_running_body();
        PyObject* start = PyTuple_GET_SIZE(arguments) ? PyTuple_GET_ITEM(arguments, 0) : Py_None;
        if (session && PyMethod_Check(start)) {
            hook("mark_thread")(nb::handle(PyMethod_GET_SELF(start)), session);
            has_marked_threads = true;
        }
        return nb::none();
    });
    Py_XDECREF(done);
    return done ? 0 : -1;
}

}  // namespace

void watch_thread_starts() {
    static bool is_watching = false;
    if (!std::exchange(is_watching, true) && PySys_AddAuditHook(on_audit_event, nullptr) < 0)
        throw nb::python_error();
}

// The thread's own object keeps the session alive.
PyObject* session_that_started_thread() {
    thread_local PyObject* mark = nullptr;
    if (!has_marked_threads) return nullptr;
    if (!mark) mark = hook("mark_of_this_thread")().ptr();
    return mark == Py_None ? nullptr : mark;
}

}  // namespace starloom
