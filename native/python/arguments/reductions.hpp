// The private copies of Reduce arguments.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "python/calls/job.hpp"

namespace starloom {

class Devices;

// Each task gets copies of its own, and they are added to their targets in program order. So the
// bits depend neither on timing nor on where one group ends and the next begins.
class Reductions {
  public:
    explicit Reductions(int workers) : workers_(workers) {}

    // For a job that has just been submitted, and has a Reduce argument.
    void join(const Job& job, Executor& executor);
    // A host array, which for an accelerator's place then stays there like any other.
    nb::object private_copy(const Job& job, const Description& description, int node, int place);
    // Every job calls this before it finishes, whether it ran or not. Throws if combining does.
    void leave(const Job& job, Executor& executor, const Devices& devices);

  private:
    struct Copy {
        nb::object target;
        nb::object array;
        nb::object reduction;
    };
    struct Member {
        std::vector<Copy> copies;
        bool is_done = false;
        bool on_device = false;
    };
    struct Queue {
        std::deque<Member> members;  // in program order, until they have been added
        int64_t joined = 0;
        bool is_combining = false;
    };
    struct Seat {
        Group* group;
        Member* member;
    };
    using Seats = std::unordered_map<Layout, Seat, LayoutHash>;

    void combine(Queue& queue, bool is_last, const Devices& devices, nb::object& error);

    const int workers_;
    std::unordered_map<const Group*, Queue> queues_;
    std::unordered_map<const Job*, Seats> seats_;
};

}  // namespace starloom
