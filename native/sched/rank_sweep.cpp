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

bool RankSweep::begin_if_due() {
    if (!is_due()) return false;
    ++epoch_;
    submissions_ = platform_.submissions;
    cost_jumps_ = platform_.cost_jumps;
    lowest_ = next_ = submissions_ + 1;
    size_ = starts_since_ = 0;
    swept_work_s_ = 0;
    return true;
}

void RankSweep::stop() {
    platform_.unfinished->wait_until_unpinned();
    is_stopped_ = true;
}

void RankSweep::prefetch_before(uint64_t sequence, uint64_t first) const {
    if (sequence < first + 4) return;
    const Unfinished& unfinished = *platform_.unfinished;
    if (const Task* later = unfinished.guess(sequence - 4)) prefetch(later, sizeof(Task));
    if (const Task* sooner = unfinished.guess(sequence - 2)) {
        for (const Group* group : sooner->groups) prefetch(group, sizeof(Group));
    }
}

int64_t RankSweep::advance(int64_t visits) {
    if (!next_ && !begin_if_due()) return visits;
    Sums sums;
    Task* task = nullptr;
    while (visits > 0 && (task = platform_.unfinished->last_between(oldest_, next_))) {
        lowest_ = next_ = task->sequence;
        prefetch_before(next_, 0);
        visits -= visit(*task, platform_.seconds(*task, kHost), sums);
    }
    add(sums);
    if (visits > 0) {
        oldest_ = lowest_;
        next_ = 0;
        work_s_ = swept_work_s_;
        time_ = platform_.now();
    }
    return visits;
}

bool RankSweep::begin_slice(int64_t& visits) {
    if (!next_ && !begin_if_due()) return false;
    const uint64_t first = std::max({oldest_, platform_.unfinished->oldest_in_ring(), uint64_t{1}});
    if (next_ <= first) return visits = advance(visits), false;
    slice_ = {next_ - std::min<uint64_t>(visits, next_ - first), next_, lowest_, {}};
    next_ = slice_.begin;
    platform_.unfinished->pin(slice_.begin, slice_.end);
    return true;
}

// A pinned task can't finish, so its groups and all that wait for it are still there.
void RankSweep::visit_slice() {
    for (uint64_t sequence = slice_.end; sequence-- > slice_.begin;) {
        Task* task = platform_.unfinished->guess(sequence);
        if (!task) continue;
        slice_.lowest = sequence;
        prefetch_before(sequence, slice_.begin);
        const Profile* profile = task->profile;
        visit(*task, profile ? profile->published_s.load(std::memory_order_relaxed) : 0,
              slice_.sums);
    }
    platform_.unfinished->unpin();
}

// Passing the number of a finished task costs little.
int64_t RankSweep::end_slice() {
    add(slice_.sums);
    lowest_ = slice_.lowest;
    return (std::exchange(slice_.end, 0) - slice_.begin - slice_.sums.tasks) * 7 / 8;
}

void RankSweep::add(const Sums& sums) {
    work_s_ += sums.work_s;
    swept_work_s_ += sums.swept_work_s;
    size_ += sums.tasks;
}

// Returns its cost in visits. A group's rank is the highest of the tasks that wait for it.
int64_t RankSweep::visit(Task& task, float seconds, Sums& sums) const {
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
    task.rank = after + seconds;
    if (task.ranked_in != epoch_) count_work(task, task.has_started() ? 0 : seconds, sums);
    ++sums.tasks;
    return 1 + edges / 8;
}

void RankSweep::count_work(Task& task, float seconds, Sums& sums) const {
    const float work_s = seconds / (platform_.cpus * platform_.nodes);
    sums.work_s += work_s - std::exchange(task.work_s, work_s);
    sums.swept_work_s += work_s;
    task.ranked_in = epoch_;
}

float RankSweep::rank(Task& task) {
    if (task.rank == 0) {  // it is newer than the last sweep
        task.rank = platform_.seconds(task, kHost);
        Sums sums;
        if (!task.work_s) count_work(task, task.rank, sums);
        add(sums);
    }
    const bool is_ahead = next_ && task.sequence >= next_ && task.sequence <= submissions_;
    return is_ahead ? task.urgency : task.rank;
}

void RankSweep::note_start(Task& task) {
    platform_.unfinished->wait_until_unpinned(task);
    ++starts_since_;
    if (task.ranked_in == epoch_) swept_work_s_ -= task.work_s;
    work_s_ -= std::exchange(task.work_s, 0);
}

}  // namespace starloom
