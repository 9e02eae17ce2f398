#include "sched/ranking.hpp"

#include <numeric>

#include "sched/forecasting_policy.hpp"

namespace starloom {
namespace {

// A walk takes up to this long for each task, as it misses the cache and stops every worker. It may
// use one part in fifty of the time.
constexpr double kWalkSPerTask = 400e-9;
constexpr double kWalkPatience = 50;
constexpr double kLeastPatienceOfCrowd = 10;  // however much has changed
constexpr double kOutputsThatMove = 0.5;      // the share that is taken to cross a link on the way

}  // namespace

Ranking::Ranking(const Platform& platform)
    : platform_(platform), prices_(Prices::initial(platform)) {}

double Ranking::energy_s(const Profile& profile, int place) const {
    if (prices_.time_watts == kNever) return 0;
    const Option* option = profile.best(platform_.places[place].hardware);
    return option && option->joules > 0 ? option->joules / prices_.time_watts : 0;
}

// Where it would run if it alone were holding up the program.
double Ranking::path_seconds(const Task& task) const {
    if (!task.profile) return 0;
    double best = 0, best_cost = kNever;
    platform_.for_each_duration(task, [&](int place, double seconds) {
        const double cost = seconds + energy_s(task.profile->resolved(), place);
        if (cost < best_cost) best = seconds, best_cost = cost;
    });
    for (const Group* group : task.groups) {
        if (writes(group->mode))
            best +=
                kOutputsThatMove * group->region->bytes / platform_.places[1].upload.bytes_per_s;
    }
    return best;
}

double Ranking::least_priced_s(const Task& task) const {
    if (!task.profile) return 0;
    double best = 0, best_cost = kNever;
    platform_.for_each_duration(task, [&](int place, double seconds) {
        const double cost = priced_s(task.profile->resolved(), place, seconds);
        if (cost < best_cost) best = price(place) * seconds, best_cost = cost;
    });
    return best / platform_.nodes;
}

// Depth first, without recursion. A group's rank is the highest of the tasks that wait for it, so
// the walk costs as much as the graph has edges.
void Ranking::walk(Task& root) {
    stack_.push_back(&root);
    while (!stack_.empty()) {
        Task& task = *stack_.back();
        if (task.ranked_in == epoch_) {
            stack_.pop_back();
            continue;
        }
        const size_t depth = stack_.size();
        auto highest_of = [&](const auto& tasks) {
            float highest = 0;
            for (Task* next : tasks) {
                if (next->ranked_in != epoch_) stack_.push_back(next);
                highest = std::max(highest, next->rank);
            }
            return highest;
        };
        float after = highest_of(task.successors);
        for (Group* group : task.groups) {
            if (group->ranked_in != epoch_) {
                const size_t before = stack_.size();
                group->rank = highest_of(group->waiting);
                if (stack_.size() == before) group->ranked_in = epoch_;
            }
            after = std::max(after, group->rank);
        }
        if (stack_.size() > depth) continue;
        const double seconds = path_seconds(task);
        walked_s_ += seconds;
        task.rank = after + static_cast<float>(seconds);
        task.ranked_in = epoch_;
        visited_.push_back(&task);
        stack_.pop_back();
    }
}

float Ranking::rank(Task& task) {
    if (task.ranked_in == epoch_) return task.rank;
    walk(task);
    for (Task* visited : visited_) count_work(*visited);
    visited_.clear();
    return task.rank;
}

void Ranking::refresh_if_stale(bool is_hurried) {
    const uint64_t submitted = platform_.submissions - submissions_;
    const bool has_changed = submitted || platform_.cost_jumps != cost_jumps_;
    const bool is_minor = submitted + starts_since_ < size_ / 4 + 16;
    if ((is_minor && !has_changed) || (is_hurried && submitted + starts_since_ < size_)) return;
    const double patience =
        is_minor ? kWalkPatience : platform_.is_crowded() * kLeastPatienceOfCrowd;
    if (platform_.now() - time_ < patience * kWalkSPerTask * (size_ + submitted + 32)) return;
    ++epoch_;
    const Visit visit = [&](Task& task) { walk(task); };
    walked_s_ = 0;
    for (const auto& roots : roots_) roots(visit);
    float highest = 0;
    for (const Task* task : visited_) highest = std::max(highest, task->rank);
    prices_.update(platform_, visited_, highest / std::max(walked_s_, 1e-12));

    bin_width_ = std::max(highest / kBins, 1e-12f);
    work_by_rank_ = {};
    work_s_ = 0;
    pending_ = 0;
    for (Task* task : visited_) count_work(*task);

    size_ = visited_.size();
    visited_.clear();
    submissions_ = platform_.submissions;
    cost_jumps_ = platform_.cost_jumps;
    time_ = platform_.now();
    starts_since_ = 0;
}

int Ranking::bin_of(float rank) const {
    return static_cast<int>(std::clamp(rank / bin_width_, 0.0f, kBins - 1.0f));
}

void Ranking::count_work(Task& task) {
    task.work_s = task.has_started() ? 0 : static_cast<float>(least_priced_s(task));
    work_by_rank_[bin_of(task.rank)] += task.work_s;
    work_s_ += task.work_s;
    pending_ += task.work_s > 0;
    sums_stale_ = true;
}

void Ranking::note_start(const Task& task) {
    ++starts_since_;
    if (task.ranked_in != epoch_) return;
    work_by_rank_[bin_of(task.rank)] -= task.work_s;
    work_s_ -= task.work_s;
    pending_ -= task.work_s > 0;
    sums_stale_ = true;
}

double Ranking::work_above(float rank) {
    if (std::exchange(sums_stale_, false)) {
        std::partial_sum(work_by_rank_.rbegin(), work_by_rank_.rend(), work_from_bin_.rbegin() + 1);
    }
    const int bin = bin_of(rank);
    const double above_within = std::clamp(bin + 1 - rank / bin_width_, 0.0f, 1.0f);
    return work_from_bin_[bin + 1] + above_within * work_by_rank_[bin];
}

}  // namespace starloom
