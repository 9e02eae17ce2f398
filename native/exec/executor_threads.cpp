// The executor's threads: the workers, the collector and the reviewer.
#include <algorithm>
#include <numeric>
#include <utility>

#include "exec/executor.hpp"

namespace starloom {
namespace {

using namespace std::chrono_literals;

// Sleeping and being woken costs about this much, so a longer spin could not pay off.
constexpr auto kSpinBeforeSleep = 50us;
// Bodies written in C never offer the interpreter's lock to other threads, so the worker does.
constexpr auto kLongestInterpreterHold = 5ms;
// Lets finished work pile up, so that the collector seldom disturbs the workers.
constexpr auto kCollectorDelay = 10ms;
constexpr auto kFreeingInterval = 500ms;

// Nothing wakes the reviewer when the policy moves its next review forward, so it looks this often.
constexpr double kLongestReviewWaitS = 0.02;
constexpr double kSerialReviewS = 1e-3;
constexpr size_t kCandidatesToWake = 16;

}  // namespace

void Executor::work(int index) {
    Worker& self = workers_[index];
    auto interpreter = host_->attach(index);
    Clock::time_point last_offered;
    const bool on_device = self.place != kHost;

    Lock guard = lock();
    self.id = std::this_thread::get_id();
    self.clock = clock_of_this_thread();
    announce_attached();
    Clock::time_point ended;  // of the last task, if that was a moment ago
    for (Work* finished = nullptr;;) {
        const Clock::time_point just_read = std::exchange(ended, {});
        if (assigns_to_workers_ && decide(guard, self, *interpreter)) continue;
        if (plans_unlocked_ && plan(guard, self)) continue;
        // A task taken before the interpreter's lock would be stuck with this worker while
        // another, which has the lock, could have run it.
        const bool lock_first = !interpreter->locked() &&
                                (on_device || engine_.only_interpreted_queued()) &&
                                engine_.has_work_for(index);
        Work* next = lock_first ? nullptr : start_next(index, just_read);
        if (recorder_) record_pauses(index, !next && !lock_first);
        if (!next && !lock_first && !interpreter->locked()) {
            if (stopping_) break;
            // Looking for a task may have released one from the backlog.
            if ((assigns_to_workers_ && needs_decider()) || awaits_plan()) continue;
            if (!on_device && needs_poller()) {
                poll(guard, self, *interpreter);
                continue;
            }
            // What it could not take itself may be for another kind of worker.
            if (engine_.anything_ready()) wake_workers();
            park(guard, self, *interpreter);
            continue;
        }
        wake_workers_and_unlock(guard, &self);

        if (finished) host_->retire(*std::exchange(finished, nullptr));
        if (next && next->is_spilled) bring_in_pages(*next, index, *interpreter);
        if (next && next->interpreted && !next->serial && !on_device) spreader_.arrive(index);
        if (!lock_first && !(next && (next->interpreted || on_device))) {
            interpreter->set_locked(false);
        } else if (!interpreter->locked()) {
            lock_interpreter(self, *interpreter);
        }
        if (!next) {
            guard = lock();
            continue;
        }

        Outcome outcome = host_->run(*next, index, *interpreter);
        if (std::exchange(next->is_spilled, false)) spill_.end(std::move(next->pages));
        const bool timed = !on_device && next->end_ns;
        const Clock::time_point end = timed ? time_point(next->end_ns) : Clock::now();
        next->blocks_others = next->reads_usage && interpreter_waiters() &&
                              interpreter_asked_ns_.load(std::memory_order_relaxed) <
                                  std::midpoint(next->start_ns, next->end_ns);
        if (interpreter->locked() && end - last_offered > kLongestInterpreterHold) {
            interpreter->set_locked(false);
            if (recorder_) {
                guard = lock();
                record_pauses(index, false);
                guard.unlock();
            }
            lock_interpreter(self, *interpreter);
            last_offered = end;
        } else {
            ended = end;
        }

        guard = is_crowded_ && !on_device ? lock_to_finish(self, *next) : lock();
        if (!apply_outcome(*next, index, outcome, end)) continue;
        if (interpreter->locked()) {
            finished = next;
        } else {
            defer_retirement(*next);
        }
    }
    if (recorder_) record_pauses(index, false);
    unlock(guard, &self);
}

Executor::Lock Executor::lock_to_finish(Worker& worker, const Work& work) {
    engine_.prefetch_to_finish(work);
    // Beside idle workers the mutex is no bottleneck, and the policy must see all ready tasks to
    // say which of them to wake.
    worker.has_told_policy = !any_parked_.load(std::memory_order_relaxed);
    if (worker.has_told_policy) engine_.policy().before_lock(&worker - workers_.data());
    Lock guard = lock();
    prefetch(&mutex_, reinterpret_cast<char*>(&engine_) - reinterpret_cast<char*>(&mutex_));
    engine_.prefetch_shared_state();
    return guard;
}

void Executor::unlock(Lock& guard, Worker* worker) {
    if (!worker || !std::exchange(worker->has_told_policy, false)) return guard.unlock();
    const int index = worker - workers_.data();
    engine_.policy().before_unlock(index);
    guard.unlock();
    engine_.policy().after_unlock(index);
}

void Executor::lock_interpreter(Worker& worker, Host::Interpreter& interpreter) {
    const int64_t asked_ns = nanoseconds(Clock::now());
    if (recorder_) worker.interpreter_asked = asked_ns;
    interpreter_asked_ns_.store(asked_ns, std::memory_order_relaxed);
    ++interpreter_waiters_;
    interpreter.set_locked(true);
    --interpreter_waiters_;
    if (recorder_) worker.interpreter_got = nanoseconds(Clock::now());
}

void Executor::record_pauses(int index, bool idle) {
    Worker& worker = workers_[index];
    const int64_t asked = std::exchange(worker.interpreter_asked, 0);
    if (asked && !worker.idle_since) {
        recorder_->paused(index, Recorder::Pause::Interpreter, asked, worker.interpreter_got);
    }
    if (idle == (worker.idle_since != 0)) return;
    const int64_t now = worker.running ? worker.running->taken_ns : nanoseconds(Clock::now());
    if (!idle) recorder_->paused(index, Recorder::Pause::Idle, worker.idle_since, now);
    worker.idle_since = idle ? now : 0;
}

bool Executor::decide(Lock& guard, Worker& worker, Host::Interpreter& interpreter) {
    if (!needs_decider()) return false;
    deciding_ = true;
    searching_ -= worker.place == kHost;
    guard.unlock();
    if (!interpreter.locked()) lock_interpreter(worker, interpreter);
    host_->decide();
    guard = lock();
    searching_ += worker.place == kHost;
    deciding_ = false;
    return true;
}

// A worker with a task to run leaves the plans for other places to their own workers.
bool Executor::plan(Lock& guard, Worker& worker) {
    const Places waiting = awaits_plan();
    if (!waiting ||
        (!(waiting & place_bit(worker.place)) && engine_.has_work_for(&worker - workers_.data())))
        return false;
    struct Outside final : Unlocker {
        Outside(Executor& executor, Lock& guard, Worker& worker)
            : executor_(executor), guard_(guard), worker_(worker) {}
        void unlock() override { executor_.wake_workers_and_unlock(guard_, &worker_); }
        void lock() override { guard_ = executor_.lock(); }
        Executor& executor_;
        Lock& guard_;
        Worker& worker_;
    } outside(*this, guard, worker);
    deciding_ = true;
    engine_.policy().plan(outside);
    deciding_ = false;
    return true;
}

void Executor::poll(Lock& guard, Worker& worker, Host::Interpreter& interpreter) {
    polling_ = true;
    --searching_;
    unlock(guard, &worker);
    std::this_thread::yield();
    lock_interpreter(worker, interpreter);
    host_->poll();
    guard = lock();
    ++searching_;
    polling_ = false;
}

// No wake-up is lost: a worker parks only after finding nothing under the mutex, and whoever
// makes a task available calls this before unlocking.
void Executor::wake_workers() {
    if (!host_) return;
    // Tasks that are held back need a worker to time them, and undecided ones a worker to ask.
    const bool needs_any_worker =
        engine_.backlog().holds_tasks() || (assigns_to_workers_ && needs_decider());
    // One worker can plan for all. A device's comes first, since most plans end in a launch.
    Places unplanned = awaits_plan();
    for (size_t i = assigns_to_workers_ ? 0 : cpus_; i < workers_.size(); ++i) {
        Worker& worker = workers_[i];
        if (!worker.parked) continue;
        if (unplanned & place_bit(worker.place)) {
            unplanned = 0;
            wake(worker);
            continue;
        }
        const bool on_cpu = worker.place == kHost;
        if (on_cpu ? engine_.assigned(i)
                   : engine_.has_work_for(i) ||
                         (needs_any_worker && (!cpus_ || (parked_.empty() && needs_decider()))))
            wake(worker);
    }
    if (reviewer_idle_ &&
        (has_serial_work() || waits_for_cores() || engine_.policy().review_after() != kNever)) {
        reviewer_idle_ = false;
        reviewer_wakeup_.notify_one();
    }
    if (parked_.empty()) return;
    const size_t wanted = std::max<size_t>(
        engine_.available(), needs_any_worker || needs_poller() || (unplanned & place_bit(kHost)));
    while (!parked_.empty() && searching_ < wanted) wake(nearest_parked());
}

// Waking a sleeper is a system call, which takes several times as long as all else under the mutex.
// The flag is still set under it, so the wake-up is not lost; at worst it finds the worker awake.
void Executor::wake_workers_and_unlock(Lock& guard, Worker* self) {
    SmallVector<Worker*, 8> woken;
    notify_later_ = &woken;
    wake_workers();
    notify_later_ = nullptr;
    unlock(guard, self);
    for (Worker* worker : woken) worker->wakeup.notify_one();
}

// Of those that are equally near, the last to park, which may still be spinning.
Executor::Worker& Executor::nearest_parked() {
    Worker* nearest = nullptr;
    int least = std::numeric_limits<int>::max();
    for (size_t i = 1; least && i <= std::min(parked_.size(), kCandidatesToWake); ++i) {
        Worker* worker = parked_[parked_.size() - i];
        const int distance = engine_.policy().distance_to_work(worker - workers_.data());
        if (distance < least) nearest = worker, least = distance;
    }
    return *nearest;
}

void Executor::unpark(Worker& worker) {
    if (worker.place == kHost) {
        parked_.erase(std::find(parked_.rbegin(), parked_.rend(), &worker).base() - 1);
        if (parked_.empty()) any_parked_.store(false, std::memory_order_relaxed);
        ++searching_;
    }
    worker.parked = false;
}

void Executor::wake(Worker& worker) {
    unpark(worker);
    worker.woken.store(true, std::memory_order_relaxed);
    notify_later_ ? notify_later_->push_back(&worker) : worker.wakeup.notify_one();
}

void Executor::mark_parked(Worker& worker) {
    if (worker.place == kHost) {
        --searching_;
        if (parked_.empty()) any_parked_.store(true, std::memory_order_relaxed);
        parked_.push_back(&worker);
    }
    worker.parked = true;
}

void Executor::park(Lock& guard, Worker& worker, Host::Interpreter& interpreter) {
    mark_parked(worker);
    worker.woken.store(false, std::memory_order_relaxed);
    auto woken = [&] { return worker.woken.load(std::memory_order_relaxed); };

    unlock(guard, &worker);
    spreader_.leave(&worker - workers_.data());
    const Clock::time_point parked_at = Clock::now();
    const bool spins = std::exchange(worker.has_parked, true);  // at first no task is near
    while (spins && !woken() && Clock::now() - parked_at < kSpinBeforeSleep)
        std::this_thread::yield();
    guard = lock();

    auto is_lent = [&] { return worker.lender != std::thread::id(); };
    while (!woken() && (!stopping_ || is_lent())) {
        Backlog& backlog = engine_.backlog();
        if (!backlog.holds_tasks() || is_lent()) {
            sleep(guard, worker, interpreter);
            continue;
        }
        Seconds stalled = Clock::now() - std::max(last_progress_, parked_at);
        if (stalled.count() >= backlog.patience_s()) {
            backlog.double_allowance();
            break;
        }
        worker.wakeup.wait_for(guard, Seconds(backlog.patience_s()) - stalled);
    }
    if (!woken()) wake(worker);
}

// It may return without having been woken. The worker stays parked while it frees objects, so the
// trace shows it as idle.
void Executor::sleep(Lock& guard, Worker& worker, Host::Interpreter& interpreter) {
    if (!host_->frees_objects_when_idle()) return worker.wakeup.wait(guard);
    if (worker.wakeup.wait_for(guard, kFreeingInterval) != std::cv_status::timeout) return;
    guard.unlock();
    interpreter.set_locked(true);
    host_->free_objects();
    interpreter.set_locked(false);
    guard = lock();
}

// Native tasks leave references that only the interpreter can drop. A thread of its own does that,
// so that no worker has to queue for the interpreter's lock.
void Executor::collect() {
    bystanders_.add_this_thread();
    auto interpreter = host_->attach(kNoWorker);
    Lock guard = lock();
    announce_attached();
    auto urgent = [&] { return stopping_ || collection_requested_; };
    for (bool last = false; !last;) {
        collector_idle_ = true;
        collector_wakeup_.wait(guard, [&] { return urgent() || !unretired_.empty(); });
        collector_idle_ = false;
        collector_wakeup_.wait_for(guard, kCollectorDelay, urgent);
        if (!urgent() && unretired_.empty()) continue;
        last = stopping_;
        collection_requested_ = false;
        ++collections_started_;
        guard.unlock();
        interpreter->set_locked(true);
        host_->collect();
        interpreter->set_locked(false);
        guard = lock();
        ++collections_ended_;
        notify_waits(nullptr);
    }
    guard.unlock();
}

// It keeps looking while serial tasks come and go, since waking it for each would cost too much.
void Executor::review() {
    bystanders_.add_this_thread();
    Lock guard = lock();
    announce_attached();
    for (uint64_t starts_seen = 0; !stopping_;) {
        const bool watches_serial =
            std::exchange(starts_seen, serial_starts_) != serial_starts_ || has_serial_work();
        const double policy_s = engine_.policy().review_after();
        reviewer_idle_ = policy_s == kNever && !watches_serial && !waits_for_cores();
        if (reviewer_idle_) {
            reviewer_wakeup_.wait(guard);
            continue;
        }
        const bool watches_loans = waits_for_cores() && engine_.cores().has_overdue_loans();
        const double longest_s =
            watches_serial || watches_loans ? kSerialReviewS : kLongestReviewWaitS;
        reviewer_wakeup_.wait_for(guard, Seconds(std::min(policy_s, longest_s)));
        if (policy_s <= longest_s || (policy_s != kNever && !watches_serial))
            engine_.policy().review();
        review_serial_tasks();
        review_cores();
        wake_workers();
    }
}

}  // namespace starloom
