// This process as one rank of a job whose large arrays are split. The GIL guards it.
//
// What ranks must agree on follows from the program's calls alone. Each such call goes into a
// running hash, and no value reaches the program until the ranks have compared that. When and how
// a rank plans and runs its own slabs is its own affair.
#pragma once

#include <map>
#include <optional>

#include "python/arrays/array.hpp"
#include "split/exchange.hpp"
#include "split/network.hpp"

namespace starloom::arrays::ranks {

inline bool is_split(const Array& array) { return array.storage->buffer.split; }

// Whether this thread's new arrays may be split.
bool splits_here();
// For a choice between ways to compute. Ranks must choose alike, whatever each has finished.
inline bool counts_as_pending(const Array& array) {
    return has_joined_ranks && splits_here() ? is_split(array)
                                             : array.storage->buffer.is_unwritten();
}

class Job final : public array::Messenger {
  public:
    Job(const split::Mpi& mpi, int64_t room, nb::object describe);
    // Collective.
    void close();
    // For a forked child, which is no rank.
    void forget() { is_open_ = false; }
    bool is_open() const { return is_open_; }
    bool is_its_thread() const { return std::this_thread::get_id() == thread_; }

    // These add to the hash.
    void mix(uint64_t word);
    void mix_bytes(const char* data, const Layout& view);
    void mix_view(const Layout& view);
    // Ends one step, which the ranks compare in the background. The first may run Python.
    void end_step();
    void end_step(std::string_view place);
    // Waits for all ranks, and returns the largest vote. Empty if they differ, and none has split
    // an array. If one has, that ends the job.
    std::optional<int64_t> meet(int64_t vote = 0);

    // The buffer must have no memory.
    void split(Storage& storage, const split::Home& home);
    void unsplit(Storage& storage);
    // Throws unless this thread may use a split array.
    void require_usable() const;

    // Operations for the log: first the sends, and then the receives.
    std::vector<array::Operation> operations_for(std::span<const split::Message> messages,
                                                 array::Site& site);
    void prepare(array::Kernel& kernel, const array::Operation& message) override;
    [[noreturn]] void on_no_memory() override;

    split::Network network;
    const int rank, ranks;
    const int64_t room;  // bytes that any rank may gather
    bool has_split = false;
    std::map<uint64_t, Storage*> storages;  // those that are split, by number

  private:
    const std::thread::id thread_ = std::this_thread::get_id();
    const nb::object describe_;  // gives the text for a code object and an instruction
    std::map<const array::Site*, std::string> places_;
    bool is_open_ = true;
    uint64_t stamp_ = 0, buffers_ = 0, exchanges_ = 0;
    array::Buffer turn_;  // every message uses it, so they run in order
};

// Null until `has_joined_ranks`, and then never destroyed.
inline Job* job = nullptr;

}  // namespace starloom::arrays::ranks
