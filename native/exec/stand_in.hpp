#pragma once

#include "exec/wait.hpp"

namespace starloom {

// A thread of the program that takes the place of a parked worker, because it is about to submit
// tasks and wait for them. Waking that worker, and later being woken, could take longer than they
// do.
//
// No other thread can use the place meanwhile, so this one must not wait for anything else.
class StandIn {
  public:
    // It takes no place if no worker is parked, or if some pending task needs a real one.
    explicit StandIn(Executor& executor);
    ~StandIn();
    StandIn(const StandIn&) = delete;

    explicit operator bool() const { return worker_; }
    // Runs tasks until the wait is done. False if it gives up first, since it has found none for a
    // while or has stood in for long. Call it without the interpreter's lock.
    bool work_during(const Wait& wait, void (*run)(Work&));

  private:
    Executor& executor_;
    Executor::Worker* worker_ = nullptr;
    const Clock::time_point began_ = Clock::now();
};

}  // namespace starloom
