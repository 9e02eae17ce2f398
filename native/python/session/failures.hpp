// The failed tasks that the program has not been told of yet.
#pragma once

#include <map>
#include <unordered_map>

#include "python/calls/job.hpp"

namespace starloom {

class Failures {
  public:
    // Ends the job's future with this exception. A task whose input was lost in another task's
    // failure counts as skipped, so that each failure is reported once.
    void add(Job& job, nb::handle exception) {
        nb::object cause = nb::none();
        bool skipped = false;
        exception_from([&] {
            skipped = nb::cast<bool>(hook("follows_from_failure")(exception));
            cause = hook("failure")(job.site(), exception);
        });
        job.failed = true;
        if (job.future().state != Future::State::Pending) return;
        if (!skipped) {
            futures_.emplace(job.sequence, job.future_object);
            if (!cause.is_none()) sequence_by_cause_.emplace(cause.ptr(), job.sequence);
        }
        job.future().set(skipped ? Future::State::Skipped : Future::State::Failed,
                         nb::borrow(exception), cause);
    }

    size_t size() const { return futures_.size(); }
    nb::list futures() const {
        nb::list all;
        for (const auto& [sequence, future] : futures_) all.append(future);
        return all;
    }
    nb::object future_with(PyObject* cause) const {
        auto known = sequence_by_cause_.find(cause);
        return known == sequence_by_cause_.end() ? nb::none() : futures_.at(known->second);
    }

    // Removes the first failure in program order and returns its exception, or None.
    nb::object take_first() {
        if (futures_.empty()) return nb::none();
        nb::object future = std::move(futures_.extract(futures_.begin()).mapped());
        sequence_by_cause_.erase(as_future(future)->cause);
        return nb::borrow(as_future(future)->value);
    }
    void remove(PyObject* cause) {
        if (auto known = sequence_by_cause_.extract(cause)) futures_.extract(known.mapped());
    }
    // The program has been given the failure with this cause, or an error that follows from it.
    void mark_seen(PyObject* cause) {
        if (const nb::object listener = on_seen_) listener(nb::handle(cause));
        remove(cause);
    }
    // The listener, which may be null, gets each cause that is marked as seen.
    void set_listener(nb::object on_seen) { on_seen_ = std::move(on_seen); }

  private:
    // Guarded by the GIL.
    std::map<uint64_t, nb::object> futures_;  // by sequence number
    std::unordered_map<PyObject*, uint64_t> sequence_by_cause_;
    nb::object on_seen_;
};

}  // namespace starloom
