#include "sched/auto_mixed.hpp"

#include "engine/launches.hpp"

namespace starloom {
namespace {

constexpr double kShortQueueS = 2e-3;
// Several times what a plan takes.
constexpr double kTimeForPlanS = 20e-6;
constexpr size_t kStolenAtOnce = 4;

}  // namespace

void AutoMixed::Kept::clear() {
    count = places = has_choice = false;
    std::ranges::fill(top_priority, std::numeric_limits<int64_t>::min());
}

void AutoMixed::Kept::add(const Task& task, size_t alike) {
    count += alike;
    places |= task.places;
    if (!std::has_single_bit(task.places)) {
        has_choice = true;
        return;
    }
    int64_t& top = top_priority[std::countr_zero(task.places)];
    top = std::max(top, task.priority);
}

AutoMixed::AutoMixed(const Platform& platform, int node, std::shared_ptr<Ranking> ranking,
                     std::shared_ptr<RankSweep> sweep)
    : OfferingPolicy(platform, node),
      ranking_(std::move(ranking)),
      sweep_(sweep),
      cpus_(platform, sweep),
      short_launches_(platform.places.size()),
      short_count_(platform.places.size()),
      situation_{forecast_},
      planner_(platform, *ranking_, situation_) {
    kept_.top_priority.resize(platform.places.size());
    kept_.clear();
}

// If each busy CPU needed plans more often than this, the CPUs would queue for them.
double AutoMixed::worth_a_plan_s() const {
    const size_t wanted = forecast_.running_cpus() + cpus_.size() + kept_.count;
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

void AutoMixed::push_to_cpus(Task& task, int worker) {
    lowest_short_priority_ = std::min(lowest_short_priority_, task.priority);
    if (is_stealable(task)) stealable_for_ |= task.places & ~place_bit(kHost);
    cpus_.push(task, worker);
}

bool AutoMixed::keep_if_short(Task& task, int worker) {
    if (task.places & place_bit(kHost)) {
        if (!is_short_on_cpus(task) || (task.places != place_bit(kHost) && !suits_host(task)))
            return false;
        return push_to_cpus(task, worker), true;
    }
    const int place = std::countr_zero(task.places);
    if (!std::has_single_bit(task.places) || platform_.seconds(task, place) >= kShortLaunchS)
        return false;
    lowest_short_priority_ = std::min(lowest_short_priority_, task.priority);
    short_launches_[place].push(task);
    ++short_count_[place];
    return true;
}

void AutoMixed::await_plan(Task& task) {
    arrivals_.push_back(&task);
    newest_arrival_ = std::max(newest_arrival_, task.sequence);
    kept_.add(task);
}

void AutoMixed::push(Task& task, int worker) {
    if (!plans() && task.places == place_bit(kHost)) return push_to_cpus(task, worker);
    if (!plans()) cpus_.stop_ranking();
    if (!keep_if_short(task, worker)) {
        await_plan(task);
        ends_until_plan_ = 0;
    } else if (!stealable_for_) {
        return;
    }
    changed();
}

Task* AutoMixed::pop(int worker) {
    const int place = platform_.place_of(worker);
    if (OfferingPolicy::available(place) || !short_tasks(place)) return OfferingPolicy::pop(worker);
    if (kept_for()) changed();
    if (place == kHost) return cpus_.pop(worker);
    --short_count_[place];
    return &short_launches_[place].pop();
}

size_t AutoMixed::available(int place) {
    const size_t offered = OfferingPolicy::available(place);  // which may change the rest
    return offered + short_tasks(place);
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

bool AutoMixed::outranks_short_tasks(int place) {
    const int64_t priority = kept_.top_priority[place];
    return short_tasks(place) && priority > lowest_short_priority_ &&
           priority > (place == kHost ? cpus_.top_priority(kNoWorker)
                                      : short_launches_[place].top().priority);
}

// One task behind the running one hides the next transfer and launch. More would only delay what
// becomes urgent later, unless they are short, have nowhere else to go, or keep a full link busy.
bool AutoMixed::has_room(int place) {
    if (outranks_short_tasks(place)) return true;
    if (place == kHost) return busy_cpus() + cpus_.size() < static_cast<size_t>(platform_.cpus);
    const size_t launches = forecast_.in_flight(place);
    const double queued_s = forecast_.queued_s(place);
    if (launches < 2 || queued_s < std::min(kShortQueueS, kShortLaunchS * (launches - 1)))
        return true;
    return launches < 4 && (is_link_full_ || !kept_.has_choice);
}

bool AutoMixed::offer_one(Places open, Unlocker& unlocked) {
    // This comes first, so that what happens during the plan counts.
    if (worth_a_plan_s()) ends_until_plan_ = forecast_.running_cpus() / 2;
    const bool has_offered = ((open & kept_.places) && offer_planned(open, unlocked)) ||
                             steal_from_cpus(open & ~place_bit(kHost), unlocked);
    if (has_offered) ends_until_plan_ = 0;
    return has_offered;
}

void AutoMixed::describe(Places open) {
    const double now = situation_.now = platform_.now();
    situation_.outlook = forecast_;
    situation_.open = open;
    situation_.busy_cpus = busy_cpus();
    situation_.shared_link_s_per_task = forecast_.shared_link_s_per_task();
    situation_.worth_a_plan_s = worth_a_plan_s();

    std::vector<double>& free_at = situation_.free_at;
    free_at.assign(platform_.places.size(), kNever);
    // Among many CPUs that run short tasks, one is always about to be free.
    const bool cpu_is_free =
        forecast_.running_cpus() < platform_.cpus || has_crowd_of_short_tasks();
    if (cpu_is_free) free_at[kHost] = now;
    for (int worker = cpu_is_free ? platform_.cpus : 0; worker < platform_.node_workers();
         ++worker) {
        double& first = free_at[platform_.place_of(worker)];
        first = std::min(first, forecast_.free_at(worker, now));
    }
    situation_.offered_path_s = 0;
    for (int place = 0; place <= platform_.devices(); ++place) {
        const size_t idle = place == kHost ? platform_.cpus - forecast_.running_cpus() : 1;
        for (Task* task : offers(place)) {
            situation_.offered_path_s = std::max<double>(situation_.offered_path_s, task->rank);
            if (offers(place).size() >= idle)
                free_at[place] += platform_.seconds(*task, place) / platform_.workers_at(place);
        }
    }
}

bool AutoMixed::offer_planned(Places open, Unlocker& unlocked) {
    admitted_.clear();
    admitted_.swap(arrivals_);
    ranking_->refresh(newest_arrival_, has_crowd_of_short_tasks(), unlocked);
    describe(open);
    MixedPlanner::Choice choice;
    unlocked([&] { choice = planner_.choose(admitted_); });
    is_link_full_ = planner_.is_link_full();
    const bool has_offered = choice.lane && accept(choice);
    for (Profile* profile : planner_.consulted()) platform_.publish(*profile);
    recount();
    return has_offered;
}

// The choice may have been overtaken while it was made.
bool AutoMixed::accept(const MixedPlanner::Choice& choice) {
    const std::vector<Task*>& tasks = choice.lane->tasks;
    Task& task = *tasks[choice.index];
    if (!has_free_worker(choice.place) ||
        (choice.trial && !trial_places(task, place_bit(choice.place)))) {
        ends_until_plan_ = 0;
        return changed(), false;
    }
    ranking_->note_start(task);
    if (choice.trial) reserve_trial(task, choice.place);
    offer(task, choice.place);
    // The data that a task brings to the host is often all that its neighbours in the lane lacked
    // to need no plan.
    size_t begin = choice.index, end = begin + 1;
    if (choice.place == kHost && worth_a_plan_s()) {
        while (begin && keep_if_short(*tasks[begin - 1], kNoWorker)) --begin;
        while (end < tasks.size() && keep_if_short(*tasks[end], kNoWorker)) ++end;
    }
    planner_.remove(*choice.lane, begin, end);
    return true;
}

// Devices with nothing else to do get a plan for the CPUs' next few tasks, and leave them the rest.
bool AutoMixed::steal_from_cpus(Places open, Unlocker& unlocked) {
    if (!cpus_.size()) stealable_for_ = 0;
    if (!(open & stealable_for_)) return false;
    SmallVector<Task*, kStolenAtOnce> stolen, candidates;
    for (Task* task; stolen.size() < kStolenAtOnce && (task = cpus_.steal());)
        stolen.push_back(task);
    for (Task* task : stolen) {
        if ((task->places & open) && is_stealable(*task)) {
            candidates.push_back(task);
            await_plan(*task);
        } else {
            push_to_cpus(*task, kNoWorker);
        }
    }
    if (candidates.empty()) return false;
    const bool has_offered = offer_planned(open, unlocked);
    for (Task* task : candidates) {
        if (planner_.remove(*task)) push_to_cpus(*task, kNoWorker);
    }
    recount();
    return has_offered;
}

void AutoMixed::recount() {
    kept_.clear();
    for (const auto& lane : planner_.lanes()) kept_.add(*lane.tasks.back(), lane.tasks.size());
    for (const Task* task : arrivals_) kept_.add(*task);
}

}  // namespace starloom
