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
    serial.note_disturbance();
    const bool is_behind = serial.running() || serial.size() > (work.state() == Task::State::Ready);
    const bool pauses = batch_.add(work.profile->resolved().contention.expected_s(), is_behind,
                                   work.caller_runs == CallerRuns::Always);
    if (pauses && waits_.empty()) serial.paused = true;
}

void Executor::end_batch() {
    batch_.end();
    if (std::exchange(engine_.serial().paused, false)) wake_workers();
}

void Executor::note_body_starts(Work& work, Clock::time_point just_read) {
    const bool is_exempt = work.chosen_from->contention.verdict() == Contention::Verdict::Exempt;
    // An exempt profile is only watched for a change. Its calls are picked by a hash, since every
    // eighth might always be the same step of a loop.
    const bool is_picked = !is_exempt || work.sequence * 0x9e3779b97f4a7c15 >> 61 == 0;
    work.reads_usage |= !work.serial && is_picked && cpus_ > 1 && work.option &&
                        !(work.option->predicted_s() < Contention::kLongS);
    serial_starts_ += work.serial;
    engine_.serial().note_start(
        work, seconds_of(just_read == Clock::time_point() ? Clock::now() : just_read));
}

void Executor::note_body_ends(const Work& work, Clock::time_point end) {
    const double cpu_s = work.reads_usage ? work.cpu_s : kUnknown;  // a trace reads more of them
    engine_.serial().note_end(work, seconds_of(end), {cpu_s, std::max<int>(work.sleeps, 1) - 1});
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

Work* Executor::take_for_caller(const Task* target, uint64_t before) {
    Lock guard = lock();
    if (parked_.empty() || !waits_.empty() || (target && target->has_started())) return nullptr;
    Worker& worker = *parked_.back();
    const int index = &worker - workers_.data();
    auto* work = static_cast<Work*>(engine_.take_serial(index, [&](const Task& task) {
        const CallerRuns when = static_cast<const Work&>(task).caller_runs;
        const bool is_short = task.profile->resolved().contention.expected_s() < Contention::kLongS;
        if (when == CallerRuns::Never || !is_short) return false;
        return when == CallerRuns::Always ||
               (task.sequence < before && (!target || leads_to(task, *target)));
    }));
    if (!work) return nullptr;
    parked_.pop_back();
    worker.parked = false;
    worker.lender = std::exchange(worker.id, std::this_thread::get_id());
    ++searching_;
    assign(*work, index, {});
    if (recorder_) record_pauses(index, false);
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
    const bool finished = apply_outcome(work, index, outcome, end);
    if (recorder_) record_pauses(index, true);
    --searching_;
    worker.id = std::exchange(worker.lender, {});
    worker.parked = true;
    parked_.push_back(&worker);
    wake_workers();
    return finished;
}

}  // namespace starloom
