// The unfinished tasks, by sequence number.
#pragma once

#include <atomic>
#include <map>
#include <thread>
#include <vector>

#include "engine/task.hpp"

namespace starloom {

// A ring, so that adding and removing touch no other task. The few that outlast a lap move aside.
class Unfinished {
  public:
    void add(Task& task) {
        while (ring_.size() < kRing && ring_.size() <= task.sequence) ring_.push_back(nullptr);
        Task*& slot = ring_[task.sequence % kRing];
        if (slot) lapped_.emplace_hint(lapped_.end(), slot->sequence, slot);
        slot = &task;
        newest_ = task.sequence;
    }

    void remove(Task& task) {
        Task*& slot = ring_[task.sequence % kRing];
        if (slot == &task) {
            slot = nullptr;
        } else {
            lapped_.erase(task.sequence);
        }
    }

    // Probably the task with this number, but perhaps another unfinished one, or null.
    Task* guess(uint64_t sequence) const {
        return sequence % kRing < ring_.size() ? ring_[sequence % kRing] : nullptr;
    }

    // The task with the highest number below `end`, or null. None may be below `begin`.
    Task* last_between(uint64_t begin, uint64_t end) const {
        begin = std::max(begin, oldest_in_ring());
        for (uint64_t sequence = end; sequence > begin;) {
            if (Task* task = guess(--sequence)) return task;
        }
        const auto next = lapped_.lower_bound(end);
        return next == lapped_.begin() ? nullptr : std::prev(next)->second;
    }

    // Lets one thread read and rank the tasks from `begin` to before `end` without the driver's
    // lock, until it calls `unpin`. They must all be in the ring. Meanwhile the engine changes the
    // state of none of them, and submits nothing: it calls the next two first.
    void pin(uint64_t begin, uint64_t end) {
        pinned_ = {begin, end};
        is_pinned_.store(true, std::memory_order_relaxed);
    }
    void unpin() { is_pinned_.store(false, std::memory_order_release); }
    bool is_pinned() const { return is_pinned_.load(std::memory_order_acquire); }
    void wait_until_unpinned() const {
        while (is_pinned()) std::this_thread::yield();
    }
    void wait_until_unpinned(const Task& task) const {
        if (task.sequence < pinned_.second && task.sequence >= pinned_.first) wait_until_unpinned();
    }
    // Any older task has moved aside.
    uint64_t oldest_in_ring() const { return newest_ < kRing ? 0 : newest_ - kRing + 1; }

    // Visits them in no particular order.
    template <class Visit>
    void for_each(Visit&& visit) const {
        for (auto [sequence, task] : lapped_) visit(*task);
        for (Task* task : ring_) {
            if (task) visit(*task);
        }
    }

  private:
    static constexpr uint64_t kRing = 1 << 15;

    std::vector<Task*> ring_;
    uint64_t newest_ = 0;
    std::map<uint64_t, Task*> lapped_;
    std::pair<uint64_t, uint64_t> pinned_;
    alignas(64) std::atomic<bool> is_pinned_ = false;
};

}  // namespace starloom
