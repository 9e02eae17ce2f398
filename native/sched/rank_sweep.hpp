// Ranks the pending graph for `auto` on CPUs, a few tasks at a time, so that no worker waits for
// a walk through all of it.
#pragma once

#include "sched/sweep.hpp"

namespace starloom {

class RankSweep {
  public:
    // What visiting a task is taken to cost.
    static constexpr double kVisitS = 100e-9;

    explicit RankSweep(const Platform& platform) : platform_(platform), sweep_(platform) {}

    // Continues the sweep, or starts one if enough has changed. Returns how many visits are left.
    int64_t advance(int64_t visits);
    // The same in the three steps of a Sweep. The first returns false if it has dealt with the
    // visits itself, and the third returns how many are left.
    bool begin_slice(int64_t& visits);
    void visit_slice();
    int64_t end_slice();
    bool has_slice() const { return sweep_.has_slice(); }
    bool is_under_way() const { return sweep_.is_under_way(); }
    uint32_t sweeps_ended() const { return sweep_.number() - is_under_way(); }
    // Leaves the tasks' ranks to a `Ranking`, for good.
    void stop() { is_stopped_ = true; }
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
    int64_t visit(Task& task, float seconds, Sums& sums) const;
    void count_work(Task& task, float seconds, Sums& sums) const;
    void add(const Sums& sums);

    const Platform& platform_;
    bool is_stopped_ = false;
    double work_s_ = 0;
    double swept_work_s_ = 0;  // of the tasks that are marked with this sweep's number

    // Of the latest sweep.
    uint64_t size_ = 0;
    uint64_t submissions_ = 0;
    uint64_t cost_jumps_ = 0;
    uint64_t starts_since_ = 0;
    double time_ = -kNever;

    Sweep sweep_;
    alignas(64) Sums slice_sums_;  // it belongs to its thread while the tasks are pinned
};

}  // namespace starloom
