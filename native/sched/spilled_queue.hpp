// Ready tasks whose data is spilled. The one that has least to read from the disk goes first, and
// among equals the earliest, so that data is used as often as it can be before it leaves.
#pragma once

#include <algorithm>
#include <vector>

#include "engine/platform.hpp"

namespace starloom {

class SpilledQueue {
  public:
    explicit SpilledQueue(const Platform& platform) : platform_(platform) {}

    size_t size() const { return tasks_.size(); }
    void push(Task& task) { tasks_.push_back(&task); }

    // Those that have only just become ready are the likeliest to find their data in memory.
    Task& pop() {
        size_t best = 0;
        std::pair<size_t, uint64_t> least{SIZE_MAX, 0};
        for (size_t i = 0; i < size(); ++i) {
            if (i == kSeenAtEachEnd) i = std::max(i, size() - kSeenAtEachEnd);
            const std::pair cost{platform_.missing_bytes(*tasks_[i]), tasks_[i]->sequence};
            if (cost < least) least = cost, best = i;
        }
        Task& task = *tasks_[best];
        tasks_.erase(tasks_.begin() + best);
        return task;
    }

  private:
    static constexpr size_t kSeenAtEachEnd = 64;

    const Platform& platform_;
    std::vector<Task*> tasks_;
};

}  // namespace starloom
