// The executor's part in serial tasks: timing them, batching them, and lending them to a caller.
#include "exec/executor.hpp"

namespace starloom {
namespace {

double seconds_of(Clock::time_point time) { return Seconds(time.time_since_epoch()).count(); }

// Whether `target` has to wait for `task`. It may miss a long path.
bool leads_to(const Task& task, const Task& target) {
    constexpr uint32_t kMostVisited = 32;
    SmallVector<const Task*, kMostVisited> found;
    found.push_back(&task);
    bool reached = &task == &target;
    const std::function<void(Task&)> visit = [&](const Task& next) {
        reached |= &next == &target;
        if (next.sequence < target.sequence && found.size() < kMostVisited &&
            std::ranges::find(found, &next) == found.end())
            found.push_back(&next);
    };
    for (uint32_t i = 0; i < found.size() && !reached; ++i)
        Engine::for_each_blocked(*found[i], visit);
    return reached;
}

}  // namespace

void Executor::add_to_batch(const Work& work) {
    SerialQueue& serial = engine_.serial();
    const bool is_behind = serial.running() || serial.size() > (work.state() == Task::State::Ready);
    const bool pauses = batch_.add(work.profile->resolved().contention.expected_s(), is_behind,
                                   work.caller_runs == CallerRuns::Always, serial.is_on_trial());
    if (pauses && waits_.empty()) serial.paused = true;
}

void Executor::end_batch() {
    batch_.end();
    if (std::exchange(engine_.serial().paused, false)) wake_workers();
}

void Executor::note_body_starts(Work& work, Clock::time_point just_read) {
    const bool is_exempt = work.chosen_from->contention.verdict() == Contention::Verdict::Exempt;
    // An exempt profile is only watched for a change. Its shorter calls are picked by a hash, since
    // every eighth might always be the same step of a loop.
    const bool is_picked = !is_exempt || work.sequence * 0x9e3779b97f4a7c15 >> 61 == 0 ||
                           (work.option && work.option->predicted_s() > 2 * Contention::kLongS);
    work.reads_usage |= !work.serial && is_picked && cpus_ > 1 && work.option &&
                        (!(work.option->predicted_s() < Contention::kLongS) ||
                         work.chosen_from->contention.has_become_long());
    serial_starts_ += work.serial && !work.runs_at_call;
    engine_.serial().note_start(
        work, seconds_of(just_read == Clock::time_point() ? Clock::now() : just_read));
}

void Executor::note_body_ends(const Work& work, Clock::time_point end) {
    const double cpu_s = work.reads_usage ? work.cpu_s : kUnknown;  // a trace reads more of them
    engine_.serial().note_end(work, seconds_of(end),
                              {cpu_s, std::max<int>(work.sleeps, 1) - 1, work.blocks_others});
}

bool Executor::has_serial_work() {
    const SerialQueue& serial = engine_.serial();
    return serial.paused || serial.running() || serial.size();
}

// The reviewer calls this, so that serial tasks can neither stay paused nor block each other.
void Executor::review_serial_tasks() {
    SerialQueue& serial = engine_.serial();
    if (serial.paused && batch_.tick()) serial.paused = false;
    if (!serial.paused && serial.size() && serial.give_way_if_overdue(seconds_of(Clock::now())))
        notify_waits(nullptr);
}

bool Executor::start_at_call(Work& work, std::span<const Access> accesses) {
    if (parked_.empty() || !waits_.empty() || !holds_.empty() || !engine_.can_start_at_once(work) ||
        !work.profile->resolved().contention.stays_short() || !is_independent(accesses))
        return false;
    engine_.start_at_once(work, parked_.back() - workers_.data());
    borrow_worker(work);
    outside_graph_ = &work;
    accesses_ = accesses;
    return true;
}

// It gives up unless the unfinished tasks are few, and all on workers.
bool Executor::is_independent(std::span<const Access> accesses) const {
    constexpr uint64_t kMostCompared = 4;
    if (pending_ > kMostCompared || pending_ != running_) return false;
    uint64_t unseen = pending_;
    for (auto worker = workers_.begin(); unseen && worker != workers_.end(); ++worker) {
        if (worker->running && Engine::conflict(*worker->running, accesses)) return false;
        unseen -= worker->running != nullptr;
    }
    return !unseen;
}

int Executor::begin_quick_call(Work& work, std::span<const Access> accesses) {
    if (spill_.is_in_use()) return kNoWorker;
    Lock guard = lock();
    if (pending_ || outside_graph_ || parked_.empty() || !waits_.empty() || !holds_.empty() ||
        !engine_.allows_quick_call(*work.profile))
        return kNoWorker;
    ++counts_.submitted;
    outside_graph_ = &work;
    accesses_ = accesses;
    quick_caller_ = std::this_thread::get_id();
    return parked_.back() - workers_.data();
}

bool Executor::end_quick_call(Work& work, bool is_over) {
    Lock guard = lock();
    if (!is_over) complete_graph();
    if (outside_graph_ != &work) return false;
    outside_graph_ = nullptr;
    quick_caller_ = {};
    engine_.record_quick_call(*work.profile, work.seconds);
    ++counts_.ran[kHost];
    count_finished(work, time_point(work.end_ns));
    return true;
}

// No worker can have been woken since a quick call began, as that takes a submission.
void Executor::enter_graph() {
    Work& work = *std::exchange(outside_graph_, nullptr);
    if (quick_caller_ != std::thread::id()) {
        engine_.start_at_once(work, parked_.back() - workers_.data());
        borrow_worker(work, std::exchange(quick_caller_, {}));
        engine_.serial().note_disturbance();
        ++pending_;
        pending_weight_ += work.weight;
    }
    engine_.add_accesses(work, accesses_);
}

void Executor::lend(Worker& worker, std::thread::id caller) {
    unpark(worker);
    worker.lender = std::exchange(worker.id, caller);
}

void Executor::take_back(Worker& worker) {
    worker.id = std::exchange(worker.lender, {});
    mark_parked(worker);
    if (stopping_) worker.wakeup.notify_one();
}

// The work has been started on the last worker to park.
void Executor::borrow_worker(Work& work, std::thread::id caller) {
    lend(*parked_.back(), caller);
    assign(work, work.worker, {});
    if (recorder_) record_pauses(work.worker, false);
}

Work* Executor::take_for_caller(const Task* target, uint64_t before) {
    Lock guard = lock();
    if (parked_.empty() || !waits_.empty() || (target && target->has_started())) return nullptr;
    const int index = parked_.back() - workers_.data();
    auto* work = static_cast<Work*>(engine_.take_serial(index, [&](const Task& task) {
        const CallerRuns when = static_cast<const Work&>(task).caller_runs;
        const bool is_short = task.profile->resolved().contention.expected_s() < Contention::kLongS;
        if (when == CallerRuns::Never || !is_short) return false;
        return when == CallerRuns::Always ||
               (task.sequence < before && (!target || leads_to(task, *target)));
    }));
    if (!work) return nullptr;
    borrow_worker(*work);
    batch_.end();
    engine_.serial().paused = true;
    wake_workers();
    return work;
}

bool Executor::finish_for_caller(Work& work, Outcome& outcome) {
    const Clock::time_point end = work.end_ns ? time_point(work.end_ns) : Clock::now();
    Lock guard = lock();
    const int index = work.worker;
    Worker& worker = workers_[index];
    if (outcome.fault || outcome.deferred) complete_graph();
    if (outside_graph_ == &work) outside_graph_ = nullptr;
    const bool finished = apply_outcome(work, index, outcome, end);
    if (recorder_) record_pauses(index, true);
    take_back(worker);
    wake_workers();
    return finished;
}

}  // namespace starloom
