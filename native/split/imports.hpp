// Replaces functions of the C library for the other libraries of this process.
//
// A library calls such a function through a table that the loader has filled, so writing into those
// tables does what LD_PRELOAD would, without starting the process again.
#pragma once

#include <map>
#include <set>
#include <string>

namespace starloom::split {

// One thread at a time may use it.
class Imports {
  public:
    // Throws std::runtime_error on a system that has no such tables.
    explicit Imports(std::map<std::string_view, void*> replacements);

    // These concern the libraries that have been loaded since either was last called. The one that
    // has the replacements is always left alone.
    void replace_in_new();
    void leave_new_alone();

  private:
    const std::map<std::string_view, void*> replacements_;
    std::set<std::string> seen_;
};

}  // namespace starloom::split
