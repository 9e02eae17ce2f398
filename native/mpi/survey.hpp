// Descriptions of calls, which the core extension makes.
#pragma once

#include <memory>

#include "python/arguments/inspection.hpp"

namespace starloom::mpi {

using Survey = std::shared_ptr<const Inspection>;

inline const Surveyor* surveyor = nullptr;

inline Survey checked_survey(Inspection* made) {
    if (!made) throw nb::python_error();
    return Survey(made);
}

// `mode` may be None.
inline Survey survey_value(nb::handle session, nb::handle label, nb::handle value,
                           nb::handle mode) {
    return checked_survey(surveyor->value(session.ptr(), label.ptr(), value.ptr(), mode.ptr()));
}

inline nb::object name_in(const Description& description, int node) {
    return checked(surveyor->name_of(description, node));
}

}  // namespace starloom::mpi
