// The unfinished tasks, by sequence number.
#pragma once

#include <map>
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
        begin = std::max(begin, newest_ < kRing ? 0 : newest_ - kRing + 1);
        for (uint64_t sequence = end; sequence > begin;) {
            if (Task* task = guess(--sequence)) return task;
        }
        const auto next = lapped_.lower_bound(end);
        return next == lapped_.begin() ? nullptr : std::prev(next)->second;
    }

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
};

}  // namespace starloom
