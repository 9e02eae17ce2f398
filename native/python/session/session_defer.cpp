// Jobs that outlive their bodies, such as a message that has been posted and has yet to arrive.
#include "python/session/session.hpp"

namespace starloom {

nb::object Session::defer() {
    if (!running_ || running_->deferred) {
        throw std::runtime_error("defer() is for a Python body on a CPU worker, and works once");
    }
    running_->deferred = true;
    return running_->future_object;
}

void Session::resume(Future& future, nb::handle error, nb::handle result, nb::handle cause) {
    if (!future.job || !std::exchange(future.job->deferred, false)) return;
    Job& job = *future.job;
    Session& session = *future.session;
    job.result = nb::borrow(result);
    Fault fault;
    if (!error.is_none() || !cause.is_none()) {
        // The job must not end while `fail` runs Python, so its worker has to see it as deferred.
        job.deferred = true;
        if (cause.is_none()) {
            session.fail(job, error);
        } else {
            future.set(Future::State::Skipped, hook("dependency_error")(job.site(), cause),
                       nb::borrow(cause));
        }
        if (!future.job) return;
        job.deferred = false;
        fault = job.make_fault(future.cause);
    }
    if (session.usable_executor().resume(job, std::move(fault))) session.retire_all({&job});
}

size_t Session::run_internal() {
    size_t count = 0;
    for (; Work* work = usable_executor().take_urgent(); ++count) {
        Outcome outcome = run_locked(static_cast<Job&>(*work), kNoWorker);
        if (executor_->finish_urgent(*work, outcome)) retire_all({work});
    }
    return count;
}

void Session::set_poll(nb::object poll) {
    poll_ = poll.is_none() ? nb::object() : poll;
    usable_executor().set_polling(poll_.is_valid());
}

void Session::poll() {
    nb::object poll = poll_;
    try {
        if (poll) poll();
    } catch (nb::python_error& error) {
        error.discard_as_unraisable(poll);
    }
}

}  // namespace starloom
