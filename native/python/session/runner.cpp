#include "python/session/runner.hpp"

#include <pthread.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "python/arguments/delivery.hpp"
#include "python/references.hpp"

namespace starloom {
namespace {

// Belongs to one of the runtime's threads.
class PythonThread final : public Host::Interpreter {
  public:
    PythonThread()
        : gil_state_(PyGILState_Ensure()), lock_(std::in_place), state_(PyEval_SaveThread()) {}
    ~PythonThread() override {
        set_locked(true);
        lock_.reset();
        PyGILState_Release(gil_state_);
    }

  private:
    void lock() override { take_gil(state_); }
    void unlock() override { PyEval_SaveThread(); }

    PyGILState_STATE gil_state_;
    std::optional<Locked> lock_;  // so it holds the state lock whenever it is attached
    PyThreadState* state_;
};

void run_native(Work& work) {
    const Stopwatch stopwatch(&work);
    static_cast<Job&>(work).native->run();
}

}  // namespace

Runner::Runner(const Parts& parts, nb::handle setup)
    : parts_(parts),
      launcher_(parts.core, parts.devices, parts.profiles, parts.arguments.reductions,
                parts.failures, parts.retirement),
      policy_(parts.core, setup.attr("decide")),
      thread_limits_(setup.attr("limit_threads"), parts.core.platform().node_workers()) {}

void Runner::close() {
    policy_.close();
    drop(poll_);
}

std::unique_ptr<Host::Interpreter> Runner::attach(int worker) {
    parts_.activation.adopt_this_thread(worker);
    Instruments::of_this_thread = &parts_.instruments;
#ifdef __linux__
    const std::string name = "starloom-" + (worker == kNoWorker ? "gc" : std::to_string(worker));
    pthread_setname_np(pthread_self(), name.c_str());
#endif
    auto thread = std::make_unique<PythonThread>();
    if (worker != kNoWorker) {
        ThreadLimits::take_announcement();
        thread->set_locked(true);
        thread_limits_.apply(worker);
        thread->set_locked(false);
    }
    return thread;
}

Outcome Runner::run(Work& work, int worker, Interpreter& interpreter) {
    Job& job = static_cast<Job&>(work);
    if (ThreadLimits::take_announcement()) {
        const bool was_locked = interpreter.locked();
        interpreter.set_locked(true);
        thread_limits_.apply(worker);
        interpreter.set_locked(was_locked);
    }
    return job.cores > 1 ? run_wide(job, worker, interpreter) : run_body(job, worker, interpreter);
}

// A native body whose arguments were all known at the call runs here, without the GIL.
Outcome Runner::run_body(Job& job, int worker, Interpreter& interpreter) {
    if (job.native) return run_native(job), Outcome();
    auto on_cpu = [&] { return parts_.core.executor().place_of(worker) == kHost; };
    if (!job.first_writes.empty() && on_cpu() && !job.cancelled) job.first_writes.start();
    if (!job.interpreted && job.may_run()) {
        if (!job.body) return {};
        if (!on_cpu() || parts_.devices.hold_data_of(job)) {
            job.c_call.reset();
        } else if (job.invoke_native()) {
            return {};
        }
    }
    interpreter.set_locked(true);
    return run_with_gil(job, worker);
}

void Runner::run_for_caller(Work& work) {
    Job& job = static_cast<Job&>(work);
    Outcome outcome;
    {
        const Activation::AsWorker as_worker(parts_.activation, job.worker);
        Instruments::of_this_thread = &parts_.instruments;
        if (!job.first_writes.empty() && !job.cancelled) job.first_writes.start();
        is_caller_ = true;
        outcome = run_with_gil(job, job.worker);
        is_caller_ = false;
    }
    if (parts_.core.executor().finish_for_caller(job, outcome)) parts_.retirement.retire(job);
}

bool Runner::run_for_caller(StandIn& stand_in, const Wait& wait) {
    Instruments::of_this_thread = &parts_.instruments;
    const WithoutGil unlocked;
    return stand_in.work_during(wait, run_native);
}

Outcome Runner::simulate(Work& work) {
    Job& job = static_cast<Job&>(work);
    return job.body && job.may_run() ? Outcome() : run_with_gil(job, kNoWorker);
}

Outcome Runner::run_with_gil(Job& job, int worker) {
    PendingArguments& arguments = parts_.arguments;
    if (!job.body) {
        arguments.writes.remove(job.description);
        PyObject* cause = job.failed_dependency();
        return {.fault = cause ? job.make_fault(cause) : Fault()};
    }
    Future& future = job.future();
    prefetch(&future, sizeof future);
    for (const Node& node : job.description.nodes) prefetch(node.object, 128);

    Outcome outcome{.result = &future};
    nb::object exception = exception_from([&] { run_or_skip(job, worker, outcome); });
    running_ = nullptr;
    job.has_ticket = outcome.deferred;
    // A body that forked has returned in the child, where there is nothing to go back to.
    if (parts_.core.inherited()) _exit(exception ? 1 : 0);
    if (outcome.retry_at) return outcome;

    arguments.writes.remove(job.description);
    if (job.reopened) arguments.writes.remove(*job.reopened);
    if (outcome.result_bytes >= MemoryAllowance::kSmallestCounted) trim_heaps(outcome.result_bytes);
    nb::object combining = exception_from(
        [&] { arguments.reductions.leave(job, parts_.core.executor(), parts_.devices); });

    if (exception || combining) parts_.failures.add(job, exception ? exception : combining);
    if (future.cause && !outcome.deferred)
        return {.fault = job.make_fault(future.cause), .in_flight = outcome.in_flight};
    return outcome;
}

inline void Runner::run_or_skip(Job& job, int worker, Outcome& outcome) {
    Future& future = job.future();
    if (job.cancelled) {
        if (!future.done())
            future.set(Future::State::Cancelled, nb::none(), hook("cancellation")(job.site()));
        job.report_skip();
    } else if (nb::handle cause = job.failed_dependency()) {
        job.skipped = true;
        job.skip_because_of(cause);
        job.report_skip();
    } else if (job.policy_error) {
        raise(job.policy_error);
    } else if (job.c_call) {
        job.result = job.native_result();  // `run` has called it, and this raises its error
    } else if (const int place = parts_.core.executor().place_of(worker); place != kHost) {
        parts_.gil_sharing.time_body([&] { launcher_.launch(job, place, outcome); });
    } else {
        run_on_cpu(job, worker, outcome);
    }
}

inline void Runner::run_on_cpu(Job& job, int worker, Outcome& outcome) {
    Executor& executor = parts_.core.executor();
    if (worker != kNoWorker) thread_limits_.apply_after_imports(is_caller_ ? kNoWorker : worker);
    running_ = &job;
    job.reopen();
    parts_.profiles.bind_late(job, executor);
    const bool records_transfer =
        parts_.core.recorder() && worker != kNoWorker && parts_.devices.hold_data_of(job);
    const Clock::time_point entered = records_transfer ? Clock::now() : Clock::time_point();

    nb::object result = parts_.gil_sharing.time_body([&] {
        InsideTask inside(kCpuKind);
        Delivery delivery(job.current(), &job, &parts_.arguments.reductions, &parts_.devices);
        return job.invoke(delivery, kCpuKind, outcome.result_bytes);
    });

    if (job.on_result) result = job.on_result(result);
    if (!job.result) job.result = std::move(result);
    outcome.deferred = job.has_ticket;
    if (records_transfer)
        executor.record_pause(worker, Recorder::Pause::Transfer, entered, time_point(job.start_ns));
}

// glibc gives each worker a heap that keeps its largest size, which with many workers adds up to
// several times the results that are alive. While producers are being held back, they have the time
// to fault pages in again.
void Runner::trim_heaps([[maybe_unused]] int64_t result_bytes) {
#ifdef __GLIBC__
    if ((bytes_since_trim_ += result_bytes) < MemoryAllowance::kBytes / 2) return;
    bytes_since_trim_ = 0;
    auto holds_producers = [](Engine& engine) { return engine.backlog().holds_tasks(); };
    if (!parts_.core.executor().with_engine(holds_producers)) return;
    WithoutGil unlocked;
    malloc_trim(0);
#endif
}

// The program may drop an object that this worker made at any time, and nothing tells the worker.
bool Runner::frees_objects_when_idle() const { return kMakersFreeObjects; }

void Runner::free_objects() {
    if (!free_handed_back()) PyErr_WriteUnraisable(nullptr);
}

nb::object Runner::defer() {
    if (!running_ || std::exchange(running_->has_ticket, true))
        throw std::runtime_error("defer() is for a Python body on a CPU worker, and works once");
    return running_->future_object;
}

void Runner::complete_deferred(Future& future, nb::handle error, nb::handle result,
                               nb::handle cause) {
    if (!future.job || !future.job->has_ticket) return;
    Job& job = *future.job;
    job.result = nb::borrow(result);
    const bool failed = !error.is_none() || !cause.is_none();
    // This runs Python. The job keeps its ticket meanwhile, so that its worker does not end it.
    if (failed) cause.is_none() ? parts_.failures.add(job, error) : job.skip_because_of(cause);
    if (!future.job) return;
    job.has_ticket = false;
    Fault fault = failed ? job.make_fault(future.cause) : Fault();
    if (parts_.core.usable_executor().complete_deferred(job, std::move(fault)))
        parts_.retirement.retire_all({&job});
}

size_t Runner::run_internal() {
    size_t count = 0;
    for (; Work* work = parts_.core.usable_executor().take_urgent(); ++count) {
        Outcome outcome = run_with_gil(static_cast<Job&>(*work), kNoWorker);
        if (parts_.core.executor().finish_urgent(*work, outcome))
            parts_.retirement.retire_all({work});
    }
    return count;
}

void Runner::set_poll(nb::object poll) {
    poll_ = std::move(poll);
    parts_.core.usable_executor().set_polling(poll_.is_valid());
}

void Runner::poll() {
    nb::object poll = poll_;
    try {
        if (poll) poll();
    } catch (nb::python_error& error) {
        error.discard_as_unraisable(poll);
    }
}

}  // namespace starloom
