// Data that a body has put into a holder or returned, where waiting calls will find it.
//
// Those calls were not ordered by that data, since they could not see it when they were submitted.
// So a later call that reaches it in another way first waits for all of them.
#pragma once

#include <unordered_map>

#include "python/arguments/overlaps.hpp"
#include "python/calls/job.hpp"

namespace starloom {

class MovedData {
  public:
    // The running job has put this list of values where tasks will find them by that identity.
    // Returns whether the waiting tasks had to be put in program order.
    bool note(const Job& job, Executor& executor, const void* identity, nb::handle values,
              bool may_be_written);
    // Counts the times that a body has put data into a holder, or returned some that others have.
    uint64_t count() const { return count_; }
    void note_move() { ++count_; }

    bool empty() const { return entries_.empty(); }
    // Whether the node is moved data, and the call is not ordered after its other users.
    bool is_unordered(const Node& node, const Description& call);
    // Whether the task with this number may only read the node.
    bool is_read_only(const Node& node, uint64_t sequence) const {
        auto entry = entries_.empty() ? entries_.end() : entries_.find(node.object);
        return entry != entries_.end() && sequence < entry->second.read_only_until;
    }
    // Call it once all tasks before this one have finished.
    void forget_before(uint64_t sequence);

  private:
    struct Entry {
        nb::object object{};
        bool may_be_written = false;
        uint64_t read_only_until = 0;      // tasks before this one may only read it
        uint64_t known_from = 0;           // the first task that was opened with it in place
        std::vector<const void*> holders;  // a call that has all of these is ordered by them
        std::optional<Layout> layout{};    // of an array that keeps memory
    };

    void add(const Node& node, Entry entry);
    // An array is found by its bytes, since a buffer leads to them by way of no other array.
    std::vector<Entry*> entries_at(const Node& node);
    std::vector<const void*> holders_of(const Node& node);
    template <class Test>
    void drop_if(Test&& test);

    // Guarded by the GIL.
    uint64_t count_ = 0;
    std::unordered_map<PyObject*, Entry> entries_;
    LayoutIndex<Entry> by_memory_;  // those that have a layout
    size_t weight_ = 0;             // of the entries that were added since the last sweep
};

}  // namespace starloom
