// Opens a call: its arguments, and what its bodies reach by themselves.
#pragma once

#include "python/arguments/opener.hpp"
#include "python/calls/job.hpp"

namespace starloom {

// Most bodies refer only to modules, functions and constants. For those, one copy serves for as
// long as no variable changes, and the job gets that instead of a description of it.
void open_call(Opener& opener, Job& job, const Call& call, bool variables_are_settled);
// Returns that copy, or null. It describes the bodies unless the copy is the `known` one.
nb::object open_call_unless_known(Opener& opener, const Call& call, nb::handle known,
                                  bool variables_are_settled);

// A tuple of the program's classes that the call reaches, or null.
nb::object classes_of(const Opener& opener, const Job& job);

// That copy, if the body has one and it is up to date; else null. It runs no Python.
nb::handle current_captures(const Body& body);

// For a job that has such a copy.
nb::object classes_of(const Job& job);
nb::handle copied_function(const Job& job, int implementation);
// False if a definition that its bodies use by reference has been replaced. The second raises then.
bool has_its_definitions(const Job& job);
void verify_definitions(const Job& job);

}  // namespace starloom
