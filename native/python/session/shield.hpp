// Keeps signals' handlers from running, and raising, inside a body on the program's thread.
#pragma once

#include "python/python.hpp"

namespace starloom {

// Every call that runs at once comes through here, so it does without nanobind's dispatch.
template <class Action>
void shielded(Action action) {
    static thread_local Action* due;
    static PyMethodDef method{
        "run_tasks",
        [](PyObject*, PyObject*) { return from_python([] { return (*due)(), nb::none(); }); },
        METH_NOARGS, nullptr};
    static PyObject *call = nullptr, *no_arguments = PyTuple_New(0);
    if (!call)
        call = hook("shielded_often")(checked(PyCFunction_New(&method, nullptr))).release().ptr();
    Action* const outer = std::exchange(due, &action);
    PyObject* result = Py_TYPE(call)->tp_call(call, no_arguments, nullptr);
    due = outer;
    checked(result);
}

}  // namespace starloom
