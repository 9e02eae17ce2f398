#include "sched/auto_mixed.hpp"

#include "engine/launches.hpp"

namespace starloom {
namespace {

constexpr double kShortQueueS = 2e-3;
constexpr double kLinkIsBottleneck = 0.65;
// Several times what a plan takes under the driver's lock.
constexpr double kTimeForPlanS = 20e-6;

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

AutoMixed::AutoMixed(const Platform& platform, int node, std::shared_ptr<Ranking> ranking,
                     std::shared_ptr<RankSweep> sweep)
    : OfferingPolicy(platform, node),
      ranking_(std::move(ranking)),
      sweep_(sweep),
      cpus_(platform, sweep),
      short_launches_(platform.places.size()),
      short_count_(platform.places.size()),
      free_at_(platform.places.size()),
      prospects_(platform.places.size()) {
    ranking_->add_roots([this](const Ranking::Visit& visit) {
        for (const Lane& lane : lanes_) {
            for (Task* task : lane.tasks) visit(*task);
        }
        for (int place = 0; place <= platform_.devices(); ++place) {
            for (Task* task : offers(place)) visit(*task);
        }
        forecast_.for_each_running(visit);
    });
}

// If each busy CPU needed plans more often than this, the CPUs would queue for the lock.
double AutoMixed::worth_a_plan_s() const {
    const size_t wanted = forecast_.running_cpus() + cpus_.size() + kept_;
    return platform_.is_crowded() ? kTimeForPlanS * std::min<size_t>(wanted, platform_.cpus) : 0;
}

bool AutoMixed::is_short_on_cpus(const Task& task) const {
    return platform_.seconds(task, kHost) < std::max(kTinyOnCpuS, worth_a_plan_s());
}

bool AutoMixed::suits_host(const Task& task) const {
    const Forecast::Fetch fetch = forecast_.fetch(task, kHost);
    return fetch.seconds == 0 && !fetch.blocked && !trial_places(task, task.places);
}

bool AutoMixed::is_stealable(const Task& task) const {
    return task.places != place_bit(kHost) && platform_.seconds(task, kHost) >= kTinyOnCpuS;
}

bool AutoMixed::keep_if_short(Task& task, int worker) {
    if (task.places & place_bit(kHost)) {
        if (!is_short_on_cpus(task) || (task.places != place_bit(kHost) && !suits_host(task)))
            return false;
        cpus_.push(task, worker);
        has_stealable_ |= is_stealable(task);
        return true;
    }
    const int place = std::countr_zero(task.places);
    if (!std::has_single_bit(task.places) || platform_.seconds(task, place) >= kShortLaunchS)
        return false;
    short_launches_[place].push(task);
    ++short_count_[place];
    return true;
}

void AutoMixed::push(Task& task, int worker) {
    if (!plans() && task.places == place_bit(kHost)) return cpus_.push(task, worker);
    if (!plans()) sweep_->stop();
    if (!keep_if_short(task, worker)) {
        add_to_lane(task);
        ends_until_plan_ = 0;
    } else if (!has_stealable_) {
        return;
    }
    changed();
}

void AutoMixed::add_to_lane(Task& task) {
    ranking_->rank(task);
    const int home = forecast_.home_of(task);
    auto lane = std::ranges::find_if(lanes_, [&](const Lane& other) {
        return other.kind == task.kind && other.places == task.places && other.home == home;
    });
    if (lane == lanes_.end()) lane = lanes_.insert(lane, {task.kind, task.places, home});
    lane->tasks.insert(std::ranges::upper_bound(lane->tasks, &task, runs_later), &task);
    ++kept_;
}

Task* AutoMixed::pop(int worker) {
    const int place = platform_.place_of(worker);
    const bool has_short = place == kHost ? cpus_.size() : short_count_[place];
    if (!has_short || OfferingPolicy::available(place)) return OfferingPolicy::pop(worker);
    for (Lane& lane : lanes_) {
        if (lane.places != place_bit(place)) continue;
        const int64_t priority =
            place == kHost ? cpus_.top_priority(worker) : short_launches_[place].top().priority;
        if (lane.tasks.back()->priority <= priority) continue;
        ranking_->note_start(*lane.tasks.back());
        return &remove(lane, lane.tasks.size() - 1);
    }
    if (kept()) changed();
    if (place == kHost) return cpus_.pop(worker);
    --short_count_[place];
    return &short_launches_[place].pop();
}

size_t AutoMixed::available(int place) {
    const size_t offered = OfferingPolicy::available(place);  // which may change the rest
    return offered + (place == kHost ? cpus_.size() : short_count_[place]);
}

void AutoMixed::started(Task& task, int worker) {
    cpus_.started(task, worker);
    if (plans()) return OfferingPolicy::started(task, worker);
    const double now = platform_.now();
    forecast_.occupy(task, worker, now, now);
}

void AutoMixed::finished(Task& task, int worker, bool in_flight) {
    cpus_.finished(task, worker, in_flight);
    if (ends_until_plan_) {
        const bool was_short = platform_.place_of(worker) == kHost && is_short_on_cpus(task);
        ends_until_plan_ = was_short ? ends_until_plan_ - 1 : 0;
    }
    OfferingPolicy::finished(task, worker, in_flight);
}

// One task behind the running one hides the next transfer and launch. More would only delay what
// becomes urgent later, unless they are short, have nowhere else to go, or keep a full link busy.
bool AutoMixed::has_room(int place) const {
    const size_t launches = forecast_.in_flight(place);
    const double queued_s = forecast_.queued_s(place);
    if (launches < 2 || queued_s < std::min(kShortQueueS, kShortLaunchS * (launches - 1)))
        return true;
    return launches < 4 &&
           (link_pressure_ > kLinkIsBottleneck ||
            std::ranges::all_of(
                lanes_, [](const Lane& lane) { return std::has_single_bit(lane.places); }));
}

void AutoMixed::sort_if_stale() {
    ranking_->refresh_if_stale(has_crowd_of_short_tasks());
    if (std::exchange(epoch_, ranking_->epoch()) == ranking_->epoch()) return;
    for (Lane& lane : lanes_) std::ranges::sort(lane.tasks, runs_later);
}

void AutoMixed::survey(double now) {
    std::ranges::fill(free_at_, kNever);
    path_s_ = 0;
    // Among many CPUs that run short tasks, one is always about to be free.
    const bool cpu_is_free =
        forecast_.running_cpus() < platform_.cpus || has_crowd_of_short_tasks();
    if (cpu_is_free) free_at_[kHost] = now;
    for (int worker = cpu_is_free ? platform_.cpus : 0; worker < platform_.node_workers();
         ++worker) {
        double& free_at = free_at_[platform_.place_of(worker)];
        free_at = std::min(free_at, forecast_.free_at(worker, now));
    }
    for (int place = 0; place <= platform_.devices(); ++place) {
        const size_t idle = place == kHost ? platform_.cpus - forecast_.running_cpus() : 1;
        for (Task* task : offers(place)) {
            path_s_ = std::max<double>(path_s_, task->rank);
            if (offers(place).size() >= idle) {
                free_at_[place] += platform_.seconds(*task, place) / platform_.workers_at(place);
            }
        }
    }
    ready_s_ = 0;
    for (const Lane& lane : lanes_) {
        path_s_ = std::max<double>(path_s_, lane.tasks.back()->rank);
        ready_s_ += lane.tasks.size() * lane.tasks.back()->work_s;
    }
    const double busy_cpus = forecast_.running_cpus() + offers(kHost).size();
    cpu_pressure_ = std::pow(busy_cpus / std::max(platform_.cpus, 1), 2);
    const double horizon_s = std::max({path_s_, ranking_->work_s(), 1e-12});
    const double link_s = forecast_.shared_link_s_per_task() * ranking_->tasks_per_node();
    link_pressure_ = std::pow(std::min(link_s / horizon_s, 1.0), 4);
    link_weight_ = std::lerp(kLinkWeight, kFullLinkWeight, link_pressure_);
    path_share_ = std::max(path_s_ / horizon_s, 1e-9);
    work_share_ = ranking_->work_s() / horizon_s;
    priced_ = {};
}

void AutoMixed::price(const Task& task) {
    const Profile* profile = task.profile ? &task.profile->resolved() : nullptr;
    if (priced_.profile == profile && priced_.places == task.places) return;
    priced_ = {profile, task.places};
    platform_.for_each_duration(task, [&](int place, double seconds) {
        Prospect& here = prospects_[place];
        here.seconds = seconds + platform_.places[place].launch_s;
        here.energy_s = profile ? ranking_->energy_s(*profile, place) : 0;
        here.work_s = ranking_->price(place) * here.seconds + here.energy_s;
        priced_.least_s = std::min(priced_.least_s, here.seconds);
        priced_.least_work_s = std::min(priced_.least_work_s, here.work_s);
    });
}

// When the task's successors would start if all tasks ran in the order of their ranks. While work
// outweighs the critical path, that path has the difference to spare, and the other ready tasks
// keep the workers busy for a while longer.
double AutoMixed::due_in_s(const Task& task) {
    const double after_s = std::max(task.rank - priced_.least_s, 0.0);
    return std::max(ranking_->work_above(after_s), (path_s_ - after_s) / path_share_) +
           kReadyWorkWeight * ready_s_ * (1 - path_share_);
}

// What a CPU writes instead of a device will probably have to go back to one.
double AutoMixed::return_trip_s(const Task& task) const {
    double seconds = 0;
    for (const Group* group : task.groups) {
        if (!writes(group->mode) || group->region->users == 1) continue;
        seconds += platform_.places[1].upload.seconds(group->region->bytes);
    }
    return seconds;
}

// A task is late only if it could have ended sooner.
int AutoMixed::cheapest_place(Places places, double due_s) {
    double first_end_s = kNever;
    for_each_place(
        places, [&](int place) { first_end_s = std::min(first_end_s, prospects_[place].end_s); });
    int best = std::countr_zero(places);
    for_each_place(places, [&](int place) {
        Prospect& here = prospects_[place];
        here.late_s = kLatenessWeight * path_share_ *
                      std::max(here.end_s - std::max(due_s, first_end_s), 0.0);
        if (here.total_s() < prospects_[best].total_s()) best = place;
    });
    return best;
}

// No one task would pay for moving its data to a faster place, but all its users together may.
int AutoMixed::best_place(Places places, double due_s) {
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

void AutoMixed::foresee(const Task& task, int place, double now) {
    Prospect& here = prospects_[place];
    const Forecast::Fetch fetch = forecast_.fetch(task, place, now);
    here.blocked = fetch.blocked;
    here.fetch_s = fetch.seconds;
    here.return_s = place == kHost && here.seconds > priced_.least_s ? return_trip_s(task) : 0;
    here.shared_fetch_s = fetch.shared_s;
    here.link_s = link_weight_ * (fetch.seconds + fetch.shared_s + here.return_s);
    here.wait_s = std::max(forecast_.data_at(fetch, place, now) - free_at_[place], 0.0);
    // A copy that later tasks will use too is not this one's delay alone.
    const double for_others_s = std::min(here.wait_s, fetch.seconds - fetch.shared_s);
    here.end_s = free_at_[place] - now + here.wait_s - kSharedDelay * for_others_s + here.seconds;
}

// Returns whether the CPUs would take the task, or might have.
bool AutoMixed::consider(Lane& lane, size_t index, Places open, double now, Choice& best) {
    Task& task = *lane.tasks[index];
    if (task.priority < best.priority || best.trial) return true;
    if (const Places trials = trial_places(task, open)) {
        best = {&lane, index, std::countr_zero(trials), task.priority, -kNever, true};
        return true;
    }

    price(task);
    const double slack_s = std::max(ranking_->work_above(task.rank), path_s_ - task.rank);
    const bool is_critical = path_s_ - task.rank < kCriticalWithin * priced_.least_s;
    const double bonus_s = is_critical ? kCriticalWeight * priced_.least_s * path_share_ : 0;
    const double least_score = (open & place_bit(kHost) ? 0 : kSlackWeight * slack_s) - bonus_s;
    if (task.priority == best.priority && least_score >= best.score) return true;

    // Most candidates lose on their own transfers, whatever the other places would offer.
    bool may_win = task.priority > best.priority || (open & place_bit(kHost));
    for_each_place(task.places & open, [&](int place) {
        foresee(task, place, now);
        const Prospect& here = prospects_[place];
        may_win |= least_score + kLocalityWeight * 2 * link_weight_ * here.shared_fetch_s +
                       kStallWeight * ranking_->price(place) * here.wait_s <
                   best.score;
    });
    if (!may_win) return true;
    for_each_place(task.places & ~open, [&](int place) { foresee(task, place, now); });

    const Prospect& cheapest = prospects_[best_place(task.places, due_in_s(task))];
    const double least_total_s = cheapest.total_s();

    bool suits_cpus = false;
    for_each_place(task.places & open, [&](int place) {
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
                       kStallWeight * ranking_->price(place) * here.wait_s;
        if (place != kHost) score += kSlackWeight * slack_s;
        if (regret_s <= 0) score -= bonus_s;
        if (task.priority > best.priority || score < best.score) {
            best = {&lane, index, place, task.priority, score};
        }
    });
    return suits_cpus;
}

void AutoMixed::consider_lane(Lane& lane, Places open, double now, Choice& best) {
    open &= lane.places & ~(now < lane.cpus_ask_at ? place_bit(kHost) : 0);
    if (!open) return;
    const bool for_cpus = open & place_bit(kHost);
    const bool is_home_busy = lane.home != kHost && !(open & place_bit(lane.home));
    const size_t size = lane.tasks.size();
    const bool is_short = platform_.seconds(*lane.tasks.back(), kHost) < worth_a_plan_s();
    const size_t top =
        std::min(size, is_home_busy || is_short ? kFewCandidates : kCandidatesFromTop);
    const size_t bottom =
        for_cpus ? std::min(size - top, is_short ? kFewCandidates : kCandidatesFromBottom) : 0;
    double loss_s = for_cpus ? kNever : 0;
    for (size_t i = 0; i < top + bottom; ++i) {
        const bool suits_cpus = consider(lane, i < top ? size - 1 - i : i - top, open, now, best);
        loss_s = std::min(loss_s, suits_cpus ? 0 : prospects_[kHost].seconds - priced_.least_s);
    }
    if (for_cpus) lane.cpus_ask_at = now + kPauseOfCpus * loss_s;
}

bool AutoMixed::offer_one(Places open, double now) {
    if (ends_until_plan_) return false;
    if ((kept_ && plan(open, now)) || steal_from_cpus(open & ~place_bit(kHost), now)) return true;
    if (worth_a_plan_s()) ends_until_plan_ = forecast_.running_cpus() / 2;
    return false;
}

bool AutoMixed::plan(Places open, double now) {
    sort_if_stale();
    survey(now);
    Choice best;
    for (Lane& lane : lanes_) consider_lane(lane, open, now, best);
    if (!best.lane) return false;
    Task& task = *best.lane->tasks[best.index];
    ranking_->note_start(task);
    if (best.trial) reserve_trial(task, best.place);
    offer(task, best.place);
    if (best.place == kHost && worth_a_plan_s())
        best.index = release_neighbours(*best.lane, best.index);
    remove(*best.lane, best.index);
    return true;
}

// The data that a task brings to the host is often all that its neighbours in the lane lacked to
// need no plan. Returns where that task is afterwards.
size_t AutoMixed::release_neighbours(Lane& lane, size_t index) {
    size_t begin = index, end = index + 1;
    while (begin && keep_if_short(*lane.tasks[begin - 1], kNoWorker)) --begin;
    while (end < lane.tasks.size() && keep_if_short(*lane.tasks[end], kNoWorker)) ++end;
    lane.tasks[begin] = lane.tasks[index];
    lane.tasks.erase(lane.tasks.begin() + begin + 1, lane.tasks.begin() + end);
    kept_ -= end - begin - 1;
    return begin;
}

// Devices with nothing else to do get a plan for the CPUs' next few tasks, and leave them the rest.
bool AutoMixed::steal_from_cpus(Places open, double now) {
    has_stealable_ &= cpus_.size() > 0;
    if (!open || !has_stealable_) return false;
    SmallVector<Task*, kFewCandidates> stolen;
    for (Task* task; stolen.size() < kFewCandidates && (task = cpus_.steal());)
        stolen.push_back(task);
    auto is_candidate = [&](const Task* task) {
        return (task->places & open) && is_stealable(*task);
    };
    for (Task* task : stolen)
        is_candidate(task) ? add_to_lane(*task) : cpus_.push(*task, kNoWorker);
    const bool has_offered = std::ranges::any_of(stolen, is_candidate) && plan(open, now);
    for (Task* task : stolen) {
        for (Lane& lane : lanes_) {
            const auto found = std::ranges::find(lane.tasks, task);
            if (found == lane.tasks.end()) continue;
            cpus_.push(remove(lane, found - lane.tasks.begin()), kNoWorker);
            break;
        }
    }
    return has_offered;
}

Task& AutoMixed::remove(Lane& lane, size_t index) {
    Task& task = *lane.tasks[index];
    lane.tasks.erase(lane.tasks.begin() + index);
    std::erase_if(lanes_, [](const Lane& other) { return other.tasks.empty(); });
    --kept_;
    return task;
}

}  // namespace starloom
