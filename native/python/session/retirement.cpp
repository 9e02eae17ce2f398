#include "python/session/retirement.hpp"

namespace starloom {

void Retirement::publish(Job& job) {
    job.publish_result();
    if (!std::exchange(job.has_callbacks, false) || !job.future().callbacks) return;
    callbacks_due_.push_back(job.future_object);
    executor_.wake_collector();
}

void Retirement::retire(Work& work) {
    Job::Owner job(static_cast<Job*>(&work));
    publish(*job);
    arguments_.buffers.remove(*job);
    arguments_.writes.remove(job->description);
}

void Retirement::retire_all(const std::vector<Work*>& finished) {
    constexpr size_t kAhead = 4;
    auto prefetch_ahead_of = [&](size_t i) {
        if (i + 2 * kAhead < finished.size()) prefetch(finished[i + 2 * kAhead], sizeof(Job));
        if (i + kAhead < finished.size())
            prefetch(finished[i + kAhead]->prefetch_hint, sizeof(Future));
    };
    // Dropping references can run Python and let a waiter go on, so all are published first.
    for (size_t i = 0; i < finished.size(); ++i) {
        prefetch_ahead_of(i);
        publish(static_cast<Job&>(*finished[i]));
    }
    for (size_t i = 0; i < finished.size(); ++i) {
        prefetch_ahead_of(i);
        retire(*finished[i]);
    }
    free_dropped_faults();
}

void Retirement::retire_finished() {
    std::vector<Work*> finished;
    executor_.take_unretired(finished);
    retire_all(finished);
}

void Retirement::collect() {
    retire_finished();
    if (is_calling_back_) return;  // in a simulation, a callback that waits comes back here
    is_calling_back_ = true;
    while (!callbacks_due_.empty()) {
        nb::object future = std::move(callbacks_due_.front());
        callbacks_due_.pop_front();
        as_future(future)->run_callbacks();
    }
    is_calling_back_ = false;
}

void Retirement::expect_callbacks(Job& job) {
    has_seen_callbacks_ = true;
    executor_.expect_callbacks(job);
}

}  // namespace starloom
