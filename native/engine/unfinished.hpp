// The unfinished tasks, by sequence number.
#pragma once

#include <unordered_set>
#include <vector>

#include "engine/task.hpp"

namespace starloom {

// A ring, so that adding and removing touch no other task. The few that outlast a lap move aside.
class Unfinished {
  public:
    void add(Task& task) {
        while (ring_.size() < kRing && ring_.size() <= task.sequence) ring_.push_back(nullptr);
        Task*& slot = ring_[task.sequence % kRing];
        if (slot) lapped_.insert(slot);
        slot = &task;
    }

    void remove(Task& task) {
        Task*& slot = ring_[task.sequence % kRing];
        if (slot == &task) {
            slot = nullptr;
        } else {
            lapped_.erase(&task);
        }
    }

    // Probably the task with this number, but perhaps another unfinished one, or null.
    Task* guess(uint64_t sequence) const {
        return sequence % kRing < ring_.size() ? ring_[sequence % kRing] : nullptr;
    }

    // Visits them in no particular order.
    template <class Visit>
    void for_each(Visit&& visit) const {
        for (Task* task : lapped_) visit(*task);
        for (Task* task : ring_) {
            if (task) visit(*task);
        }
    }

  private:
    static constexpr uint64_t kRing = 1 << 15;

    std::vector<Task*> ring_;
    std::unordered_set<Task*> lapped_;
};

}  // namespace starloom
