// Which ranks hold a valid copy of which data.
//
// Every rank keeps the whole directory, and it follows from the calls alone. So an owner knows what
// a reader has evicted without being told. For that reason the death of an object, which ranks see
// at different times, frees memory but changes no decision.
//
// While calls are pruned, only a reader and an owner see the same ones. So each such pair then has
// a cache of its own. An outdated copy keeps its place there, since the reader may never learn of
// the write.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

#include "engine/layout.hpp"
#include "python/python.hpp"

namespace starloom::mpi {

class Directory;
struct DataEntry;

struct Cache;

struct Copy {
    DataEntry* datum;  // null once that has died
    Cache* cache;
    int rank;
    int64_t charge;
    uint64_t last_call;
    nb::object local;      // the array that tasks get, on `rank` only
    bool exposed = false;  // the program has seen its array, so that is never reused
    bool is_outdated = false;
    bool is_spent = false;  // its last reader ends before the data's next version is written
};
using CopyList = std::list<Copy>;

struct Cache {
    CopyList copies;  // least recently used first
    int64_t budget;
    int64_t used = 0;
};

// The directory's entry for an sl.Data that has an owner. A whole keeps its own in a field, and
// that keeps those of its slices, so equal slices share one however many objects the program makes.
struct DataEntry {
    DataEntry() = default;
    DataEntry(const DataEntry&) = delete;
    ~DataEntry();

    static constexpr uint64_t kUnnumbered = ~uint64_t{0};

    bool is_slice() const { return whole != this; }
    // Visits itself, and every other entry that shares an element with it.
    template <class Visit>
    void for_each_overlapping(Visit&& visit) {
        visit(*whole);
        for (const auto& [key, slice] : whole->slices) {
            if (!is_slice() || slice.get() == this || overlap(slice->elements, elements))
                visit(*slice);
        }
    }

    uint64_t router = 0;        // the run that the other fields belong to
    uint64_t id = kUnnumbered;  // for a whole: from its name, or in the order of first use
    bool is_named = false;      // of a whole: calls on it may be pruned
    int owner = 0;
    nb::object shape, dtype;
    int64_t bytes = 0;
    uint64_t fingerprint = 0;  // of its owner, shape and type
    bool written = false;      // of a whole: some part of it is

    DataEntry* whole = this;
    Layout elements{};
    std::map<uint64_t, std::unique_ptr<DataEntry>> slices;  // by fingerprint
    size_t sweep_at = 0;        // with this many slices, those that hold nothing are dropped
    uint64_t last_written = 0;  // by which call
    uint64_t last_used = 0;     // of a slice: by which call

    Directory* directory = nullptr;  // valid while there are copies
    std::vector<CopyList::iterator> copies;

    // Ranks other than the owner whose share of a reduction has yet to be combined.
    std::vector<int> contributors;
    nb::object reduction;
    nb::object partial;
};

class Directory {
  public:
    struct Released {
        nb::object local;
        uint64_t id;
        bool is_spent;
    };

    explicit Directory(const std::vector<int64_t>& budgets);
    Directory(const Directory&) = delete;
    ~Directory() {
        Locked lock;
        clear();
    }

    // It drops all copies if that is a change.
    void set_by_pairs(bool is_by_pairs);
    // A pair's cache has one of so many shares of the reader's budget.
    int64_t pair_shares() const;
    bool is_by_pairs() const { return is_by_pairs_; }

    bool has_current(const DataEntry& datum, int rank) const;
    // Makes it the most recently used, and safe from eviction during this call.
    Copy* touch(DataEntry& datum, int rank, uint64_t call);
    // Evicts to make room.
    Copy& admit(DataEntry& datum, int rank, uint64_t call);
    // After a write, drops all copies that overlap it, except its own on one rank.
    void invalidate(DataEntry& written, int except_on);
    void forget_dead(DataEntry& datum);
    void clear();

    // This rank's copies that are no longer valid, and whose memory may be used again.
    std::vector<Released> released;

  private:
    Cache& cache_for(int owner, int reader);
    void remove(CopyList::iterator copy);
    void release(Copy& copy);

    std::vector<Cache> caches_;
    std::map<std::pair<int, int>, Cache> pairs_;  // by owner and reader
    bool is_by_pairs_ = false;
};

}  // namespace starloom::mpi
