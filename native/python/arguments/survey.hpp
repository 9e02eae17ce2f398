// A description as plain Python data, for check=True and for calibration.
#pragma once

#include "python/arguments/delivery.hpp"

namespace starloom {

// For each node, the fields of starloom.checking.nodes.Node. With a delivery, they are
// about what the body gets.
nb::list survey(const Description& description, const Delivery* delivery);

void bind_survey(nb::module_& module);

}  // namespace starloom
