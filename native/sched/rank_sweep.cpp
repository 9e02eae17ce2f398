#include "sched/rank_sweep.hpp"

#include "engine/prefetch.hpp"
#include "engine/unfinished.hpp"

namespace starloom {

// A small change waits until a sweep would take a two-hundredth of the time since the last.
bool RankSweep::is_due() const {
    const uint64_t submitted = platform_.submissions - submissions_;
    if (submitted + starts_since_ >= size_ / 4 + 16) return true;
    return (submitted || platform_.cost_jumps != cost_jumps_) &&
           platform_.now() - time_ >= 200 * kVisitS * (size_ + submitted + 32);
}

int64_t RankSweep::advance(int64_t visits) {
    if (!next_) {
        if (!is_due()) return visits;
        ++epoch_;
        submissions_ = platform_.submissions;
        cost_jumps_ = platform_.cost_jumps;
        next_ = submissions_ + 1;
        size_ = starts_since_ = 0;
        swept_work_s_ = 0;
    }
    const Unfinished& unfinished = *platform_.unfinished;
    while (visits > 0) {
        Task* task = unfinished.last_between(oldest_, next_);
        if (!task) {
            oldest_ = std::exchange(next_, 0);
            work_s_ = swept_work_s_;
            time_ = platform_.now();
            break;
        }
        next_ = task->sequence;
        if (const Task* later = unfinished.guess(next_ - 4)) prefetch(later, sizeof(Task));
        if (const Task* sooner = unfinished.guess(next_ - 2)) {
            for (const Group* group : sooner->groups) prefetch(group, sizeof(Group));
        }
        visits -= visit(*task);
    }
    return visits;
}

// Returns its cost in visits. A group's rank is the highest of the tasks that wait for it.
int64_t RankSweep::visit(Task& task) {
    size_t edges = 0;
    auto highest_of = [&](const auto& tasks) {
        float highest = 0;
        for (const Task* next : tasks) highest = std::max(highest, next->rank);
        edges += tasks.size();
        return highest;
    };
    float after = highest_of(task.successors);
    for (Group* group : task.groups) {
        if (std::exchange(group->ranked_in, epoch_) != epoch_)
            group->rank = highest_of(group->waiting);
        after = std::max(after, group->rank);
    }
    // Ranks of two sweeps can't be compared, as the graph has grown in between. A task that is not
    // queued has no urgency yet, so that keeps its old rank until this sweep ends.
    if (task.state() == Task::State::Waiting) task.urgency = task.rank;
    const float seconds = platform_.seconds(task, kHost);
    task.rank = after + seconds;
    if (task.ranked_in != epoch_) count_work(task, task.has_started() ? 0 : seconds);
    ++size_;
    return 1 + edges / 8;
}

void RankSweep::count_work(Task& task, float seconds) {
    const float work_s = seconds / (platform_.cpus * platform_.nodes);
    work_s_ += work_s - std::exchange(task.work_s, work_s);
    swept_work_s_ += work_s;
    task.ranked_in = epoch_;
}

float RankSweep::rank(Task& task) {
    if (task.rank == 0) {  // it is newer than the last sweep
        task.rank = platform_.seconds(task, kHost);
        if (!task.work_s) count_work(task, task.rank);
    }
    const bool is_ahead = next_ && task.sequence >= next_ && task.sequence <= submissions_;
    return is_ahead ? task.urgency : task.rank;
}

void RankSweep::note_start(Task& task) {
    ++starts_since_;
    if (task.ranked_in == epoch_) swept_work_s_ -= task.work_s;
    work_s_ -= std::exchange(task.work_s, 0);
}

}  // namespace starloom
