// The lines of the user's program that operations come from, and how each wants its errors.
#pragma once

#include <map>

#include "python/arrays/array.hpp"

namespace starloom::arrays {

// What NumPy's error state and the warning filters ask of an operation that can warn. In the order
// of starloom.arrays.warning.Timing.
enum class Timing { Later, AtItsLine, InNumPy };

// The GIL guards it. It is never freed.
struct Line : array::Site {
    struct Delay {
        int64_t count = 0, wait_ns = 0, numpy_ns = 0, gathered_bytes = 0;
    };

    nb::object code;  // null if it is unknown
    int instruction = 0;
    nb::object module;    // its name
    nb::object settings;  // for its warnings
    Timing timing = Timing::Later;
    int raised = 0;          // with no settings, it keeps NumPy's flags here in place of warning
    unsigned shortcuts = 0;  // operations that were not recorded because of `ran_alone`
    std::map<std::string, Delay> delays;  // by what forced them, while lines are being timed
};

// It may run Python.
Line& current_line();

// While it lives, this thread's operations belong to the line that made it, and not to the
// helpers that they pass through.
class OnBehalfOfCaller {
  public:
    OnBehalfOfCaller();
    ~OnBehalfOfCaller();

  private:
    bool is_outermost_;
};

// Inside a tiled form, a stand-in for `function` whose warnings name the program's line.
nb::object as_from_caller(nb::object function);

// Gives the floating-point warnings of the kernels that have finished.
void report_warnings();
// From the flags of <cfenv>.
int numpy_flags(int exceptions);
void bind_sites(nb::module_& module);

}  // namespace starloom::arrays
