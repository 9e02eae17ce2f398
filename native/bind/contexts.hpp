// Captures the submitter's context variables for its tasks.
#pragma once

#include "bind/python.hpp"

namespace starloom {

// A context object for each pending task would be most of the garbage collector's work, so tasks
// share one snapshot for as long as no variable changes. Each runs in a copy of it.
class Contexts {
  public:
    nb::object snapshot() {
        nb::object current = checked(PyContext_CopyCurrent());
        if (latest_ && variables_of(current) == variables_of(latest_)) return latest_;
        latest_ = current;  // dropping the old one may let another thread replace this one
        return current;
    }

    void clear() { drop(latest_); }

  private:
    // A context that was never entered refers to one object: its immutable map of variables.
    static PyObject* variables_of(nb::handle context) {
        PyObject* found = nullptr;
        auto remember = [](PyObject* referent, void* into) {
            *static_cast<PyObject**>(into) = referent;
            return 0;
        };
        Py_TYPE(context.ptr())->tp_traverse(context.ptr(), remember, &found);
        return found;
    }

    nb::object latest_;
};

}  // namespace starloom
