// The private copies of Reduce arguments.
#pragma once

#include <unordered_map>
#include <vector>

#include "bind/job.hpp"

namespace starloom {

// The tasks of one Reduce group pass their copies on to each other, so there are no more copies
// than workers. The last task to leave the group combines them, before anything else can start.
class Reductions {
  public:
    // `via` is the future that the target came from, if any.
    nb::object private_copy(const Job& job, PyArrayObject* target, Future* via,
                            nb::handle reduction);
    // Every job calls this before it finishes, whether it ran or not. Throws if combining does.
    void leave(const Job& job, Executor& executor);

  private:
    struct Copy {
        nb::object target;
        nb::object array;
        nb::object reduction;
        const Job* user;
    };

    std::unordered_map<const Group*, std::vector<Copy>> copies_;
};

}  // namespace starloom
