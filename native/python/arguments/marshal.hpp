// Converts between Python objects and the arguments and results of native bodies.
#pragma once

#include <optional>

#include "exec/c_call.hpp"
#include "python/calls/callable.hpp"

namespace starloom {

// One value per parameter of the plan; they must outlive the call.
void marshal(const Plan& plan, PyObject* const* values, std::optional<CCall>& call);

// Clears the bits of a register that the type does not use, or extends its sign into them.
uint64_t narrow(uint64_t bits, const CType& type);
nb::object to_python(uint64_t bits, const CType& type);

}  // namespace starloom
