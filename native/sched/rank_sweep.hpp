// Ranks the pending graph for `auto` on CPUs, a few tasks at a time, so that no worker waits for
// a walk through all of it.
//
// A task's successors were submitted after it, so one sweep from the newest task to the oldest
// ranks them all. Between steps it keeps only a sequence number, and the graph is free to change.
#pragma once

#include "engine/platform.hpp"
#include "engine/region.hpp"

namespace starloom {

class RankSweep {
  public:
    // What visiting a task is taken to cost.
    static constexpr double kVisitS = 100e-9;

    explicit RankSweep(const Platform& platform) : platform_(platform) {}

    // Continues the sweep, or starts one if enough has changed. Returns how many visits are left.
    int64_t advance(int64_t visits);
    // The same in three steps, of which only the second does much, and that needs no lock. The
    // first pins some tasks, and returns false if it has dealt with the visits itself. The third is
    // for any thread, once they are unpinned, and returns how many visits are left.
    bool begin_slice(int64_t& visits);
    void visit_slice();
    int64_t end_slice();
    bool has_slice() const { return slice_.end; }
    bool is_under_way() const { return next_; }
    uint32_t sweeps_ended() const { return epoch_ - is_under_way(); }
    // Leaves the tasks' ranks to a `Ranking`, for good.
    void stop();
    bool is_stopped() const { return is_stopped_; }

    // For a task that has become ready: the seconds from its start to the end of the graph, with
    // unlimited workers, as of the last sweep that ended.
    float rank(Task& task);
    void note_start(Task& task);
    // How long all pending work takes if every worker is kept busy.
    double work_s() const { return work_s_; }

  private:
    // What some visits add to the totals below.
    struct Sums {
        double work_s = 0, swept_work_s = 0;
        uint64_t tasks = 0;
    };

    bool is_due() const;
    bool begin_if_due();
    void prefetch_before(uint64_t sequence, uint64_t first) const;
    int64_t visit(Task& task, float seconds, Sums& sums) const;
    void count_work(Task& task, float seconds, Sums& sums) const;
    void add(const Sums& sums);

    const Platform& platform_;
    bool is_stopped_ = false;
    uint32_t epoch_ = 0;
    uint64_t next_ = 0;    // the sweep has yet to visit the tasks before this number
    uint64_t lowest_ = 0;  // of the tasks that it has visited
    uint64_t oldest_ = 0;  // no unfinished task has a lower number
    double work_s_ = 0;
    double swept_work_s_ = 0;  // of the tasks that are marked with this epoch

    // Of the latest sweep.
    uint64_t size_ = 0;
    uint64_t submissions_ = 0;
    uint64_t cost_jumps_ = 0;
    uint64_t starts_since_ = 0;
    double time_ = -kNever;

    struct alignas(64) {
        uint64_t begin = 0, end = 0;
        uint64_t lowest = 0;  // of the tasks that were there
        Sums sums;
    } slice_;  // it belongs to its thread while the tasks are pinned
};

}  // namespace starloom
