#include "engine/core_budget.hpp"

#include <algorithm>

namespace starloom {
namespace {

using Use = CoreUse::Verdict;

// A library's threads spin for about this long after a call, on cores that workers may want.
constexpr double kSpinS = 0.1;
// Judging a loan beside other tasks reads the clock of every worker.
constexpr double kShortestSharedSPerCpu = 50e-6;
constexpr size_t kFewTasks = 4;
constexpr double kSameDuration = 0.15;  // as a share
constexpr int kMostRefusals = 128;
constexpr double kLongestRefusalS = 0.5;  // of calls that have ignored their cores
constexpr double kShareSpentWaiting = 0.05;
constexpr double kLongestWaitS = 10e-3;
constexpr double kQuickToMeasureS = 20e-3;
constexpr double kAlreadyOverdue = -kNever;

void refuse(CoreUse& use, int most) {
    use.refusals_left = use.refusals = std::min(std::max(2 * use.refusals, 2), most);
}

Option* counterpart(const Option& option, const Profile& wide) {
    for (Option* other : wide.options) {
        if (other->hardware == option.hardware && other->implementation == option.implementation)
            return other;
    }
    return nullptr;
}

// Whether the tasks that wait for this one alone could keep two workers busy for that long.
bool precedes_parallel_work(const Task& task, const Platform& platform, double seconds) {
    constexpr size_t kMostEdges = 32;
    SmallVector<const Task*, kMostEdges> next;
    auto add = [&](const auto& tasks) {
        if (next.size() + tasks.size() > kMostEdges) return false;
        for (const Task* other : tasks) next.push_back(other);
        return true;
    };
    if (!add(task.successors)) return true;
    for (const Group* group : task.groups) {
        if (group->unfinished == 1 && !add(group->waiting)) return true;
    }
    double total_s = 0, longest_s = 0;
    for (const Task* other : next) {
        if (std::ranges::count(next, other) != other->unmet) continue;
        const double own_s = platform.seconds(*other, kHost);
        total_s += own_s / other->unmet;
        longest_s = std::max(longest_s, own_s);
    }
    return total_s - longest_s > seconds;
}

}  // namespace

void CoreBudget::start_slowly(Task& task, size_t ready) {
    const double seconds = expected_s(task);
    if (!is_short(task)) {
        end_of(task) = seconds >= 0 ? platform_.now() + seconds : kNever;
        ++long_running_;
    }
    const bool has_body = !task.cancelled && !task.fault;
    if (has_body && task.threads > 1) {
        task.cores = std::min<size_t>(task.threads, cpus_);
        claims_.push_back({&task, task.cores, false, kNever});
    } else if (has_body && may_borrow(task, ready)) {
        task.cores = kUndecided;
        claims_.push_back({&task, 1, false, 0});
    } else if (is_plain_) {
        return;
    }
    update();
}

bool CoreBudget::may_borrow(const Task& task, size_t ready) const {
    if (task.threads || !platform_.lends_cores || cpus_ < 2 || task.is_trial || is_short(task) ||
        running_ + ready > std::max(cpus_ / 2, kFewTasks))
        return false;
    const Profile& profile = *task.chosen_from;
    if (platform_.is_simulated) return profile.core_use.wide;
    // Two calls run on one core to be measured, once that costs little beside all the others.
    const Option* option = task.option;
    if (!option || option->fixed || !profile.learns) return true;
    if (option->time.known() && !option->time.provisional()) return true;
    const int calls = expected_s(task) < kQuickToMeasureS ? 2 : 16 * profile.core_use.wide_cores;
    return !profile.core_use.wide || profile.core_use.loans_used < calls;
}

bool CoreBudget::awaits_reservation(const Task& task) const {
    const Claim* claim = task.threads > 1 ? claim_of(task) : nullptr;
    return claim && !claim->has_begun;
}

double CoreBudget::patience_with_program(const Task& task) const {
    if (task.chosen_from->core_use.refusals_left || 2 * running_ > cpus_) return 0;
    return std::fmin(expected_s(task) * kShareSpentWaiting / 4, kShortestS);
}

double CoreBudget::patience_with_tasks(const Task& task, size_t ready) const {
    const size_t others = running_ + ready - 1;
    if (task.chosen_from->core_use.verdict != Use::Uses || !others || others >= kFewTasks) return 0;
    const double patience_s = std::fmin(expected_s(task) * kShareSpentWaiting, kLongestWaitS);
    const double limit_s = platform_.now() + patience_s;
    auto is_later = [&](double end_s) { return end_s > limit_s; };
    return std::ranges::count_if(ends_s_, is_later) > 1 ? 0 : patience_s;  // one is its own
}

// It gains too little to make up for the threads that it leaves spinning.
bool CoreBudget::would_slow_others(const Task& task) {
    const double now_s = platform_.now(), seconds = expected_s(task);
    if (std::exchange(is_crowded_, false)) crowded_at_s_ = now_s;
    return seconds < kSpinS &&
           (now_s - crowded_at_s_ < kSpinS || precedes_parallel_work(task, platform_, seconds / 4));
}

int CoreBudget::share_for(const Task& task, size_t ready) {
    const int tasks = running_ + ready;
    int idle = cpus_ - tasks;
    for (const Claim& claim : claims_) idle -= claim.extra();
    const int cores = std::min<int>(cpus_ / tasks, 1 + idle);
    if (cores < 2 || would_slow_others(task)) return 1;
    CoreUse& use = task.chosen_from->core_use;
    if (platform_.is_simulated) {
        const bool gains = use.wide->planning_seconds(0) < expected_s(task);
        return gains && cores >= use.wide_cores ? use.wide_cores : 1;
    }
    if (use.refusals_left) return --use.refusals_left, 1;
    return tasks > 1 && expected_s(task) < kShortestSharedSPerCpu * cpus_ ? 1 : cores;
}

void CoreBudget::decide_loan(Task& task, size_t ready) {
    task.cores = share_for(task, ready);
    std::erase_if(claims_, [&](const Claim& claim) { return claim.task == &task; });
    if (task.cores > 1) {
        const CoreUse& use = task.chosen_from->core_use;
        double firm_until_s = kAlreadyOverdue;
        if (platform_.is_simulated) {
            firm_until_s = kNever;
            move_sample(task, *use.wide);
        } else if (use.verdict == Use::Uses && use.wide && task.option) {
            const Option* option = counterpart(*task.option, *use.wide);
            const double seconds = option ? use.wide->seconds(*option) : kUnknown;
            const double fewer = std::max(1.0, double(use.wide_cores) / task.cores);
            if (seconds > 0) firm_until_s = platform_.now() + 1.5 * fewer * seconds;
        }
        claims_.push_back({&task, task.cores, true, firm_until_s});
    }
    update();
}

bool CoreBudget::judge_loan(Task& task, bool kept_them_busy) {
    CoreUse& use = task.chosen_from->core_use;
    // If it had them for a part of its time, that fits neither profile.
    if (const Claim* claim = claim_of(task); !claim || claim->is_recalled) {
        if (use.verdict == Use::Uses) task.seconds = kUnknown;
        return false;
    }
    // Threads that still spin after an earlier task look busy too, but leave the duration alone.
    const Estimator& on_one = task.option->time;
    const bool compares = on_one.known() && !on_one.provisional();
    const double ratio = compares ? task.seconds / on_one.recent().mean : 0;
    const bool used = kept_them_busy && std::abs(ratio - 1) > kSameDuration &&
                      task.seconds >= kShortestS / task.cores;
    if (!used) return note_ignored(task), false;
    refuse(use, ratio > 1 ? kMostRefusals : 0);
    use.verdict = Use::Uses;
    use.loans_used += use.loans_used < std::numeric_limits<int>::max();
    if (!on_one.known() && !task.option->fixed) task.option->prior_s = task.seconds * task.cores;
    return true;
}

// Once may be noise. Long calls lose most without the cores, and least by a recall.
void CoreBudget::note_ignored(const Task& task) {
    CoreUse& use = task.chosen_from->core_use;
    const bool is_again = std::exchange(use.verdict, Use::Ignores) == Use::Ignores;
    const double most =
        std::fmin(kLongestRefusalS / std::fmax(expected_s(task), kShortestS), kMostRefusals);
    refuse(use, is_again ? most : 0);
}

void CoreBudget::move_sample(Task& task, Profile& wide) {
    CoreUse& use = task.chosen_from->core_use;
    use.wide = &wide;
    use.wide_cores = task.cores;
    if (Option* option = task.option ? counterpart(*task.option, wide) : nullptr)
        task.option = option;
}

bool CoreBudget::has_overdue_loans() const {
    return std::ranges::any_of(claims_, [&](const Claim& claim) {
        return claim.firm_until_s && claim.firm_until_s < platform_.now();
    });
}

void CoreBudget::recall_overdue_loans() {
    const double now_s = platform_.now();
    for (Claim& claim : claims_) {
        if (claim.firm_until_s && claim.firm_until_s < now_s) recall(claim);
    }
    update();
}

void CoreBudget::recall(Claim& claim) {
    if (!std::exchange(claim.is_recalled, true) && on_recall) on_recall(*claim.task);
}

void CoreBudget::end_recalled_loans(bool were_used) {
    std::erase_if(claims_, [&](const Claim& claim) {
        if (!claim.is_recalled) return false;
        if (!were_used && claim.task->chosen_from->core_use.verdict != Use::Uses)
            note_ignored(*claim.task);
        return true;
    });
    update();
}

void CoreBudget::set_aside(const Task& task) {
    if (!task.cores || std::ranges::count(set_aside_, &task)) return;
    set_aside_.push_back(&task);
    for (Claim& claim : claims_) {
        if (claim.task == &task) claim.firm_until_s = 0;
    }
    update();
}

void CoreBudget::forget(const Task& task) {
    std::erase(set_aside_, &task);
    std::erase_if(claims_, [&](const Claim& claim) { return claim.task == &task; });
    update();
}

const CoreBudget::Claim* CoreBudget::claim_of(const Task& task) const {
    const auto found = std::ranges::find(claims_, &task, &Claim::task);
    return found == claims_.end() ? nullptr : &*found;
}

void CoreBudget::update() {
    const int cpus = cpus_, active = running_ - set_aside_.size();
    int firm = 0, soft = 0, awaited = 0;
    for (const Claim& claim : claims_) {
        (claim.firm_until_s ? firm : soft) += claim.extra();
        if (claim.firm_until_s && !claim.has_begun) awaited += claim.cores;
    }
    if (soft && active + firm + soft > cpus) {
        auto is_soft = [](const Claim& claim) { return claim.has_begun && !claim.firm_until_s; };
        for (Claim& claim : claims_) {
            if (is_soft(claim) && !claim.task->threads) recall(claim);
        }
        std::erase_if(claims_, is_soft);
    }
    room_ = firm ? std::max(cpus - active - firm, 0) : SIZE_MAX;

    int in_use = active + firm - awaited, fewest = claims_.size() < running_ ? 1 : cpus + 1;
    waiting_ = 0;
    for (Claim& claim : claims_) {
        if (claim.firm_until_s && !claim.has_begun) {
            claim.has_begun = !waiting_ && in_use + claim.cores <= cpus;
            claim.has_begun ? in_use += claim.cores : ++waiting_;
        }
        if (claim.has_begun) fewest = std::min(fewest, claim.is_recalled ? 1 : claim.cores);
    }
    is_plain_ = claims_.empty() && set_aside_.empty();
    if (on_change) on_change(fewest > cpus ? 1 : fewest);
}

}  // namespace starloom
