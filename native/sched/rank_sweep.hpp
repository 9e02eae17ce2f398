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
    bool is_under_way() const { return next_; }
    uint32_t sweeps_ended() const { return epoch_ - is_under_way(); }

    // For a task that has become ready: the seconds from its start to the end of the graph, with
    // unlimited workers, as of the last sweep that ended.
    float rank(Task& task);
    void note_start(Task& task);
    // How long all pending work takes if every worker is kept busy.
    double work_s() const { return work_s_; }

  private:
    bool is_due() const;
    int64_t visit(Task& task);
    void count_work(Task& task, float seconds);

    const Platform& platform_;
    uint32_t epoch_ = 0;
    uint64_t next_ = 0;    // the sweep has yet to visit the tasks before this number
    uint64_t oldest_ = 0;  // no unfinished task has a lower number
    double work_s_ = 0;
    double swept_work_s_ = 0;  // of the tasks that are marked with this epoch

    // Of the latest sweep.
    uint64_t size_ = 0;
    uint64_t submissions_ = 0;
    uint64_t cost_jumps_ = 0;
    uint64_t starts_since_ = 0;
    double time_ = -kNever;
};

}  // namespace starloom
