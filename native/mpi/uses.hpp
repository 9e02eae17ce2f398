// The owned data and futures in the description of a call, and so where the call runs.
#pragma once

#include "mpi/directory.hpp"
#include "python/arguments/placement.hpp"

namespace starloom::mpi {

constexpr int kNowhere = -2;

// An sl.Data's family and its place in that, or None. See starloom.data.owned.
inline DataField member_field("_member");

// What a call does with one sl.Data.
struct DataUse {
    nb::handle data;
    DataEntry* datum;
    Mode mode;
    nb::handle reduction;  // set if all that it does is this one reduction
    nb::object local;      // the array that the task gets, on a rank that is not the owner
    // It overlaps another of the call's uses, and one of the two writes.
    bool is_aliased = false;
};

struct FutureUse {
    nb::handle future;
    int home;
    bool writes;
    bool signal_only;  // named by `after`
};

// Collects them for one call at a time. Its handles are borrowed from the call's description.
class Uses {
  public:
    Uses(uint64_t router, int rank, int ranks) : router_(router), rank_(rank), ranks_(ranks) {}

    // If it `may_prune`, named data counts as written, since only its owner can tell.
    Placement add_call(const Description& description, bool may_prune = false);
    // The runner of a call that can be pruned and changes nothing that this rank knows of, or else
    // kEverywhere. It may also give that for such a call, if the data is new to this rank.
    int runner_if_foreign(const Description& description) const;
    // Whether only the runner and the owners of its data need to see the call.
    bool can_be_pruned(int runner) const;
    // For a pruned call: raises if it reads data of this rank's that nothing has written.
    void require_written(const Description& description) const;
    // For the program's own access, which runs no code. Unless `checked`, data need not have been
    // written.
    void add_values(const Description& description, bool checked);
    void add_after(nb::handle future);
    // Numbers the data that is new, and returns a hash of all uses. Call it once the call is
    // certain.
    uint64_t commit(bool is_pruned = false);
    void clear();

    bool writes_owned() const;
    uint64_t router() const { return router_; }

    std::vector<DataUse> data;
    std::vector<FutureUse> futures;

  private:
    bool add(const Description& description, const Node& node, bool checked);
    DataEntry& entry_of_whole(const Description& description, const Node& node);
    DataEntry& entry_of_slice(DataEntry& whole, nb::handle slice);
    void read_family(nb::handle value, DataEntry& whole) const;
    void find_aliases();

    const uint64_t router_;
    const int rank_;
    const int ranks_;
    uint64_t next_id_ = 0;
    uint64_t calls_ = 0;
    bool may_prune_ = false;
    const Node* unwritten_ = nullptr;
};

}  // namespace starloom::mpi
