// Visits the unfinished tasks from the newest to the oldest, a few at a time.
//
// A task's successors were submitted after it, so one sweep can rank them all. Between steps it
// keeps only a sequence number, and the graph is free to change.
#pragma once

#include "engine/platform.hpp"
#include "engine/prefetch.hpp"
#include "engine/region.hpp"
#include "engine/unfinished.hpp"

namespace starloom {

class Sweep {
  public:
    // Sweeps mark groups with their numbers, so two on one graph must start far apart.
    explicit Sweep(const Platform& platform, uint32_t number = 0)
        : platform_(platform), number_(number) {}

    // Starts one over the tasks from that sequence number on.
    void begin(uint64_t first = 0) {
        ++number_;
        first_ = std::max({first, oldest_, uint64_t{1}});
        lowest_ = next_ = platform_.submissions + 1;
    }
    bool is_under_way() const { return next_; }
    uint32_t number() const { return number_; }
    bool has_passed(const Task& task) const { return next_ && task.sequence >= next_; }

    // `visit(task)` returns its cost in visits. This returns how many are left.
    int64_t advance(int64_t visits, auto&& visit) {
        while (visits > 0) {
            Task* task = platform_.unfinished->last_between(first_, next_);
            if (!task || task->sequence < first_) {
                if (first_ <= std::max(oldest_, uint64_t{1})) oldest_ = lowest_;
                next_ = 0;
                break;
            }
            lowest_ = next_ = task->sequence;
            prefetch_before(next_, 0);
            visits -= visit(*task);
        }
        return visits;
    }

    // The same in three steps, of which only the second does much, and that needs no lock. The
    // first pins some tasks, or returns false if only `advance` can go on. The third is for any
    // thread, once they are unpinned, and returns how many numbers the slice had.
    bool begin_slice(int64_t visits) {
        const uint64_t first = std::max(first_, platform_.unfinished->oldest_in_ring());
        if (next_ <= first) return false;
        slice_ = {next_ - std::min<uint64_t>(visits, next_ - first), next_, lowest_};
        next_ = slice_.begin;
        platform_.unfinished->pin(slice_.begin, slice_.end);
        return true;
    }
    // A pinned task can't finish, so its groups and all that wait for it are still there.
    void visit_slice(auto&& visit) {
        for (uint64_t sequence = slice_.end; sequence-- > slice_.begin;) {
            Task* task = platform_.unfinished->guess(sequence);
            if (!task) continue;
            slice_.lowest = sequence;
            prefetch_before(sequence, slice_.begin);
            visit(*task);
        }
        platform_.unfinished->unpin();
    }
    int64_t end_slice() {
        lowest_ = slice_.lowest;
        return std::exchange(slice_.end, 0) - slice_.begin;
    }
    bool has_slice() const { return slice_.end; }

    // For a task that is being visited. A group's rank is the highest of the tasks that wait for
    // it, so a sweep costs as much as the graph has edges.
    struct After {
        float rank = 0;  // the highest of its successors
        size_t edges = 0;
    };
    After after(const Task& task) const {
        After after;
        auto highest_of = [&](const auto& tasks) {
            float highest = 0;
            for (const Task* next : tasks) highest = std::max(highest, next->rank);
            after.edges += tasks.size();
            return highest;
        };
        after.rank = highest_of(task.successors);
        for (Group* group : task.groups) {
            if (std::exchange(group->ranked_in, number_) != number_)
                group->rank = highest_of(group->waiting);
            after.rank = std::max(after.rank, group->rank);
        }
        return after;
    }

  private:
    void prefetch_before(uint64_t sequence, uint64_t first) const {
        if (sequence < first + 4) return;
        const Unfinished& unfinished = *platform_.unfinished;
        if (const Task* later = unfinished.guess(sequence - 4)) prefetch(later, sizeof(Task));
        if (const Task* sooner = unfinished.guess(sequence - 2)) {
            for (const Group* group : sooner->groups) prefetch(group, sizeof(Group));
        }
    }

    const Platform& platform_;
    uint32_t number_;
    uint64_t first_ = 0;
    uint64_t next_ = 0;    // it has yet to visit the tasks before this number
    uint64_t lowest_ = 0;  // of the tasks that it has visited
    uint64_t oldest_ = 0;  // no unfinished task has a lower number

    struct alignas(64) {
        uint64_t begin = 0, end = 0;
        uint64_t lowest = 0;  // of the tasks that were there
    } slice_;                 // it belongs to its thread while the tasks are pinned
};

}  // namespace starloom
