#include "sched/rank_sweep.hpp"

namespace starloom {

// A small change waits until a sweep would take a two-hundredth of the time since the last.
bool RankSweep::is_due() const {
    const uint64_t submitted = platform_.submissions - submissions_;
    if (submitted + starts_since_ >= size_ / 4 + 16) return true;
    return (submitted || platform_.cost_jumps != cost_jumps_) &&
           platform_.now() - time_ >= 200 * kVisitS * (size_ + submitted + 32);
}

bool RankSweep::begin_if_due() {
    if (!is_due()) return false;
    sweep_.begin();
    submissions_ = platform_.submissions;
    cost_jumps_ = platform_.cost_jumps;
    size_ = starts_since_ = 0;
    swept_work_s_ = 0;
    return true;
}

int64_t RankSweep::advance(int64_t visits) {
    if (!is_under_way() && !begin_if_due()) return visits;
    Sums sums;
    visits = sweep_.advance(
        visits, [&](Task& task) { return visit(task, platform_.seconds(task, kHost), sums); });
    add(sums);
    if (!is_under_way()) {
        work_s_ = swept_work_s_;
        time_ = platform_.now();
    }
    return visits;
}

bool RankSweep::begin_slice(int64_t& visits) {
    if (!is_under_way() && !begin_if_due()) return false;
    if (!sweep_.begin_slice(visits)) return visits = advance(visits), false;
    slice_sums_ = {};
    return true;
}

void RankSweep::visit_slice() {
    sweep_.visit_slice([&](Task& task) {
        Profile* profile = task.profile;
        visit(task, profile ? double(profile->resolved().published[kHost].seconds) : 0,
              slice_sums_);
    });
}

// Passing the number of a finished task costs little.
int64_t RankSweep::end_slice() {
    add(slice_sums_);
    return (sweep_.end_slice() - slice_sums_.tasks) * 7 / 8;
}

void RankSweep::add(const Sums& sums) {
    work_s_ += sums.work_s;
    swept_work_s_ += sums.swept_work_s;
    size_ += sums.tasks;
}

// Returns its cost in visits.
int64_t RankSweep::visit(Task& task, float seconds, Sums& sums) const {
    const auto [after, edges] = sweep_.after(task);
    // Ranks of two sweeps can't be compared, as the graph has grown in between. A task that is not
    // queued has no urgency yet, so that keeps its old rank until this sweep ends.
    if (task.state() == Task::State::Waiting) task.urgency = task.rank;
    task.rank = after + seconds;
    if (task.ranked_in != sweep_.number()) count_work(task, task.has_started() ? 0 : seconds, sums);
    ++sums.tasks;
    return 1 + edges / 8;
}

void RankSweep::count_work(Task& task, float seconds, Sums& sums) const {
    const float work_s = seconds / (platform_.cpus * platform_.nodes);
    sums.work_s += work_s - std::exchange(task.work_s, work_s);
    sums.swept_work_s += work_s;
    task.ranked_in = sweep_.number();
}

float RankSweep::rank(Task& task) {
    if (task.rank == 0) {  // it is newer than the last sweep
        task.rank = platform_.seconds(task, kHost);
        Sums sums;
        if (!task.work_s) count_work(task, task.rank, sums);
        add(sums);
    }
    const bool is_ahead = sweep_.has_passed(task) && task.sequence <= submissions_;
    return is_ahead ? task.urgency : task.rank;
}

void RankSweep::note_start(Task& task) {
    platform_.unfinished->wait_until_unpinned(task);
    ++starts_since_;
    if (task.ranked_in == sweep_.number()) swept_work_s_ -= task.work_s;
    work_s_ -= std::exchange(task.work_s, 0);
}

}  // namespace starloom
