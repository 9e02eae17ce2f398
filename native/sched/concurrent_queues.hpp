// StealingQueues that busy workers use outside the driver's lock; see Policy::before_lock.
#pragma once

#include <atomic>
#include <mutex>

#include "engine/spinning_lock.hpp"
#include "sched/cpu_queues.hpp"

namespace starloom {

// Each worker has a *hand*, which is a short queue of its own. Before it takes the driver's lock,
// it draws its likely next task into its hand. Under that lock, the tasks that it makes ready go
// there too, and it takes the best. Afterwards it puts the rest in their places.
//
// A worker that finds the queues empty takes from another's hand, so a task is never out of reach.
// The order of locks is the driver's, the queues', and a hand's.
class ConcurrentQueues {
  public:
    explicit ConcurrentQueues(const Platform& platform)
        : topology_(platform.topology),
          has_devices_(platform.devices()),
          queues_(platform),
          hands_(platform.is_crowded() ? platform.cpus : 0) {}

    // These need the driver's lock.
    size_t size() const { return size_; }
    void push(Task& task, int worker) {
        ++size_;
        hands_.empty() ? queues_.push(task, worker) : push_with_locks(task, worker);
    }
    Task& pop(int worker) {
        --size_;
        return hands_.empty() ? queues_.pop(worker) : pop_with_locks(worker);
    }
    // For one who is no CPU worker. Null if all are in hands.
    Task* steal() {
        Task* task = with_queues([](StealingQueues& queues) {
            return queues.size() ? queues.pop_near(0).task : nullptr;
        });
        size_ -= task != nullptr;
        return task;
    }
    // Of the tasks that are in no other worker's hand.
    int64_t top_priority(int worker);
    int distance_to_work(int worker) {
        return with_queues([&](StealingQueues& queues) { return queues.distance_to_work(worker); });
    }
    // Whether that worker is between `before_lock` and `before_unlock`.
    bool is_open(int worker) const {
        return size_t(worker) < hands_.size() && hands_[worker].is_open;
    }
    void before_unlock(int worker) { hands_[worker].is_open = false; }

    // These do not.
    void before_lock(int worker);
    void after_unlock(int worker);
    template <class Call>
    auto with_queues(Call&& call) -> decltype(call(std::declval<StealingQueues&>())) {
        if (hands_.empty()) return call(queues_);
        const auto guard = lock_spinning(mutex_);
        return call(queues_);
    }

  private:
    using Placed = StealingQueues::Placed;
    struct alignas(64) Hand {
        bool is_open = false;  // belongs to its worker
        int position = 0;      // likewise
        std::mutex mutex;
        SmallVector<Placed, 4> tasks;
    };

    void push_with_locks(Task& task, int worker);
    Task& pop_with_locks(int worker);
    Task* take_best(Hand& hand, int position);

    const Topology& topology_;
    const bool has_devices_;  // then a task's start notes where its data is
    size_t size_ = 0;         // with those in hands
    alignas(64) std::mutex mutex_;
    std::atomic<bool> has_tasks_ = false;  // a hint for those without the mutex
    StealingQueues queues_;
    alignas(64) std::vector<Hand> hands_;
};

}  // namespace starloom
