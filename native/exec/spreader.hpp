// Moves a worker off a core that it shares with another, while some core has none.
#pragma once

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

}  // namespace starloom
