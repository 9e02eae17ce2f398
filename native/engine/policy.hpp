#pragma once

#include "engine/platform.hpp"

namespace starloom {

// The driver's way to run a part of a plan outside its lock. This one keeps the lock.
class Unlocker {
  public:
    virtual ~Unlocker() = default;
    void operator()(auto&& call) { unlock(), call(), lock(); }

  private:
    virtual void unlock() {}
    virtual void lock() {}
};

// Decides which ready task runs where, and when.
//
// A task that runs on a device is *launched*, which makes the next users of its data ready, and
// later *completes*. On a CPU the two coincide, and only `finished` is called.
class Policy {
  public:
    virtual ~Policy() = default;

    // `worker` ran the task's last predecessor, or is kNoWorker.
    virtual void push(Task& task, int worker) = 0;
    // Null exactly if `available` for its place and `assigned` are both zero.
    virtual Task* pop(int worker) = 0;
    // Tasks that any worker of this place would be given, and tasks for this worker alone.
    virtual size_t available(int place) = 0;
    virtual size_t assigned(int /*worker*/) { return 0; }
    virtual bool assigns_to_workers() const { return false; }
    // For choosing which CPU worker to wake: 0 if the data of a ready task is in its cache, 1 if
    // that is on its NUMA node, and otherwise 2.
    virtual int distance_to_work(int /*worker*/) { return 0; }

    // On a crowded platform where no worker is idle, the driver lets the policy do most of its work
    // outside the lock. A CPU worker makes these calls in order, around a hold in which it finishes
    // a task and takes the next. Only the second is under the lock, as the last thing there.
    virtual void before_lock(int /*worker*/) {}
    virtual void before_unlock(int /*worker*/) {}
    virtual void after_unlock(int /*worker*/) {}

    // If the first is true, some tasks become available only through plans, which the driver has to
    // ask for. The second gives the places that are waiting for one. One thread at a time makes a
    // plan, and any other call may come while that is outside the lock.
    virtual bool plans_unlocked() const { return false; }
    virtual Places awaits_plan() { return 0; }
    virtual void plan(Unlocker&) {}

    // Whether it has tasks for which the driver must choose a worker.
    virtual bool awaits_decision() const { return false; }

    virtual void started(Task&, int /*worker*/) {}
    // The worker is free again. The task still has its groups.
    virtual void finished(Task&, int /*worker*/, bool /*in_flight*/) {}
    virtual void completed(Task&, int /*worker*/) {}
    // The worker's task is waiting for other tasks, so none may be kept for that worker.
    virtual void stalled(int /*worker*/) {}
    // A policy that keeps tasks from idle workers relies on predictions, so it has to be asked
    // again if nothing happens. Returns how many seconds from now, or never.
    virtual double review_after() { return kNever; }
    virtual void review() {}
};

}  // namespace starloom
