// Captures the submitter's context variables for its tasks.
#pragma once

#include "python/references.hpp"

namespace starloom {

// A context object for each pending task would be most of the garbage collector's work, so tasks
// share one snapshot for as long as no variable changes. Each runs in a copy of it.
class Contexts {
  public:
    nb::object snapshot() {
        PyObject* current = PyThreadState_Get()->context;
        if (current && is_latest(current)) return latest_;
        const nb::object copy = checked(PyContext_CopyCurrent());
        if (is_latest(copy)) return latest_;
        latest_variables_ = variables_of(copy);
        latest_ = copy;  // dropping the old one may let another thread replace this one
        return copy;
    }

    // For one body to run in.
    nb::object copy_of(nb::handle snapshot) {
        if (spare_ && snapshot.is(latest_) && spare_variables_ == latest_variables_)
            return std::move(spare_);
        return checked(PyContext_Copy(snapshot.ptr()));
    }
    // A copy that its body has neither changed nor kept serves the next one too.
    void recycle(nb::object copy) {
        if (!has_one_reference(copy.ptr()) || !is_latest(copy)) return;
        spare_variables_ = latest_variables_;
        std::swap(spare_, copy);
    }

    void clear() {
        drop(latest_);
        drop(spare_);
    }

  private:
    bool is_latest(nb::handle context) const {
        return latest_ && variables_of(context) == latest_variables_;
    }

    // The last object that a context refers to is its immutable map of variables.
    static PyObject* variables_of(nb::handle context) {
        PyObject* found = nullptr;
        auto remember = [](PyObject* referent, void* into) {
            *static_cast<PyObject**>(into) = referent;
            return 0;
        };
        Py_TYPE(context.ptr())->tp_traverse(context.ptr(), remember, &found);
        return found;
    }

    // Guarded by the GIL. No code runs in these two contexts, so their variables stay as they are.
    nb::object latest_;
    nb::object spare_;
    PyObject* latest_variables_ = nullptr;
    PyObject* spare_variables_ = nullptr;
};

}  // namespace starloom
