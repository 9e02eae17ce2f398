#include "sched/concurrent_queues.hpp"

#include "engine/prefetch.hpp"

namespace starloom {

void ConcurrentQueues::push_with_locks(Task& task, int worker) {
    const int queue = queues_.home_of(task, worker);
    if (is_open(worker)) {
        const std::lock_guard guard(hands_[worker].mutex);
        return hands_[worker].tasks.push_back({&task, queue});
    }
    const auto guard = lock_spinning(mutex_);
    queues_.push_at(task, queue);
    has_tasks_.store(true, std::memory_order_relaxed);
}

Task* ConcurrentQueues::take_best(Hand& hand, int position) {
    const std::lock_guard guard(hand.mutex);
    if (hand.tasks.empty()) return nullptr;
    Placed* best = hand.tasks.begin();
    for (Placed* other = best + 1; other != hand.tasks.end(); ++other) {
        if (queues_.prefers(position, *other, *best)) best = other;
    }
    Task* task = std::exchange(*best, hand.tasks.back()).task;
    hand.tasks.pop_back();
    return task;
}

// Tasks move between the queues and a hand only under both locks, so none is missed.
Task& ConcurrentQueues::pop_with_locks(int worker) {
    const int position = topology_.position_of(worker);
    hands_[worker].position = position;
    if (Task* task = is_open(worker) ? take_best(hands_[worker], position) : nullptr) return *task;
    const auto guard = lock_spinning(mutex_);
    if (queues_.size()) return *queues_.pop_near(position).task;
    for (size_t other = worker;; other = (other + 1) % hands_.size()) {
        if (Task* task = take_best(hands_[other], position)) return *task;
    }
}

int64_t ConcurrentQueues::top_priority(int worker) {
    int64_t top = with_queues([](StealingQueues& queues) { return queues.top_priority(); });
    if (!is_open(worker)) return top;
    const std::lock_guard guard(hands_[worker].mutex);
    for (const Placed& placed : hands_[worker].tasks) top = std::max(top, placed.task->priority);
    return top;
}

void ConcurrentQueues::before_lock(int worker) {
    Hand& hand = hands_[worker];
    hand.is_open = true;
    if (!has_tasks_.load(std::memory_order_relaxed)) return;
    auto guard = lock_spinning(mutex_);
    if (!queues_.size()) return has_tasks_.store(false, std::memory_order_relaxed);
    const Placed next = queues_.pop_near(hand.position);
    const std::lock_guard own(hand.mutex);
    hand.tasks.push_back(next);
    guard.unlock();
    prefetch(next.task, sizeof(Task));
    for (const Group* group : next.task->groups) prefetch(group, sizeof(Group));
    if (!has_devices_) return;
    for (const Group* group : next.task->groups) prefetch(group->region, 96);
}

void ConcurrentQueues::after_unlock(int worker) {
    Hand& hand = hands_[worker];
    if (const std::lock_guard own(hand.mutex); hand.tasks.empty()) return;
    const auto guard = lock_spinning(mutex_);
    const std::lock_guard own(hand.mutex);
    for (const Placed& placed : hand.tasks) queues_.push_at(*placed.task, placed.queue);
    hand.tasks.clear();
    has_tasks_.store(true, std::memory_order_relaxed);
}

}  // namespace starloom
