// Descriptions for Python: for costs, for checking, and for layers over several processes.
#pragma once

#include "bind/description.hpp"

namespace starloom {

// What a call's cost may depend on, as a starloom.runtime.costs.calls.Sizes.
nb::object sizes_of(const Description& description, size_t parameter_count);

// `_core.Description`.
struct Inspection {
    nb::object callable;  // it keeps the parameters alive
    size_t parameter_count = 0;
    Description description;
};

void bind_inspection(nb::module_& module);

}  // namespace starloom
