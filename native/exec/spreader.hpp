// Moves a worker off a core that it shares with another, while some core has none.
#pragma once

#include <sched.h>

#include <atomic>
#include <vector>

#include "exec/work.hpp"

namespace starloom {

// Linux often wakes a thread on its waker's core, above all in a virtual machine. Its balancer
// soon parts two threads that both compute. But of two that take turns with the interpreter's lock,
// one is mostly asleep, so they can stay on one core for good. A worker is not bound to its new
// core.
class Spreader {
  public:
    explicit Spreader(int workers);

    // A worker calls these on its own thread: before such a body, and before it parks.
    void arrive(int worker);
    void leave(int worker);

  private:
    struct alignas(64) Worker {
        int core = -1;
        Clock::time_point tried_at;
    };

    void note_core(int worker, int core);

    std::vector<Worker> workers_;
    std::vector<std::atomic<int>> occupants_;  // by core
};

// While it lives, new threads start on their maker's core, which is free once that waits for them.
// Elsewhere they may wait for a time slice, since BLAS's threads spin for a while after it loads.
class StartHere {
  public:
    StartHere();
    ~StartHere() { set_free(); }
    // Each new thread calls this first, before the object ends.
    void set_free() const;

  private:
#ifdef __linux__
    cpu_set_t allowed_;
    bool is_bound_ = false;
#endif
};

}  // namespace starloom
