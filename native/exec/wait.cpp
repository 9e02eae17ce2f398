#include "exec/wait.hpp"

#include <algorithm>
#include <unordered_set>

namespace starloom {

Wait::Wait(Executor& executor, For what, Task* target, uint64_t weight)
    : executor_(executor), what_(what), target_(target) {
    auto guard = executor.lock();
    executor.complete_graph();
    if (what == For::Room) {
        limit_ = weight;
    } else if (what == For::Collection) {
        limit_ = executor.collections_started_ + 1;
        executor.collection_requested_ = true;
        executor.collector_wakeup_.notify_one();
    } else {
        limit_ = executor.engine_.next_sequence();
        remaining_ = executor.pending_;
    }
    executor.waits_.push_back(this);
    executor.end_batch();
    if (executor.engine_.cores().has_claims()) executor.cores_wakeup_.notify_all();
    for (size_t i = 0; executor.host_ && i < executor.workers_.size(); ++i) {
        if (executor.workers_[i].id != thread_ || !executor.workers_[i].running) continue;
        executor.engine_.policy().stalled(i);
        executor.engine_.serial().vacate(*executor.workers_[i].running);
        executor.engine_.cores().set_aside(*executor.workers_[i].running);
        executor.wake_workers();
    }
    if (what == For::Finish && executor.engine_.demand(*target)) executor.wake_workers();
    bool settled = target && (target->state() == Task::State::Finished || target->cancelled);
    update(settled ? target : nullptr);
}

Wait::~Wait() {
    auto guard = executor_.lock();
    std::erase(executor_.waits_, this);
}

void Wait::update(const Task* settled) {
    if (done_) return;
    switch (what_) {
        case For::Finish:
            done_ = settled == target_;
            break;
        case For::Grant:
            done_ = target_->state() != Task::State::Waiting;
            break;
        case For::Drain:
            done_ = remaining_ == 0;
            break;
        case For::Quiet:
            done_ = remaining_ == 0 || (!executor_.running_ && !executor_.engine_.anything_ready());
            break;
        case For::Room:
            done_ = executor_.pending_weight_ <= limit_;
            break;
        case For::Batch:
            done_ = !executor_.engine_.serial().size() && !executor_.engine_.serial().running();
            break;
        case For::Collection:
            done_ = executor_.collections_ended_ >= limit_ || executor_.stopping_;
            break;
    }
    if (done_) wakeup_.notify_one();
}

bool Wait::is_done() {
    auto guard = executor_.lock();
    return done_;
}

Wait::Status Wait::sleep(Seconds longest) {
    auto guard = executor_.lock();
    if (!done_ && can_never_end()) {
        gave_up_ = true;
        return Status::Deadlock;
    }
    return wakeup_.wait_for(guard, longest, [&] { return done_; }) ? Status::Done : Status::NotYet;
}

Seconds Wait::stalled_for() {
    auto guard = executor_.lock();
    return Clock::now() - std::max(began_, executor_.last_progress_);
}

bool Wait::needs(const Task& task) const {
    if (done_ || gave_up_) return false;
    if (what_ == For::Drain) return !task.on_host && task.sequence < limit_;
    return &task == target_ && !(what_ == For::Grant && task.state() != Task::State::Waiting);
}

// Follows what this thread keeps from finishing (its holds and its task), then what the threads
// that wait for any of that keep from finishing, and so on, looking for this wait's own target.
bool Wait::can_never_end() const {
    std::vector<const Task*> frontier;
    std::unordered_set<const Task*> stuck;
    auto add = [&](const Task& task) {
        if (stuck.insert(&task).second) frontier.push_back(&task);
    };
    auto add_kept_by = [&](std::thread::id thread) {
        for (const Hold* hold : executor_.holds_) {
            if (hold->owner == thread && hold->state() == Task::State::Running) add(*hold);
        }
        for (const auto& worker : executor_.workers_) {
            if (worker.id == thread && worker.running) add(*worker.running);
        }
    };

    add_kept_by(thread_);
    while (!frontier.empty()) {
        const Task& task = *frontier.back();
        frontier.pop_back();
        if (needs(task)) return true;
        for (const Wait* other : executor_.waits_) {
            if (other->needs(task)) add_kept_by(other->thread_);
        }
        Engine::for_each_blocked(task, add);
    }
    return occupies_last_worker();
}

// True if this is a worker, and the only tasks that could start need workers that are waiting.
bool Wait::occupies_last_worker() const {
    auto is_me = [&](const Executor::Worker& worker) { return worker.id == thread_; };
    if (std::ranges::none_of(executor_.workers_, is_me)) return false;
    size_t waiting = 0;
    for (const Executor::Worker& worker : executor_.workers_) {
        const bool waits = std::ranges::any_of(executor_.waits_, [&](const Wait* wait) {
            return wait->thread_ == worker.id && !wait->done_ && !wait->gave_up_;
        });
        const bool has_work = executor_.engine_.has_work_for(&worker - executor_.workers_.data()) ||
                              executor_.deciding_ || executor_.needs_decider() ||
                              executor_.awaits_plan();
        if (!waits && has_work) return false;
        waiting += waits && worker.running;
    }
    Engine& engine = executor_.engine_;
    return waiting == executor_.running_ &&
           (engine.anything_ready() || waiting == executor_.workers_.size());
}

}  // namespace starloom
