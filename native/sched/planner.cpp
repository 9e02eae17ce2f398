#include "sched/planner.hpp"

namespace starloom {
namespace {

constexpr double kLinkIsBottleneck = 0.65;

// How many tasks of each lane are looked at. Those at the bottom can wait longest, which suits slow
// workers.
constexpr size_t kCandidatesFromTop = 16;
constexpr size_t kFewCandidates = 4;  // of a busy device, or of short tasks
constexpr size_t kCandidatesFromBottom = 8;

// CPUs that decline a task wait this share of what it would have lost on them.
constexpr double kPauseOfCpus = 1.0 / 32;

// Seconds of makespan that a second of each thing is taken to cost. They were tuned on StarPU's
// machines and on the TUNING_SEEDS of benchmarks/generated_cases.py.
constexpr double kLinkWeight = 0.35;
constexpr double kFullLinkWeight = 0.5;
constexpr double kLatenessWeight = 0.5;
constexpr double kSharedDelay = 0.5;
constexpr double kReadyWorkWeight = 0.5;
// These only decide which task a free worker takes first.
constexpr double kLocalityWeight = 0.2;
constexpr double kStallWeight = 2;
constexpr double kSlackWeight = 0.003;
constexpr double kCriticalWeight = 0.2;
constexpr double kCriticalWithin = 3;  // of its own durations from the longest path

bool runs_later(const Task* a, const Task* b) {
    return std::tuple(a->priority, a->rank, b->sequence) <
           std::tuple(b->priority, b->rank, a->sequence);
}

}  // namespace

MixedPlanner::Choice MixedPlanner::choose(std::span<Task* const> arrivals) {
    if (std::exchange(epoch_, ranking_.epoch()) != ranking_.epoch()) {
        for (Lane& lane : lanes_) std::ranges::sort(lane.tasks, runs_later);
    }
    for (Task* task : arrivals) add(*task);
    survey();
    Choice best;
    for (Lane& lane : lanes_) consider_lane(lane, best);
    return best;
}

void MixedPlanner::add(Task& task) {
    const int home = situation_.outlook.home_of(task);
    auto lane = std::ranges::find_if(lanes_, [&](const Lane& other) {
        return other.kind == task.kind && other.places == task.places && other.home == home;
    });
    if (lane == lanes_.end()) lane = lanes_.insert(lane, {task.kind, task.places, home});
    lane->tasks.insert(std::ranges::upper_bound(lane->tasks, &task, runs_later), &task);
}

void MixedPlanner::remove(Lane& lane, size_t begin, size_t end) {
    lane.tasks.erase(lane.tasks.begin() + begin, lane.tasks.begin() + end);
    if (lane.tasks.empty()) lanes_.erase(lanes_.begin() + (&lane - lanes_.data()));
}

bool MixedPlanner::remove(const Task& task) {
    for (Lane& lane : lanes_) {
        const size_t index =
            std::ranges::lower_bound(lane.tasks, &task, runs_later) - lane.tasks.begin();
        if (index < lane.tasks.size() && lane.tasks[index] == &task)
            return remove(lane, index, index + 1), true;
    }
    return false;
}

bool MixedPlanner::is_link_full() const { return link_pressure_ > kLinkIsBottleneck; }

void MixedPlanner::survey() {
    path_s_ = situation_.offered_path_s;
    ready_s_ = 0;
    for (const Lane& lane : lanes_) {
        path_s_ = std::max<double>(path_s_, lane.tasks.back()->rank);
        ready_s_ += lane.tasks.size() * ranking_.work_s(*lane.tasks.back());
    }
    const double cpu_share = situation_.busy_cpus / std::max<double>(platform_.cpus, 1);
    cpu_pressure_ = cpu_share * cpu_share;
    const double horizon_s = std::max({path_s_, ranking_.work_s(), 1e-12});
    const double link_s = situation_.shared_link_s_per_task * ranking_.tasks_per_node();
    const double link_share = std::min(link_s / horizon_s, 1.0);
    link_pressure_ = link_share * link_share * link_share * link_share;
    link_weight_ = std::lerp(kLinkWeight, kFullLinkWeight, link_pressure_);
    path_share_ = std::max(path_s_ / horizon_s, 1e-9);
    work_share_ = ranking_.work_s() / horizon_s;
    priced_ = {};
    consulted_.clear();
}

void MixedPlanner::price(const Task& task) {
    Profile* profile = task.profile ? &task.profile->resolved() : nullptr;
    if (priced_.profile == profile && priced_.places == task.places) return;
    priced_ = {profile, task.places};
    if (profile) consulted_.push_back(profile);
    platform_.for_each_quote(task, [&](int place, const Quote& quote) {
        Prospect& here = prospects_[place];
        here.seconds = quote.seconds + platform_.places[place].launch_s;
        here.energy_s = ranking_.energy_s(quote.joules);
        here.work_s = ranking_.price(place) * here.seconds + here.energy_s;
        here.trial_within_s = quote.trial_within_s;
        if (quote.trial_within_s >= 0 && !std::has_single_bit(task.places))
            priced_.trials |= place_bit(place);
        priced_.least_s = std::min(priced_.least_s, here.seconds);
        priced_.least_work_s = std::min(priced_.least_work_s, here.work_s);
    });
}

// When the task's successors would start if all tasks ran in the order of their ranks. While work
// outweighs the critical path, that path has the difference to spare, and the other ready tasks
// keep the workers busy for a while longer.
double MixedPlanner::due_in_s(const Task& task) {
    const double after_s = std::max(task.rank - priced_.least_s, 0.0);
    return std::max(ranking_.work_above(after_s), (path_s_ - after_s) / path_share_) +
           kReadyWorkWeight * ready_s_ * (1 - path_share_);
}

// What a CPU writes instead of a device will probably have to go back to one.
double MixedPlanner::return_trip_s(const Task& task) const {
    double seconds = 0;
    for (const Group* group : task.groups) {
        if (!writes(group->mode) || group->region->users == 1) continue;
        seconds += platform_.places[1].upload.seconds(group->region->bytes);
    }
    return seconds;
}

// A task is late only if it could have ended sooner.
int MixedPlanner::cheapest_place(Places places, double due_s) {
    double first_end_s = kNever;
    for_each_place(
        places, [&](int place) { first_end_s = std::min(first_end_s, prospects_[place].end_s); });
    due_s = std::max(due_s, first_end_s);
    int best = std::countr_zero(places);
    double least_s = kNever;
    for_each_place(places, [&](int place) {
        Prospect& here = prospects_[place];
        here.late_s = kLatenessWeight * path_share_ * (std::max(here.end_s, due_s) - due_s);
        best += (here.total_s() < least_s) * (place - best);
        least_s = std::min(least_s, here.total_s());
    });
    return best;
}

// No one task would pay for moving its data to a faster place, but all its users together may.
int MixedPlanner::best_place(Places places, double due_s) {
    const int nearby = cheapest_place(places, due_s);
    int faster = nearby;
    double best_s = prospects_[nearby].seconds;
    for_each_place(places, [&](int place) {
        const Prospect& here = prospects_[place];
        const double with_share_s = here.seconds + 2 * here.shared_fetch_s;
        if (here.fetch_s > here.shared_fetch_s && with_share_s < best_s)
            faster = place, best_s = with_share_s;
    });
    if (faster == nearby) return nearby;
    Prospect& there = prospects_[faster];
    const Prospect alone = there;
    there.link_s = 2 * link_weight_ * there.shared_fetch_s;
    there.end_s -=
        (1 - kSharedDelay) * std::min(there.wait_s, there.fetch_s - there.shared_fetch_s);
    if (cheapest_place(places, due_s) == faster) return faster;
    there = alone;
    return cheapest_place(places, due_s);
}

void MixedPlanner::foresee(const Task& task, Places places) {
    const double now = situation_.now;
    for_each_place(places, [&](int place) {
        Prospect& here = prospects_[place];
        const double free_at = situation_.free_at[place];
        const Outlook::Fetch fetch = needs_.at(place);
        here.blocked = fetch.blocked;
        here.fetch_s = fetch.seconds;
        here.return_s = place == kHost && here.seconds > priced_.least_s ? return_trip_s(task) : 0;
        here.shared_fetch_s = fetch.shared_s;
        here.link_s = link_weight_ * (fetch.seconds + fetch.shared_s + here.return_s);
        here.wait_s = std::max(situation_.outlook.data_at(fetch, place, now), free_at) - free_at;
        // A copy that later tasks will use too is not this one's delay alone.
        const double for_others_s = std::min(here.wait_s, fetch.seconds - fetch.shared_s);
        here.end_s = free_at - now + here.wait_s - kSharedDelay * for_others_s + here.seconds;
    });
}

MixedPlanner::Verdict MixedPlanner::consider(Lane& lane, size_t index, Places open, Choice& best) {
    Task& task = *lane.tasks[index];
    if (task.priority < best.priority || best.trial) return Verdict::Outranked;
    price(task);
    for_each_place(priced_.trials & open, [&](int place) {
        if (!best.trial &&
            prospects_[place].trial_within_s >= situation_.outlook.detour_s(task, place))
            best = {&lane, index, place, task.priority, -kNever, true};
    });
    if (best.trial) return Verdict::Outranked;

    const double slack_s = std::max(ranking_.work_above(task.rank), path_s_ - task.rank);
    const bool is_critical = path_s_ - task.rank < kCriticalWithin * priced_.least_s;
    const double bonus_s = is_critical ? kCriticalWeight * priced_.least_s * path_share_ : 0;
    const double least_score = (open & place_bit(kHost) ? 0 : kSlackWeight * slack_s) - bonus_s;
    if (task.priority == best.priority && least_score >= best.score) return Verdict::Outranked;

    // Most candidates lose on their own transfers, whatever the other places would offer.
    bool may_win = task.priority > best.priority || (open & place_bit(kHost));
    situation_.outlook.look_up(task, situation_.now, needs_);
    foresee(task, open);
    for_each_place(open, [&](int place) {
        const Prospect& here = prospects_[place];
        may_win |= least_score + kLocalityWeight * 2 * link_weight_ * here.shared_fetch_s +
                       kStallWeight * ranking_.price(place) * here.wait_s <
                   best.score;
    });
    if (!may_win) return Verdict::Other;
    foresee(task, task.places & ~open);

    const Prospect& cheapest = prospects_[best_place(task.places, due_in_s(task))];
    const double least_total_s = cheapest.total_s();

    bool suits_cpus = false;
    for_each_place(open, [&](int place) {
        const Prospect& here = prospects_[place];
        const double regret_s = here.total_s() - least_total_s;
        if (here.blocked && (place == kHost || regret_s > 0)) return;
        // An idle worker's time is free, so it may help unless that costs more than it saves.
        const double saving_s = priced_.least_work_s * work_share_;
        const double congestion_s =
            link_pressure_ * (here.fetch_s + here.return_s - cheapest.fetch_s);
        // The last idle CPUs may soon be wanted for tasks that suit them.
        const double crowding_s = place == kHost ? cpu_pressure_ * regret_s : 0;
        if (regret_s > 0 && here.late_s + here.energy_s + congestion_s + crowding_s > saving_s)
            return;

        suits_cpus |= place == kHost;
        double score = regret_s + kLocalityWeight * here.link_s +
                       kStallWeight * ranking_.price(place) * here.wait_s;
        if (place != kHost) score += kSlackWeight * slack_s;
        if (regret_s <= 0) score -= bonus_s;
        if (task.priority > best.priority || score < best.score) {
            best = {&lane, index, place, task.priority, score};
        }
    });
    return suits_cpus ? Verdict::SuitsCpus : Verdict::Other;
}

void MixedPlanner::consider_lane(Lane& lane, Choice& best) {
    const double now = situation_.now;
    const Places open =
        situation_.open & lane.places & ~(now < lane.cpus_ask_at ? place_bit(kHost) : 0);
    if (!open) return;
    price(*lane.tasks.back());
    const bool for_cpus = open & place_bit(kHost);
    const bool is_home_busy = lane.home != kHost && !(open & place_bit(lane.home));
    const size_t size = lane.tasks.size();
    const bool is_short =
        (lane.places & place_bit(kHost)) && prospects_[kHost].seconds < situation_.worth_a_plan_s;
    const size_t top =
        std::min(size, is_home_busy || is_short ? kFewCandidates : kCandidatesFromTop);
    const size_t bottom =
        for_cpus ? std::min(size - top, is_short ? kFewCandidates : kCandidatesFromBottom) : 0;
    double loss_s = for_cpus ? kNever : 0;
    for (size_t i = 0; i < top + bottom; ++i) {
        const Verdict verdict = consider(lane, i < top ? size - 1 - i : i - top, open, best);
        if (verdict == Verdict::Outranked && !for_cpus) return;  // and so are those below it
        loss_s = std::min(
            loss_s, verdict == Verdict::Other ? prospects_[kHost].seconds - priced_.least_s : 0);
    }
    if (for_cpus) lane.cpus_ask_at = now + kPauseOfCpus * loss_s;
}

}  // namespace starloom
