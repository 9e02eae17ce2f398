// The private copies of Reduce arguments.
#pragma once

#include <unordered_map>
#include <vector>

#include "bind/job.hpp"

namespace starloom {

class Devices;

// The tasks of one Reduce group pass their copies on to each other, so there are no more copies
// than workers. The last task to leave the group combines them, before anything else can start.
class Reductions {
  public:
    // A host array, which for an accelerator's place then stays there like any other.
    nb::object private_copy(const Job& job, const Leaf& target, int place);
    // Every job calls this before it finishes, whether it ran or not. Throws if combining does.
    void leave(const Job& job, Executor& executor, const Devices& devices);

  private:
    struct Copy {
        nb::object target;
        nb::object array;
        nb::object reduction;
        const Job* user;
        int place;
    };

    std::unordered_map<const Group*, std::vector<Copy>> copies_;
};

}  // namespace starloom
