// Which ranks hold a valid copy of which data.
//
// Every rank keeps the whole directory, and it follows from the calls alone. So an owner knows what
// a reader has evicted without being told. For that reason the death of an object, which ranks see
// at different times, frees memory but changes no decision.
#pragma once

#include <list>
#include <vector>

#include "python/python.hpp"

namespace starloom::mpi {

class Directory;
struct Datum;

struct Copy {
    Datum* datum;  // null once that has died
    int rank;
    int64_t charge;
    uint64_t last_call;
    nb::object local;   // the array that holds it, on `rank` only
    bool lent = false;  // the program has seen its array, so that is never reused
};
using CopyList = std::list<Copy>;

// What is known of one sl.Data that has an owner. It lives in that object's `_state`.
struct Datum {
    Datum() = default;
    Datum(const Datum&) = delete;
    ~Datum();

    static constexpr uint64_t kUnnumbered = ~uint64_t{0};

    uint64_t router = 0;        // the one that the rest is for
    uint64_t id = kUnnumbered;  // in the order of first use
    int owner = 0;
    nb::object shape, dtype;
    int64_t bytes = 0;
    uint64_t fingerprint = 0;  // of its owner, shape and type
    bool written = false;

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
    };

    explicit Directory(const std::vector<int64_t>& budgets);
    Directory(const Directory&) = delete;
    ~Directory() {
        Locked lock;
        clear();
    }

    // Makes it the most recently used, and safe from eviction during this call.
    Copy* touch(Datum& datum, int rank, uint64_t call);
    // Evicts to make room.
    Copy& admit(Datum& datum, int rank, uint64_t call);
    void invalidate(Datum& datum, int except_on);
    void forget_dead(Datum& datum);
    void clear();

    // This rank's copies that are no longer valid, and whose memory may be used again.
    std::vector<Released> released;

  private:
    struct Cache {
        CopyList copies;  // least recently used first
        int64_t budget;
        int64_t used = 0;
    };

    void remove(CopyList::iterator copy);
    void release(Copy& copy);

    std::vector<Cache> caches_;
};

}  // namespace starloom::mpi
