// Runs a job that may have several cores, and tells the models whether it used them.
#include "python/session/runner.hpp"

namespace starloom {
namespace {

// Whether other threads computed for a fair share of the body's time. Those that still spin after
// an earlier task look busy too, so the body's own thread must not have slept throughout.
bool kept_busy(double own_s, double others_s, double seconds, int cores) {
    constexpr double kShare = 0.3, kLeastOwnS = 200e-6, kLeastAwake = 0.02;
    return others_s > kShare * own_s &&
           own_s > std::max({kShare * others_s / (cores - 1), kLeastOwnS, kLeastAwake * seconds});
}

}  // namespace

Outcome Runner::run_wide(Job& job, int worker, Interpreter& interpreter) {
    Executor& executor = parts_.core.executor();
    const bool is_alone = executor.await_cores(job, interpreter);
    if (job.cores == 1) return run_body(job, worker, interpreter);
    const ThreadLimits::Raised raised(job.cores, job.is_recalled);
    if (job.threads) return run_body(job, worker, interpreter);

    const Executor::CpuTimes before = executor.cpu_times(worker, is_alone);
    Outcome outcome = run_body(job, worker, interpreter);
    if (!job.option || outcome.fault || !(job.seconds >= 0)) return outcome;
    const Executor::CpuTimes after = executor.cpu_times(worker, is_alone);
    const bool kept_them_busy = kept_busy(after.own_s - before.own_s,
                                          after.others_s - before.others_s, job.seconds, job.cores);

    Profile* wide = nullptr;
    const bool used = executor.with_engine([&](Engine& engine) {
        const CoreUse& use = job.chosen_from->core_use;
        if (use.wide_cores == job.cores) wide = use.wide;
        return engine.cores().judge_loan(job, kept_them_busy);
    });
    if (!used) return outcome;
    if (!wide) {
        interpreter.set_locked(true);
        // The user's functions of the arguments run again, and their errors cost only the sample.
        exception_from([&] { wide = &parts_.profiles.of(job, true, job.cores); });
    }
    executor.with_engine([&](Engine&) {
        if (!wide) return void(job.seconds = kUnknown);
        CoreBudget::move_sample(job, *wide);
        job.predicted_s = job.option->predicted_s();
    });
    return outcome;
}

}  // namespace starloom
