// The workers' side of a session: it runs the jobs that the executor hands out.
#pragma once

#include "exec/stand_in.hpp"
#include "python/session/gil_sharing.hpp"
#include "python/session/launcher.hpp"
#include "python/session/python_policy.hpp"
#include "python/session/recording.hpp"
#include "python/thread_limits.hpp"

namespace starloom {

class Runner final : public Host {
  public:
    // The parts of the session that it works with.
    struct Parts {
        const Core& core;
        Activation& activation;
        const Devices& devices;
        Profiles& profiles;
        PendingArguments& arguments;
        Failures& failures;
        Retirement& retirement;
        GilSharing& gil_sharing;
        const Instruments& instruments;
    };

    Runner(const Parts& parts, nb::handle setup);
    void close();

    const Parts& parts() const { return parts_; }
    Launcher& launcher() { return launcher_; }
    ThreadLimits& thread_limits() { return thread_limits_; }

    // Runs one short serial task on this thread; see Executor::take_for_caller.
    void run_for_caller(Work& work);
    // See StandIn::work_during.
    bool run_for_caller(StandIn& stand_in, const Wait& wait);

    // The rest is for a layer over several processes, whose tasks can outlive their bodies: a
    // message has been posted, for example, and has yet to arrive.
    // Keeps the job that this thread is running unfinished, and returns its future.
    static nb::object defer();
    // Ends that job with an error, or as skipped because of `cause`, or else with the result.
    void complete_deferred(Future& future, nb::handle error, nb::handle result, nb::handle cause);
    static uint64_t running_id() { return running_ ? running_->sequence : 0; }
    // Runs the internal jobs that are ready, on this thread. Returns how many.
    size_t run_internal();
    // While a job is deferred, an idle worker keeps calling this function. It may be null.
    void set_poll(nb::object poll);

  private:
    std::unique_ptr<Interpreter> attach(int worker) override;
    Outcome run(Work& work, int worker, Interpreter& interpreter) override;
    Outcome simulate(Work& work) override;
    void retire(Work& work) override { parts_.retirement.retire(work); }
    void collect() override { parts_.retirement.collect(); }
    void decide() override { policy_.decide_all(); }
    void poll() override;
    void free_objects() override;
    bool frees_objects_when_idle() const override;

    Outcome run_wide(Job& job, int worker, Interpreter& interpreter);
    Outcome run_body(Job& job, int worker, Interpreter& interpreter);
    Outcome run_with_gil(Job& job, int worker);
    void run_or_skip(Job& job, int worker, Outcome& outcome);
    void run_on_cpu(Job& job, int worker, Outcome& outcome);
    void trim_heaps(int64_t result_bytes);

    static inline thread_local bool is_caller_ = false;  // whose thread limits are the program's
    static inline thread_local Job* running_ = nullptr;  // by this CPU worker, with the GIL

    const Parts parts_;
    // Guarded by the GIL.
    Launcher launcher_;
    PythonPolicy policy_;
    ThreadLimits thread_limits_;
    nb::object poll_;
    int64_t bytes_since_trim_ = 0;
};

}  // namespace starloom
