// Descriptions for Python: for costs, for checking, and for layers over several processes.
#pragma once

#include "python/arguments/delivery.hpp"

namespace starloom {

// What a call's cost may depend on, as a starloom.costs.calls.Sizes.
nb::object sizes_of(const Description& description, size_t parameter_count);

// A starloom.data.arguments.nodes.Node for each node. With a delivery, they have what a body gets.
nb::list nodes_of(const Description& description, const Delivery* delivery = nullptr);

// A description that belongs to no task.
struct Inspection {
    nb::object callable;  // it keeps the parameters alive
    size_t parameter_count = 0;
    Description description;
    nb::object captures;  // from a survey; see `open_call_unless_known`
};

// For other extensions, as the capsule `_core.surveyor`. Each returns something new, or null with
// a Python error. Futures and sl.empty data stay unopened. Given a session and not None, a survey
// first waits for the tasks that change its holders, so it does not depend on when it is made.
struct Surveyor {
    Inspection* (*call)(PyObject* session, PyObject* task, PyObject* args, PyObject* kwargs,
                        PyObject* known_captures);
    Inspection* (*value)(PyObject* session, PyObject* label, PyObject* value, PyObject* mode);
    PyObject* (*name_of)(const Description& description, int node);
};

void bind_inspection(nb::module_& module);

}  // namespace starloom
