#include "exec/executor.hpp"

#include <algorithm>
#include <utility>

#include "engine/spinning_lock.hpp"
#include "exec/thread_heap.hpp"
#include "exec/wait.hpp"
#include "pool/host_pool.hpp"

namespace starloom {

Executor::Executor(Platform& platform, Policy& policy, Recorder* recorder)
    : recorder_(recorder),
      assigns_to_workers_(policy.assigns_to_workers()),
      plans_unlocked_(policy.plans_unlocked()),
      cpus_(platform.cpus),
      is_crowded_(platform.is_crowded()),
      spill_(HostPool::shared().spill()),
      workers_(platform.workers()),
      spreader_(platform.workers()),
      searching_(cpus_),
      engine_(platform, policy) {
    counts_.ran.resize(platform.places.size());
    for (size_t i = 0; i < workers_.size(); ++i) workers_[i].place = place_of(i);
    platform.missing_bytes = [](const Task& task) {
        return static_cast<const Work&>(task).pages->missing_bytes();
    };
    if (!platform.is_simulated) {
        platform.now = [this, start = Clock::now()] {
            return Seconds((just_read_ == Clock::time_point() ? Clock::now() : just_read_) - start)
                .count();
        };
        engine_.cores().on_change = [this, &platform](int fewest) {
            if (std::exchange(shared_threads_, fewest) != fewest)
                platform.set_shared_threads(fewest);
            cores_wakeup_.notify_all();
        };
        engine_.cores().on_recall = [&platform](const Task& task) {
            static_cast<const Work&>(task).is_recalled = true;
            platform.announce_recall();
        };
    }
    if (!recorder) return;
    engine_.on_ready = [this](Task& task) {
        static_cast<Work&>(task).ready_ns =
            std::max(event_ns_, static_cast<Work&>(task).submitted_ns);
    };
}

void Executor::start(Host& host) {
    host_ = &host;
    bystanders_.add_this_thread();
    const StartHere here;
    try {
        for (size_t i = 0; i < workers_.size(); ++i) {
            workers_[i].thread = std::thread([this, i, &here] {
                here.set_free();
                work(i);
                release_thread_heap();
            });
        }
        collector_ = std::thread([this, &here] { here.set_free(), collect(); });
        if (workers_.size() > 1 || counts_.ran.size() > 1 || engine_.serial().is_enabled())
            reviewer_ = std::thread([this, &here] { here.set_free(), review(); });
    } catch (...) {
        stop();
        throw;
    }
    Lock guard = lock();
    attached_wakeup_.wait(guard,
                          [&] { return attached_ > workers_.size() + reviewer_.joinable(); });
}

void Executor::stop() {
    {
        Lock guard = lock();
        stopping_ = true;
        for (Worker& worker : workers_) worker.wakeup.notify_one();
        collector_wakeup_.notify_one();
        reviewer_wakeup_.notify_one();
    }
    if (reviewer_.joinable()) reviewer_.join();
    for (Worker& worker : workers_) {
        if (worker.thread.joinable()) worker.thread.join();
    }
    if (collector_.joinable()) collector_.join();
    Lock guard = lock();
    notify_waits(nullptr);
}

Executor::Lock Executor::lock() { return lock_spinning(mutex_); }

// A submission has to wait for pinned tasks, but others need not wait with it.
Executor::Lock Executor::lock_to_submit() {
    for (;; engine_.unfinished().wait_until_unpinned()) {
        if (Lock guard = lock(); !is_crowded_ || !engine_.unfinished().is_pinned()) return guard;
    }
}

void Executor::announce_attached() {
    ++attached_;
    attached_wakeup_.notify_one();
}

uint64_t Executor::submit(Work& work, std::span<const Access> accesses,
                          std::span<Task* const> after, const void* after_readers_of,
                          std::span<const uint64_t> producers) {
    if (spill_.is_in_use() && host_ && work.touches_data && !work.urgent)
        claim_pages(work, accesses);
    if (recorder_) work.submitted_ns = nanoseconds(now());
    RegionTable::Found found;
    const bool looks_up = is_crowded_ && !work.runs_at_call;
    if (looks_up) engine_.look_up(accesses, found);
    Lock guard = lock_to_submit();
    if (work.counted && counts_.submitted++ == 0) {
        first_submission_ = recorder_ ? time_point(work.submitted_ns) : now();
    }
    event_ns_ = work.submitted_ns;
    complete_graph();
    if (work.runs_at_call && (work.runs_at_call = start_at_call(work, accesses))) {
        if (recorder_) complete_graph(), recorder_->submitted(work, producers);
        ++pending_;
        return pending_weight_ += work.weight;
    }
    engine_.submit(work, accesses, after, after_readers_of, looks_up ? &found : nullptr);
    if (recorder_) recorder_->submitted(work, producers);
    ++pending_;
    pending_for_stand_in_ += work.suits_stand_in;
    pending_weight_ += work.weight;
    if (work.joins_batch) engine_.serial().note_disturbance();
    const bool is_batched = work.joins_batch && engine_.serial().accepts(work);
    if (is_batched) add_to_batch(work);
    const uint64_t weight = pending_weight_;
    if (work.state() != Task::State::Waiting || engine_.backlog().holds_tasks() ||
        (is_batched && reviewer_idle_))
        wake_workers_and_unlock(guard);
    return weight;
}

Work* Executor::start_next(int index, Clock::time_point just_read) {
    just_read_ = just_read;
    auto* work = static_cast<Work*>(engine_.take(index));
    just_read_ = {};
    if (work) assign(*work, index, just_read);
    return work;
}

void Executor::assign(Work& work, int index, Clock::time_point just_read) {
    if (work.sequence < cancel_before_ && work.counted && work.is_cancellable)
        work.cancelled = true;
    searching_ -= index < cpus_;
    note_taken(work);
    workers_[index].running = &work;
    if (host_ && engine_.serial().applies_to(work)) note_body_starts(work, just_read);
}

void Executor::note_taken(Work& work) {
    ++running_;
    if (!recorder_) return;
    work.taken_ns = nanoseconds(now());
    if (work.option) work.predicted_s = work.option->predicted_s();
}

void Executor::record_pause(uint32_t thread, Recorder::Pause why, Clock::time_point start,
                            Clock::time_point end) {
    if (!recorder_) return;
    Lock guard = lock();
    recorder_->paused(thread, why, nanoseconds(start), nanoseconds(end));
}

bool Executor::apply_outcome(Work& work, int index, Outcome& outcome, Clock::time_point end) {
    if (index != kNoWorker) {
        workers_[index].running = nullptr;
        searching_ += index < cpus_;
        if (host_ && engine_.serial().applies_to(work)) note_body_ends(work, end);
    }
    event_ns_ = nanoseconds(end);
    if (outcome.deferred && work.state() == Task::State::Running) {
        engine_.defer(work);
        ++deferred_;
        return false;
    }
    if (outcome.deferred) outcome.fault = work.fault;
    engine_.finish(work, index, outcome);
    if (outcome.retry_at) {
        --running_;
        return false;
    }
    counts_.ran[place_of(index)] += work.counted && !work.cancelled && !work.skipped;
    if (work.state() == Task::State::InFlight) {
        notify_waits(nullptr);
        return false;
    }
    note_finished(work, end, outcome.in_flight);
    return true;
}

void Executor::complete_launches(std::vector<Work*>& launches) {
    const Clock::time_point end = Clock::now();
    Lock guard = lock();
    event_ns_ = nanoseconds(end);
    std::erase_if(launches, [&](Work* work) {
        if (work->state() == Task::State::InFlight) return false;
        engine_.unfinished().wait_until_unpinned(*work);
        work->move_to(Task::State::CompletedEarly);
        return true;
    });
    just_read_ = end;
    for (Work* work : launches) {
        engine_.complete(*work);
        note_finished(*work, end, true);
    }
    just_read_ = {};
    wake_workers();
}

bool Executor::complete_deferred(Work& work, Fault fault) {
    const Clock::time_point end = Clock::now();
    Lock guard = lock();
    engine_.unfinished().wait_until_unpinned(work);
    work.fault = std::move(fault);
    if (work.state() == Task::State::Running) work.move_to(Task::State::CompletedEarly);
    // It may also have finished, if its body raised after asking to be deferred.
    if (work.state() != Task::State::Deferred) return false;
    --deferred_;
    event_ns_ = nanoseconds(end);
    counts_.ran[kHost] += work.counted;
    engine_.finish(work, kNoWorker, {.fault = work.fault});
    note_finished(work, end, false);
    wake_workers();
    return true;
}

Work* Executor::take_urgent() {
    Lock guard = lock();
    auto* work = static_cast<Work*>(engine_.take_urgent());
    if (work) note_taken(*work);
    return work;
}

bool Executor::finish_urgent(Work& work, Outcome& outcome) {
    const Clock::time_point end = Clock::now();
    Lock guard = lock();
    const bool over = apply_outcome(work, kNoWorker, outcome, end);
    wake_workers();
    return over;
}

void Executor::set_polling(bool wanted) {
    Lock guard = lock();
    polling_wanted_ = wanted;
    wake_workers();
}

void Executor::count_finished(const Work& work, Clock::time_point end) {
    last_progress_ = std::max(last_progress_, end);
    if (work.counted) {
        ++counts_.finished;
        counts_.makespan_s = Seconds(last_progress_ - first_submission_).count();
    }
}

void Executor::note_finished(Work& work, Clock::time_point end, bool launched) {
    --running_;
    --pending_;
    pending_for_stand_in_ -= work.suits_stand_in;
    pending_weight_ -= work.weight;
    count_finished(work, end);
    if (recorder_) {
        if (!work.start_ns) work.start_ns = work.end_ns = std::max(work.taken_ns, nanoseconds(end));
        work.ready_ns = std::min(work.ready_ns, work.taken_ns);
        recorder_->finished(work, launched);
    }
    work.finished.store(true, std::memory_order_release);
    for (Wait* wait : waits_) wait->count_finished(work);
    notify_waits(&work);
}

bool Executor::cancel(Work& work) {
    Lock guard = lock();
    if (work.has_started()) return false;
    work.cancelled = true;
    notify_waits(&work);
    return true;
}

void Executor::cancel_unstarted() {
    Lock guard = lock();
    cancel_before_ = engine_.next_sequence();
}

void Executor::expect_callbacks(Work& work) {
    Lock guard = lock();
    work.has_callbacks = true;
    end_batch();
}

void Executor::notify_waits(const Task* settled) {
    // Finishing an abandoned hold can grant more.
    while (!engine_.granted().empty()) {
        auto* hold = static_cast<Hold*>(engine_.granted().back());
        engine_.granted().pop_back();
        if (hold->abandoned) finish_hold(*hold, false);
    }
    for (Wait* wait : waits_) wait->update(settled);
}

Hold& Executor::request(std::span<const Access> accesses) {
    auto* hold = new Hold;
    hold->on_host = true;
    hold->owner = std::this_thread::get_id();
    hold->owner_handle = pthread_self();
    Lock guard = lock();
    holds_.push_back(hold);
    complete_graph();
    engine_.submit(*hold, accesses);
    notify_waits(nullptr);
    return *hold;
}

void Executor::release(Hold& hold, bool used) {
    Lock guard = lock();
    if (hold.state() == Task::State::Waiting) {
        hold.abandoned = true;
        return;
    }
    finish_hold(hold, used);
    notify_waits(nullptr);
    wake_workers();
}

void Executor::revoke_holds(bool of_all_threads) {
    Lock guard = lock();
    std::vector<Hold*> granted;
    std::ranges::copy_if(holds_, std::back_inserter(granted), [&](const Hold* hold) {
        return hold->state() == Task::State::Running &&
               (of_all_threads || hold->owner == std::this_thread::get_id());
    });
    for (Hold* hold : granted) engine_.finish(*hold, kNoWorker, {.untouched = true});
    notify_waits(nullptr);
    wake_workers();
}

void Executor::finish_hold(Hold& hold, bool used) {
    if (recorder_) event_ns_ = nanoseconds(now());
    if (hold.state() == Task::State::Running) engine_.finish(hold, kNoWorker, {.untouched = !used});
    std::erase(holds_, &hold);
    delete &hold;
}

bool Executor::this_thread_holds() {
    Lock guard = lock();
    return std::ranges::any_of(holds_, [](const Hold* hold) {
        return hold->owner == std::this_thread::get_id() && !hold->abandoned;
    });
}

bool Executor::this_thread_holds(const Layout& data) {
    Lock guard = lock();
    auto covers = [&](const Group* group) {
        const Layout& held = *group->region->layout;
        return held.start <= data.start && data.end() <= held.end() && overlap(held, data);
    };
    return std::ranges::any_of(holds_, [&](const Hold* hold) {
        return hold->owner == std::this_thread::get_id() && hold->state() == Task::State::Running &&
               std::ranges::any_of(hold->groups, covers);
    });
}

void Executor::defer_retirement(Work& work) {
    unretired_.push_back(&work);
    unretired_count_.store(unretired_.size(), std::memory_order_relaxed);
    collection_requested_ |= work.has_callbacks;
    if (collector_idle_ || work.has_callbacks) collector_wakeup_.notify_one();
}

void Executor::take_unretired(std::vector<Work*>& into) {
    Lock guard = lock();
    into.swap(unretired_);
    unretired_count_.store(0, std::memory_order_relaxed);
}

void Executor::wake_collector() {
    Lock guard = lock();
    collection_requested_ = true;
    collector_wakeup_.notify_one();
}

uint64_t Executor::pending_weight() {
    Lock guard = lock();
    complete_graph();
    return pending_weight_;
}

Executor::Counts Executor::counts() {
    Lock guard = lock();
    return counts_;
}

}  // namespace starloom
