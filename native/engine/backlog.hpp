#pragma once

#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "engine/region.hpp"

namespace starloom {

// How much memory a run may hold beyond what the sequential program would.
struct MemoryAllowance {
    static constexpr int64_t kBytes = 64 << 20;
    static constexpr int64_t kSmallestCounted = 16 << 10;

    int workers;

    // However large the buffers are, there must be enough of them to keep every worker busy.
    // Each step of `stretch` doubles the bytes.
    bool exceeded_by(int64_t bytes, int64_t buffers, int stretch) const {
        return (bytes >> stretch) > kBytes && buffers > workers + 1;
    }

    // How long nothing may finish before the next step. Growing it faster than the bytes keeps
    // one long task from using up memory, yet no finite need waits for ever.
    static double patience_s(int stretch) { return std::ldexp(0.25, 2 * stretch); }
};

// Keeps producers of large results from running far ahead of slow consumers.
//
// A producer is held back while too many results wait for consumers that come before it in the
// program: the sequential run would have freed those by then. The oldest unfinished task has no
// such consumers, so it is never held back.
class Backlog {
  public:
    explicit Backlog(int workers) : allowance_{workers} {}

    void add_result(Region& region, int64_t bytes) {
        region.result_bytes = bytes;
        results_.emplace(region.last_user, &region);
    }

    void set_last_user(Region& region, uint64_t sequence) {
        if (region.result_bytes) {
            results_.erase({region.last_user, &region});
            results_.emplace(sequence, &region);
        }
        region.last_user = sequence;
    }

    void remove_result(Region& region) {
        results_.erase({region.last_user, &region});
        region.result_bytes = 0;
        stretch_ = 0;
    }

    // Returns false if the task may run now.
    bool hold_back(Task& task) {
        if (!task.kind || !task.kind->has_large_results || task.admitted || has_room_for(task))
            return false;
        held_.emplace(task.sequence, &task);
        return true;
    }

    void note_start(Task& task) {
        if (task.produces) return;
        task.produces = task.kind && task.kind->has_large_results;
        producing_ += task.produces;
    }
    void note_finish(Task& task) { producing_ -= std::exchange(task.produces, false); }

    bool holds_tasks() const { return !held_.empty(); }
    bool can_release() const { return holds_tasks() && has_room_for(*held_.begin()->second); }
    Task& release() {
        Task& task = *held_.extract(held_.begin()).mapped();
        task.admitted = true;
        note_start(task);  // or those that queue behind the consumers would add up to a burst
        return task;
    }

    // For when the consumers turn out to be waiting for something that needs the producers.
    void stretch() { ++stretch_; }
    double patience_s() const { return MemoryAllowance::patience_s(stretch_); }

  private:
    bool has_room_for(const Task& task) const {
        int64_t bytes = 0, count = 0;
        for (const auto& [last_user, region] : results_) {
            if (last_user >= task.sequence) break;
            bytes += region->result_bytes;
            const int64_t coming = producing_ * region->result_bytes;  // an estimate
            if (allowance_.exceeded_by(bytes + coming, ++count + producing_, stretch_))
                return false;
        }
        return true;
    }

    MemoryAllowance allowance_;
    int stretch_ = 0;
    int producing_ = 0;  // running or released tasks that will probably add a result
    std::set<std::pair<uint64_t, Region*>> results_;  // by last user
    std::map<uint64_t, Task*> held_;                  // by sequence number
};

}  // namespace starloom
