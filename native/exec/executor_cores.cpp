// The executor's part in tasks that have several cores: waiting for them, and watching their use.
#include "exec/executor.hpp"

namespace starloom {
namespace {

// A task whose thread has computed for less than this share of so long a time is taken to be
// waiting for something.
constexpr Seconds kWatchedFor{0.5};
constexpr double kAsleepShare = 0.05;
constexpr int kMostLooksAtProgram = 4;
// Linux adds up the time of a thread that we can't name only at its ticks, which may be this rare.
constexpr Seconds kLongestTick{10e-3};
constexpr Seconds kShortestReading{0.5e-3};
// Threads that were in use may only be waiting for the interpreter's lock, or for their turn.
constexpr Seconds kLongestLull{0.1};
constexpr double kLeastUseS = 1e-3;
// A body could keep its threads busy until a later task tells it to stop.
constexpr Seconds kLongestRecall{20};

}  // namespace

bool Executor::await_cores(Work& work, Host::Interpreter& interpreter) {
    Lock guard = lock();
    CoreBudget& budget = engine_.cores();
    auto wait = [&](double seconds, auto&& is_over) {
        if (seconds <= 0 || is_over()) return;
        if (interpreter.locked()) {
            guard.unlock();
            interpreter.set_locked(false);
            guard = lock();
        }
        if (seconds == kNever) return cores_wakeup_.wait(guard, is_over);
        cores_wakeup_.wait_for(guard, Seconds(seconds), is_over);
    };
    if (work.cores != CoreBudget::kUndecided) {
        wait(kNever, [&] { return !budget.awaits_reservation(work); });
        return budget.runs_alone();
    }

    // The first of a burst of calls looks alone until the program has submitted the second.
    auto is_clear = [&] { return !waits_.empty() || !budget.patience_with_program(work); };
    for (int look = 0; look < kMostLooksAtProgram; ++look) {
        const uint64_t next = engine_.next_sequence();
        if (std::exchange(sequence_at_loan_, next) == next) break;
        wait(budget.patience_with_program(work), is_clear);
    }
    auto patience_s = [&] { return budget.patience_with_tasks(work, engine_.rivals_of(work)); };
    wait(patience_s(), [&] { return !patience_s(); });
    budget.decide_loan(work, engine_.rivals_of(work));
    if (budget.has_overdue_loans() && !waits_for_cores())
        loans_watched_ = read_cores(), recalled_at_ = {};
    return budget.runs_alone();
}

// Linux brings a running thread's time up to date when its own clock is read, so the process's
// comes last.
Executor::CpuTimes Executor::cpu_times(int worker, bool is_alone) {
    double own_s = 0, known_s = bystanders_.seconds();
    for (int index = 0; index < cpus_; ++index) {
        const bool is_own = worker == kNoWorker || index == worker;
        if (is_own || !is_alone) (is_own ? own_s : known_s) += cpu_seconds(workers_[index].clock);
    }
    return {own_s, cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - own_s - known_s};
}

// A call into a library keeps its threads, so the cores of a recalled loan are free only once those
// have stopped. Threads that are busy beside a sleeping borrower are not its own.
void Executor::review_loans() {
    CoreBudget& budget = engine_.cores();
    if (!budget.has_overdue_loans()) return void(recalled_at_ = {});
    budget.recall_overdue_loans();
    const CoreReading now = read_cores();
    if (recalled_at_ == Clock::time_point()) recalled_at_ = now.time;
    const Seconds elapsed = now.time - loans_watched_.time;
    if (elapsed < kShortestReading) return;
    const bool is_first = loans_watched_.time < recalled_at_;
    const bool is_asleep =
        is_first && now.own_s - loans_watched_.own_s < kAsleepShare * elapsed.count();
    if (!is_asleep && elapsed < (is_first ? kLongestTick : kLongestLull)) return;
    const bool is_in_use = now.own_s - loans_watched_.own_s > kLeastUseS &&
                           now.others_s - loans_watched_.others_s > kLeastUseS;
    loans_watched_ = now;
    if (is_in_use && now.time - recalled_at_ < kLongestRecall) return;
    budget.end_recalled_loans(is_in_use);
    recalled_at_ = {};
}

// The reviewer calls this, so that a task which holds cores can't wait for ever for one that
// needs them.
void Executor::review_cores() {
    if (!waits_for_cores()) return void(recalled_at_ = {});
    CoreBudget& budget = engine_.cores();
    review_loans();
    const Seconds elapsed = Clock::now() - cores_watched_at_;
    if (elapsed < kWatchedFor) return;
    cores_watched_at_ = Clock::now();
    for (int index = 0; index < cpus_; ++index) {
        Worker& worker = workers_[index];
        const Work* work = worker.running;
        const uint64_t task = work && !budget.awaits_reservation(*work) ? work->sequence : 0;
        const double cpu_s = cpu_seconds(worker.clock);
        const double used_s = cpu_s - std::exchange(worker.watched_cpu_s, cpu_s);
        if (std::exchange(worker.watched_task, task) == task && task &&
            used_s < kAsleepShare * elapsed.count())
            budget.set_aside(*work);
    }
}

}  // namespace starloom
