#include "engine/engine.hpp"

#include <algorithm>

namespace starloom {
namespace {

void wait_for(Task& task, Group* group) {
    if (!group || (!group->waiting.empty() && group->waiting.back() == &task)) return;
    group->sealed = true;
    group->waiting.push_back(&task);
    ++task.unmet;
}

bool can_join(const Group* group, const Access& access) {
    return group && !group->sealed && group->mode == access.mode &&
           group->reduction == access.reduction && access.mode != Mode::Out &&
           access.mode != Mode::InOut;
}

bool is_native(const Task& task) { return !task.interpreted && (task.places & place_bit(kHost)); }

bool occupies_worker(const Task& task) {
    return task.worker != kNoWorker && task.state() != Task::State::Deferred;
}

}  // namespace

void Engine::add(Task& task) {
    unfinished_.wait_until_unpinned();
    if (platform_.is_crowded() && task.profile && task.profile->published.empty())
        platform_.publish(*task.profile);
    task.sequence = next_sequence_++;
    ++platform_.submissions;
    unfinished_.add(task);
}

void Engine::submit(Task& task, std::span<const Access> accesses, std::span<Task* const> after,
                    const void* after_readers_of, const RegionTable::Found* found) {
    add(task);
    for (Task* earlier : after) {
        if (earlier->state() == Task::State::Finished) continue;
        earlier->successors.push_back(&task);
        ++task.unmet;
    }
    if (after_readers_of) {
        Region* region = regions_.find(Layout::identity(after_readers_of));
        if (region) wait_for(task, region->reads);
    }

    // All waiting comes before any joining, or a task with overlapping arguments would wait for
    // itself.
    SmallVector<Region*, 8> regions;
    for (const Access& access : accesses) {
        Region* known = found ? regions_.still_there(*found, regions.size()) : nullptr;
        Region& region = regions_.use(access.layout, writes(access.mode), known);
        regions.push_back(&region);
        wait_for_conflicts(task, region, access);
    }
    for (size_t i = 0; i < accesses.size(); ++i) join_group(task, *regions[i], accesses[i]);

    task.weight = 1 + task.unmet / kEdgesPerWeight;
    backlog_.note_submission(task);
    if (task.unmet == 0) make_ready(task, kNoWorker);
}

void Engine::start_at_once(Task& task, int worker) {
    add(task);
    task.weight = task.threads = 1;
    task.past_policy = true;
    backlog_.note_submission(task);
    if (on_ready) on_ready(task);
    begin(task, worker);
}

void Engine::add_accesses(Task& started, std::span<const Access> accesses) {
    unfinished_.wait_until_unpinned();
    for (const Access& access : accesses)
        join_group(started, regions_.use(access.layout, writes(access.mode)), access);
    if (started.commutes) claim_commuted_regions(started);
}

bool Engine::conflict(const Task& task, std::span<const Access> accesses) {
    for (const Group* group : task.groups) {
        for (const Access& access : accesses) {
            if ((writes(group->mode) || writes(access.mode)) &&
                overlap(*group->region->layout, access.layout))
                return true;
        }
    }
    return false;
}

void Engine::wait_for_conflicts(Task& task, Region& region, const Access& access) {
    const bool writing = writes(access.mode);
    wait_for(task, can_join(region.writes, access) ? region.earlier_writes : region.writes);
    if (writing) wait_for(task, region.reads);
    for (const Region::Link& link : region.links) {
        wait_for(task, link.other->writes);
        if (writing) wait_for(task, link.other->reads);
    }
}

// Replacing a group loses no order. A writing group is replaced by one that waits for it. A sealed
// group of readers has a writer waiting for it, and the new reader waits for that writer.
void Engine::join_group(Task& task, Region& region, const Access& access) {
    Group*& group = writes(access.mode) ? region.writes : region.reads;
    if (!can_join(group, access)) {
        if (writes(access.mode)) region.earlier_writes = group;
        group = groups_.make();
        group->region = &region;
        group->reduction = access.reduction;
        group->mode = access.mode;
    }
    ++group->unfinished;
    ++group->contributing;
    task.groups.push_back(group);
    task.commutes |= access.mode == Mode::Commute;
    region.last_task = task.sequence;
    backlog_.set_last_user(region, task.sequence);
}

void Engine::satisfy(Task& task, int worker) {
    if (--task.unmet == 0) make_ready(task, worker);
}

void Engine::make_ready(Task& task, int worker) {
    if (task.commutes && !claim_commuted_regions(task)) return;
    if (task.on_host) {
        for (Group* group : task.groups) {
            Region::Copies& copies = group->region->copies;
            copies.places = place_bit(kHost) | (writes(group->mode) ? 0 : Places(copies.places));
            if (!writes(group->mode)) continue;
            for (const Region::Link& link : group->region->links) link.other->copies.era = 0;
        }
        start(task);
        granted_.push_back(&task);
        return;
    }
    if (on_ready) on_ready(task);
    if (worker != kNoWorker && is_native(task) && followers_.empty()) {
        for (const Group* group : task.groups) prefetch(group, sizeof(Group));
    }
    enqueue(task, worker);
}

void Engine::enqueue(Task& task, int worker) {
    unfinished_.wait_until_unpinned(task);
    task.move_to(Task::State::Ready);
    if (task.urgent) return urgent_.push_back(&task);
    if (serial_.accepts(task)) return serial_.push(task);
    highest_queued_ = queued_++ ? std::max(highest_queued_, task.priority) : task.priority;
    queued_native_ += is_native(task);
    policy_.push(task, worker);
}

Task* Engine::dequeue(int worker) {
    for (;;) {
        const bool has_serial = serial_.available() && place_of(worker) == kHost;
        Task* task =
            queued_ && !(has_serial && serial_goes_first()) ? policy_.pop(worker) : nullptr;
        if (!task) {
            if (!has_serial) return nullptr;
            task = &serial_.pop();
            task->past_policy = true;
            return task;
        }
        --queued_;
        queued_native_ -= is_native(*task);
        task->past_policy = false;
        if (!serial_.accepts(*task)) return task;
        serial_.push(*task);  // it has become serial since it was queued
    }
}

// A held task goes back to the policy when the worker has nothing else, or only what comes later.
Task* Engine::dequeue_past_backlog(int worker) {
    backlog_.review_turns(unfinished_);
    for (;;) {
        Task* task = dequeue(worker);
        if (task && backlog_.hold_back(*task)) continue;
        Task* held = backlog_.release(place_bit(place_of(worker)), task ? task->turn : UINT64_MAX);
        if (held) enqueue(*held, worker);
        if (task) return task;
        if (held) continue;
        if (under_way_ || anything_ready() || !backlog_.restore_program_order(unfinished_)) {
            return nullptr;
        }
    }
}

bool Engine::demand(Task& task) {
    if (task.has_started() || !backlog_.exempt(task)) return false;
    enqueue(task, kNoWorker);
    return true;
}

// All or none, so that two tasks never hold one each of the regions that both need.
bool Engine::claim_commuted_regions(Task& task) {
    for (Group* group : task.groups) {
        Region& region = *group->region;
        if (group->mode != Mode::Commute || !region.commuter) continue;
        if (!region.waiting_commuters) region.waiting_commuters = std::make_unique<ReadyQueue>();
        region.waiting_commuters->push(task);
        return false;
    }
    for (Group* group : task.groups) {
        if (group->mode == Mode::Commute) group->region->commuter = &task;
    }
    return true;
}

void Engine::release_commuted_regions(Task& task, int worker) {
    for (Group* group : task.groups) {
        if (group->region->commuter == &task) group->region->commuter = nullptr;
    }
    for (Group* group : task.groups) {
        Region& region = *group->region;
        while (!region.commuter && region.waiting_commuters && !region.waiting_commuters->empty()) {
            make_ready(region.waiting_commuters->pop(), worker);
        }
    }
}

Task* Engine::take_urgent() {
    if (urgent_.empty()) return nullptr;
    Task* task = urgent_.front();
    urgent_.pop_front();
    start(*task);
    return task;
}

Task* Engine::take(int worker) {
    locate(worker);
    if (!urgent_.empty() && place_of(worker) == kHost) return take_urgent();
    if (!has_core(worker)) return nullptr;
    Task* task = backlog_.is_active() ? dequeue_past_backlog(worker) : dequeue(worker);
    return task ? &begin(*task, worker) : nullptr;
}

Task& Engine::begin(Task& task, int worker) {
    start(task);
    followers_.empty() ? prefetch_after(task) : note_followers(task, worker);
    task.worker = worker;
    ++under_way_;
    backlog_.note_start(task);
    if (task.profile) choose_option(task, task.profile->resolved());
    task.past_policy ? serial_.occupy(task) : policy_.started(task, worker);
    if (place_of(worker) == kHost) cores(worker).start(task, rivals_of(task));
    return task;
}

// Tiny tasks that need the interpreter run on one worker, mostly in program order. Others are
// shared out, and only their successors are likely to stay.
void Engine::prefetch_after(const Task& task) const {
    constexpr size_t kHintBytes = 128;
    if (is_native(task)) {
        for (const Group* group : task.groups) prefetch(group, sizeof(Group));
        for (const Group* group : task.groups) {
            if (group->unfinished != 1 || group->waiting.empty()) continue;
            prefetch(group->waiting[group->waiting.size() - 1], platform_.task_bytes);
        }
        return;
    }
    if (const Task* next = unfinished_.guess(task.sequence + 2)) {
        for (const Group* group : next->groups) prefetch(group, sizeof(Group));
        if (next->prefetch_hint) prefetch(next->prefetch_hint, kHintBytes);
    }
    if (const Task* later = unfinished_.guess(task.sequence + 3))
        prefetch(later, platform_.task_bytes);
}

void Engine::note_followers(const Task& task, int worker) {
    Followers& followers = followers_[worker];
    followers.count = 0;
    for (const Group* group : task.groups) {
        for (const Task* next : group->waiting) {
            if (followers.count == std::ssize(followers.tasks)) return;
            followers.tasks[followers.count++] = next;
        }
    }
}

// It reads only what is constant from a task's submission until it finishes.
void Engine::prefetch_to_finish(const Task& task) const {
    const Followers& followers = followers_[task.worker];
    const std::span next_tasks(followers.tasks, followers.count);
    prefetch(&task, sizeof(Task));
    for (const Task* next : next_tasks) prefetch(next, sizeof(Task));
    for (const Group* group : task.groups) prefetch(group, sizeof(Group));
    for (const Task* next : next_tasks) {
        for (const Group* group : next->groups) __builtin_prefetch(group);
    }
    for (const Group* group : task.groups) prefetch(group->region, 96);
    for (const Task* next : next_tasks) {
        for (const Group* group : next->groups) __builtin_prefetch(&group->region->last_worker);
    }
}

void Engine::prefetch_shared_state() const {
    prefetch(&under_way_, 1), prefetch(&queued_native_, 1), prefetch(&groups_, 1);
    prefetch(&backlog_, 1), prefetch(cores_.data(), sizeof(CoreBudget) / 2);
}

void Engine::reprofile(Task& task, Profile& actual) {
    platform_.publish(actual);
    task.profile->likely.store(&actual, std::memory_order_release);
    if (task.option) task.option->withdraw();
    choose_option(task, actual);
}

void Engine::choose_option(Task& task, Profile& profile) {
    task.chosen_from = &profile;
    task.option = profile.choose(platform_.places[place_of(task.worker)].hardware);
    task.is_trial = task.option && task.option->trial == Option::Trial::Running;
}

void Engine::record_cost(Task& task) {
    constexpr int kSamplesPerQuote = 16;
    if (!task.option) return;
    const bool has_jumped =
        task.chosen_from->record(*task.option, task.failed ? kUnknown : task.seconds, task.failed);
    platform_.cost_jumps += has_jumped;
    if (has_jumped || task.is_trial || task.option->samples % kSamplesPerQuote == 0)
        platform_.publish(*task.chosen_from);
}

// Conflicting accesses run in program order, so the damage that a task finds when it starts is
// what the sequential program would have left there, whatever the timing.
void Engine::start(Task& task) {
    unfinished_.wait_until_unpinned(task);
    task.move_to(Task::State::Running);
    if (damage_.empty()) return;
    for (Group* group : task.groups) {
        if (!task.fault && reads(group->mode)) task.fault = damage_.find(*group->region->layout);
    }
}

void Engine::record_damage(const Task& task, const Fault& fault) {
    for (Group* group : task.groups) {
        if (fault && writes(group->mode)) {
            damage_.mark(*group->region->layout, fault);
        } else if (group->mode == Mode::Out) {
            damage_.repair(*group->region->layout);
        }
    }
}

void Engine::finish(Task& task, int worker, const Outcome& outcome) {
    unfinished_.wait_until_unpinned(task);
    backlog_.note_stop(task);
    if (!outcome.in_flight) record_cost(task);
    if (occupies_worker(task)) free_worker(task, outcome.in_flight);
    if (outcome.retry_at) {
        --under_way_;
        task.places = outcome.retry_at;
        return enqueue(task, worker);
    }
    if (outcome.fault || (!damage_.empty() && !outcome.untouched))
        record_damage(task, outcome.fault);
    if (outcome.result_bytes >= MemoryAllowance::kSmallestCounted) {
        Region* region = regions_.find(Layout::identity(outcome.result));
        backlog_.add_result(*task.kind, region && region->users ? region : nullptr,
                            outcome.result_bytes);
    }
    for (Group* group : task.groups) {
        if (writes(group->mode)) group->region->last_worker = platform_.within_node(worker);
    }
    if (task.commutes) release_commuted_regions(task, worker);
    for (Group* group : task.groups) leave_group(*group, worker);
    task.groups.clear();
    if (!outcome.in_flight) return end(task, worker);
    if (task.state() == Task::State::CompletedEarly) return complete(task);
    task.move_to(Task::State::InFlight);
}

void Engine::free_worker(Task& task, bool in_flight) {
    if (task.cores) cores(task.worker).stop(task);
    task.past_policy ? serial_.vacate(task) : policy_.finished(task, task.worker, in_flight);
}

void Engine::defer(Task& task) {
    unfinished_.wait_until_unpinned(task);
    if (task.worker != kNoWorker) free_worker(task, false);
    under_way_ -= task.worker != kNoWorker;
    backlog_.note_stop(task);
    task.move_to(Task::State::Deferred);
}

void Engine::complete(Task& task) {
    unfinished_.wait_until_unpinned(task);
    record_cost(task);
    policy_.completed(task, task.worker);
    end(task, kNoWorker);
}

void Engine::end(Task& task, int worker) {
    under_way_ -= occupies_worker(task);
    task.move_to(Task::State::Finished);
    unfinished_.remove(task);
    backlog_.note_end(task);
    for (Task* successor : task.successors) satisfy(*successor, worker);
}

void Engine::leave_group(Group& group, int worker) {
    Region& region = *group.region;
    if (--region.users == 0 && region.result_bytes) backlog_.remove_result(region);
    if (--group.unfinished) return;
    for (Group** latest : {&region.reads, &region.writes, &region.earlier_writes}) {
        if (*latest == &group) *latest = nullptr;
    }
    for (Task* waiting : group.waiting) satisfy(*waiting, worker);
    groups_.recycle(&group);
}

bool Engine::leave_reduction(Group& group) {
    if (--group.contributing) return false;
    return group.sealed = true;
}

void Engine::clear_faults() { damage_.clear(); }

void Engine::keep_program_order() {
    std::vector<Task*> waiting;
    unfinished_.for_each([&](Task& task) {
        if (task.unmet && !task.urgent) waiting.push_back(&task);
    });
    run_in_order(waiting, std::exchange(ordered_until_, next_sequence_));
}

void Engine::run_in_order(std::vector<Task*>& waiting, uint64_t from) {
    std::ranges::sort(waiting, {}, &Task::sequence);
    for (size_t i = 1; i < waiting.size(); ++i) {
        if (waiting[i]->sequence < from) continue;
        waiting[i - 1]->successors.push_back(waiting[i]);
        ++waiting[i]->unmet;
    }
}

bool Engine::is_unsettled(const void* identity) {
    const Layout layout = Layout::identity(identity);
    Region* region = regions_.find(layout);
    return (region && region->writes) || (!damage_.empty() && damage_.find(layout));
}

bool Engine::is_in_use(const void* identity) {
    const Layout layout = Layout::identity(identity);
    Region* region = regions_.find(layout);
    return (region && !region->idle()) || (!damage_.empty() && damage_.find(layout));
}

bool Engine::is_needed(const Layout& layout) {
    Region* region = regions_.find(layout);
    return region && region->users;
}

void Engine::note_evicted(const Layout& layout, int place) {
    if (Region* region = regions_.find(layout)) region->copies.evict_from(place);
}

void Engine::for_each_blocked(const Task& task, const std::function<void(Task&)>& visit) {
    for (Task* successor : task.successors) visit(*successor);
    for (const Group* group : task.groups) {
        for (Task* waiting : group->waiting) visit(*waiting);
        const Region& region = *group->region;
        if (region.commuter == &task && region.waiting_commuters) {
            region.waiting_commuters->for_each(visit);
        }
    }
}

}  // namespace starloom
