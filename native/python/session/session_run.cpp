#include <pthread.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "python/arguments/delivery.hpp"
#include "python/references.hpp"
#include "python/session/session.hpp"
#include "python/thread_limits.hpp"

namespace starloom {
namespace {

using State = Future::State;

}  // namespace

class Session::Thread final : public Host::Interpreter {
  public:
    Thread() : ticket_(PyGILState_Ensure()), lock_(std::in_place), state_(PyEval_SaveThread()) {}
    ~Thread() override {
        set_locked(true);
        lock_.reset();
        PyGILState_Release(ticket_);
    }

  private:
    void lock() override { take_gil(state_); }
    void unlock() override { PyEval_SaveThread(); }

    PyGILState_STATE ticket_;
    std::optional<Locked> lock_;  // so it holds the state lock whenever it is attached
    PyThreadState* state_;
};

std::unique_ptr<Host::Interpreter> Session::attach(int worker) {
    served_ = this;
    worker_ = worker;
    Instruments::of_this_thread = &instruments_;
#ifdef __linux__
    const std::string name = "starloom-" + (worker == kNoWorker ? "gc" : std::to_string(worker));
    pthread_setname_np(pthread_self(), name.c_str());
#endif
    auto thread = std::make_unique<Thread>();
    if (worker != kNoWorker) {
        thread_limits_changed();
        thread->set_locked(true);
        limit_library_threads(modules_seen_[worker]);
        thread->set_locked(false);
    }
    return thread;
}

// An import may have loaded another BLAS, and some thread limits are per thread.
void Session::limit_library_threads(Py_ssize_t& modules_seen) {
    static PyObject* modules = Py_NewRef(PyImport_GetModuleDict());
    if (PyDict_GET_SIZE(modules) == modules_seen) return;
    modules_seen = PyDict_GET_SIZE(modules);
    const bool on_worker = &modules_seen != &modules_seen_.back();
    try {
        limit_threads_(on_worker);
    } catch (nb::python_error& error) {
        if (!on_worker) throw;
        error.discard_as_unraisable(limit_threads_);
    }
}

Outcome Session::run(Work& work, int worker, Interpreter& interpreter) {
    Job& job = static_cast<Job&>(work);
    if (thread_limits_changed() && worker != kNoWorker && !simulator_) {
        const bool was_locked = interpreter.locked();
        interpreter.set_locked(true);
        limit_library_threads(modules_seen_[worker] = 0);
        interpreter.set_locked(was_locked);
    }
    if (!job.first_writes.empty() && executor_->place_of(worker) == kHost && !job.cancelled)
        job.first_writes.start();
    if (!job.interpreted && !job.cancelled && !job.obstacle() && !job.refusal) {
        if (!job.body) return {};
        if (executor_->place_of(worker) != kHost || devices_.hold_data_of(job)) {
            job.c_call.reset();
        } else if (job.invoke_native()) {
            return {};
        }
    }
    interpreter.set_locked(true);
    return run_locked(job, worker);
}

Outcome Session::run_locked(Job& job, int worker) {
    if (!job.body) {
        pending_writes_.remove(job.description);
        return {.fault = job.obstacle() ? job.make_fault(job.obstacle()) : Fault()};
    }
    Future& future = job.future();
    prefetch(&future, sizeof future);
    for (const Node& node : job.description.nodes) prefetch(node.object, 128);
    const int place = executor_->place_of(worker);
    Outcome outcome{.result = &future};
    nb::object exception = exception_from([&] {
        if (job.cancelled) {
            if (!future.done()) {
                future.set(State::Cancelled, nb::none(), hook("cancellation")(job.site()));
            }
            job.report_skip();
        } else if (nb::handle cause = job.obstacle()) {
            job.skipped = true;
            future.set(State::Skipped, hook("dependency_error")(job.site(), cause),
                       nb::borrow(cause));
            job.report_skip();
        } else if (job.refusal) {
            raise(job.refusal);
        } else if (job.c_call) {
            job.result = job.native_result();
        } else if (place != kHost) {
            gil_sharing_.time_body([&] { launch(job, place, outcome); });
        } else {
            if (worker != kNoWorker) limit_library_threads(modules_seen_[worker]);
            running_ = &job;
            job.reopen(this);
            bind_profile(job);
            const bool may_fetch = recorder_ && worker != kNoWorker && devices_.hold_data_of(job);
            const Clock::time_point entered = may_fetch ? Clock::now() : Clock::time_point();
            nb::object result = gil_sharing_.time_body([&] {
                InsideTask inside(kCpuKind);
                Delivery delivery(job.current(), &job, &reductions_, &devices_);
                return job.invoke(delivery, kCpuKind, this, outcome.result_bytes);
            });
            if (job.on_result) result = job.on_result(result);
            if (!job.result) job.result = std::move(result);
            outcome.deferred = job.deferred;
            if (may_fetch)
                executor_->record_pause(worker, Recorder::Pause::Transfer, entered,
                                        time_point(job.start_ns));
        }
    });
    running_ = nullptr;
    job.deferred = outcome.deferred;
    // A body that forked has returned in the child, where there is nothing to go back to.
    if (inherited()) _exit(exception ? 1 : 0);
    if (outcome.retry_at) return outcome;
    pending_writes_.remove(job.description);
    if (job.reopened) pending_writes_.remove(*job.reopened);
    if (outcome.result_bytes >= MemoryAllowance::kSmallestCounted) trim_heaps(outcome.result_bytes);

    nb::object combining = exception_from([&] { reductions_.leave(job, *executor_, devices_); });
    if (exception || combining) fail(job, exception ? exception : combining);
    if (future.cause && !outcome.deferred)
        return {.fault = job.make_fault(future.cause), .in_flight = outcome.in_flight};
    return outcome;
}

void Session::bind_profile(Job& job) {
    if (!job.description.binds_late || !job.profile) return;
    Profile& actual = profiles_.of(job, true);
    if (&actual == job.chosen_from) return;
    executor_->with_engine([&](Engine& engine) {
        engine.reprofile(job, actual);
        if (job.option) job.predicted_s = job.option->predicted_s();
    });
}

// glibc gives each worker a heap that keeps its largest size, which with many workers adds up to
// several times the results that are alive. While producers are being held back, they have the time
// to fault pages in again.
void Session::trim_heaps([[maybe_unused]] int64_t result_bytes) {
#ifdef __GLIBC__
    if ((bytes_since_trim_ += result_bytes) < MemoryAllowance::kBytes / 2) return;
    bytes_since_trim_ = 0;
    if (!executor_->with_engine([](Engine& engine) { return engine.backlog().holds_tasks(); }))
        return;
    WithoutGil unlocked;
    malloc_trim(0);
#endif
}

// A task whose input was lost with another task's failure is that failure's victim, not a new one.
void Session::fail(Job& job, nb::handle exception) {
    nb::object cause = nb::none();
    bool victim = false;
    exception_from([&] {
        victim = nb::cast<bool>(hook("follows_from_failure")(exception));
        cause = hook("failure")(job.site(), exception);
    });
    job.failed = true;
    if (job.future().state != State::Pending) return;
    if (!victim) {
        failures_.emplace(job.sequence, job.future_object);
        if (!cause.is_none()) failures_by_cause_.emplace(cause.ptr(), job.sequence);
    }
    job.future().set(victim ? State::Skipped : State::Failed, nb::borrow(exception), cause);
}

void Session::retire(Work& work) {
    Job::Owner job(static_cast<Job*>(&work));
    announce(*job);
    buffers_.remove(*job);
    pending_writes_.remove(job->description);
}

void Session::announce(Job& job) {
    job.publish_result();
    if (!std::exchange(job.watched, false) || !job.future().callbacks) return;
    callbacks_due_.push_back(job.future_object);
    executor_->summon_collector();
}

void Session::retire_finished() {
    std::vector<Work*> finished;
    executor_->take_unretired(finished);
    retire_all(finished);
}

void Session::retire_all(const std::vector<Work*>& finished) {
    // Dropping references can run Python and let a waiter go on, so announce them all first.
    constexpr size_t kAhead = 4;
    auto prefetch_ahead_of = [&](size_t i) {
        if (i + 2 * kAhead < finished.size()) prefetch(finished[i + 2 * kAhead], sizeof(Job));
        if (i + kAhead < finished.size()) prefetch(finished[i + kAhead]->companion, sizeof(Future));
    };
    for (size_t i = 0; i < finished.size(); ++i) {
        prefetch_ahead_of(i);
        announce(static_cast<Job&>(*finished[i]));
    }
    for (size_t i = 0; i < finished.size(); ++i) {
        prefetch_ahead_of(i);
        retire(*finished[i]);
    }
    bury_faults();
}

// The program may drop an object that this worker made at any time, and nothing tells the worker.
bool Session::wants_tidying() const { return kMakersFreeObjects; }

void Session::tidy() {
    if (!free_handed_back()) PyErr_WriteUnraisable(nullptr);
}

void Session::collect() {
    retire_finished();
    if (calling_back_) return;  // in a simulation, a callback may wait
    calling_back_ = true;
    while (!callbacks_due_.empty()) {
        nb::object future = std::move(callbacks_due_.front());
        callbacks_due_.pop_front();
        as_future(future)->run_callbacks();
    }
    calling_back_ = false;
}

}  // namespace starloom
