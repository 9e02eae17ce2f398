// The few calls of MPI that split arrays need, without Python and its lock.
//
// They are those of whichever library mpi4py has loaded. Its handles are integers or pointers, and
// either is passed in one register.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

namespace starloom::split {

// Constant once it is filled in. Each function returns zero if it has succeeded.
struct Mpi {
    using Handle = uintptr_t;
    using Send = int (*)(const void*, int, Handle type, int peer, int tag, Handle comm, Handle*);
    struct Status {
        int64_t room[8];
    };

    Send isend, issend;
    int (*irecv)(void*, int, Handle type, int peer, int tag, Handle comm, Handle* request);
    int (*iprobe)(int peer, int tag, Handle comm, int* found, Status*);
    int (*iallreduce)(const void*, void*, int, Handle type, Handle op, Handle comm, Handle*);
    int (*ibcast)(void*, int, Handle type, int root, Handle comm, Handle* request);
    int (*test)(Handle* request, int* has_ended, Status*);
    int (*abort)(Handle comm, int status);
    Handle comm, byte, int64, maximum, bitwise_or;
    int any_source, rank, ranks;
};

enum Tag { kData, kJournal, kReport };

// MPI has no wait that gives up the core. A short wait only yields, and a long one sleeps.
template <class IsDone>
void poll_until(IsDone&& is_done) {
    using namespace std::chrono;
    for (const auto start = steady_clock::now(); !is_done();) {
        const nanoseconds waited = steady_clock::now() - start;
        if (waited < 2ms) {
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(std::min<nanoseconds>(waited / 32, 2ms));
        }
    }
}

}  // namespace starloom::split
