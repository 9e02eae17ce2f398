// The arguments that a quick call can have, and what its body gets for them: plain arrays, scalars,
// and *records*, which are objects of the program's own that hold nothing else.
#pragma once

#include "python/arguments/pending_writes.hpp"
#include "python/calls/job.hpp"

namespace starloom {

// It belongs to the calling thread, which has the GIL.
class QuickArguments {
  public:
    explicit QuickArguments(const Call& call);
    ~QuickArguments();

    // Equal for calls that have the same profile. Zero if the call can't be quick.
    uint64_t key() const { return key_; }
    // False if something is given twice in a way that takes a merging of modes.
    bool deliver();

    // By parameter, once they are delivered.
    PyObject* const* given() const { return given_.begin(); }
    // What the call would be ordered by.
    std::span<const Access> accesses() const { return {accesses_.begin(), accesses_.size()}; }
    // A task that was still running may have changed a record since it was read.
    bool are_current() const;
    // From now on, other threads' calls know that its records may be changing.
    void count_writes(PendingWrites& writes);
    // Whether the body has left its views' shapes and its records' parts as they were.
    bool are_unchanged() const;
    // For the general path to conclude the call.
    void describe(Description& into) const;
    std::span<const Job::Returned::Holder> holders() const {
        return {holders_.begin(), holders_.size()};
    }

  private:
    struct Array {
        PyObject *original, *given;
        bool is_written;
    };

    uint64_t read();
    bool read_record(PyObject* object, Mode mode);
    // Both give null if the call can't be quick after all.
    PyObject* deliver_array(PyObject* object, Mode mode);
    PyObject* deliver_record(const Node& record);
    PyObject* keep(nb::object object) {
        return owned_.push_back(object.ptr()), object.release().ptr();
    }

    const Call& call_;
    SmallVector<PyObject*, 12> owned_;
    SmallVector<PyObject*, 8> given_;
    SmallVector<Array, 8> arrays_;
    SmallVector<Node, 2> records_;                   // with their parts at the call
    SmallVector<Job::Returned::Holder, 2> holders_;  // what the body got for each of those
    Accesses accesses_;
    PendingWrites* writes_ = nullptr;
    const uint64_t key_ = read();
};

}  // namespace starloom
