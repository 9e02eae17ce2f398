// Finds the messages that an operation needs, from the operations so far and nothing else. So the
// two ends of each agree on it, however differently they plan and run their own work.
#pragma once

#include <map>
#include <vector>

#include "split/slabs.hpp"

namespace starloom::split {

struct Message {
    int peer;
    bool is_sent;
    array::Buffer* buffer;
    Layout bytes;
};

// What a rank knows of one split buffer.
struct Record {
    Home home;
    uint64_t number;  // the same on all ranks

    // The bytes that are up to date away from their owner: this rank's copies by their owner, the
    // others' copies of its own bytes by their holder, and the views that all ranks have.
    std::map<int, std::vector<Layout>> held{}, lent{};
    std::vector<Layout> everywhere{};

    int64_t copied_bytes = 0;    // into this rank's pages, since they were last given back
    int64_t gathering_cost = 0;  // in bytes, since the last large operation
    int open_views = 0;          // that NumPy's own code has at the moment

    void note_write(const Layout& view);
};

// Before the operation, each rank gets the bytes of this input that its slab reads and it lacks.
void find_fetches(const array::Operation& operation, const array::Operand& input,
                  const Slabs& slabs, int rank, std::vector<Message>& messages);
// After it, what a slab has written goes to its owner.
void find_returns(const array::Operation& operation, const Slabs& slabs, int rank,
                  std::vector<Message>& messages);

}  // namespace starloom::split
