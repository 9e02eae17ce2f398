// The owned data and futures in the description of a call, and so where the call runs.
#pragma once

#include "mpi/directory.hpp"
#include "python/arguments/placement.hpp"
#include "python/calls/future.hpp"

namespace starloom::mpi {

constexpr int kNowhere = -2;

// What a call does with one sl.Data.
struct DataUse {
    nb::handle data;
    Datum* datum;
    Mode mode;
    nb::handle reduction;  // set if all that it does is this one reduction
    nb::object local;      // the array that the task gets, on a rank that is not the owner
};

struct FutureUse {
    nb::handle future;
    int home;
    bool writes;
    bool signal_only;  // named by `after`
};

// The rank that has it, or kEverywhere.
int owner_of(const Node& node);

// It borrows from the description.
class Uses {
  public:
    Uses(uint64_t router, int rank, int ranks) : router_(router), rank_(rank), ranks_(ranks) {}

    Placement add_call(const Description& description);
    // For the program's own access, which runs no code. Unless `checked`, data need not have been
    // written.
    void add_values(const Description& description, bool checked);
    void add_after(nb::handle future);
    void add_reduced(nb::handle value);
    // Numbers the data that is new, and returns a hash of all uses. Call it once the call is
    // certain.
    uint64_t commit();
    void clear();

    bool writes_owned() const;

    std::vector<DataUse> data;
    std::vector<FutureUse> futures;

  private:
    int add(const Description& description, const Node& node, bool checked);
    Datum* datum_of(const Description& description, const Node& node);

    const uint64_t router_;
    const int rank_;
    const int ranks_;
    uint64_t next_id_ = 0;
};

// Finds the slots of sl.Data.
void learn_data_layout();

}  // namespace starloom::mpi
