// The last step of a call, which needs the GIL: its future gets the result, its references are
// dropped, and its done callbacks run.
#pragma once

#include <deque>

#include "python/session/pending_arguments.hpp"

namespace starloom {

class Retirement {
  public:
    Retirement(Executor& executor, PendingArguments& arguments)
        : executor_(executor), arguments_(arguments) {}

    // These free the jobs, and leave their callbacks to `collect`.
    void retire(Work& work);
    void retire_all(const std::vector<Work*>& finished);
    // The same for the jobs that have finished on a worker without the GIL.
    void retire_finished();
    // The collector thread calls this, or in a simulation the thread that waits.
    void collect();

    // The job's future is about to get a done callback.
    void expect_callbacks(Job& job);
    bool has_seen_callbacks() const { return has_seen_callbacks_; }
    bool has_callbacks_due() const { return !callbacks_due_.empty(); }
    bool is_calling_back() const { return is_calling_back_; }

  private:
    void publish(Job& job);

    Executor& executor_;
    PendingArguments& arguments_;

    // Guarded by the GIL.
    std::deque<nb::object> callbacks_due_;  // futures
    bool is_calling_back_ = false;
    bool has_seen_callbacks_ = false;
};

}  // namespace starloom
