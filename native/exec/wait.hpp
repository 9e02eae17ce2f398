#pragma once

#include "exec/executor.hpp"

namespace starloom {

// One thread's wait for something in an executor. It listens from construction on, so the caller
// can sleep in short turns and look after signals between them.
class Wait {
  public:
    enum class For {
        Finish,      // `target` has finished or is cancelled
        Grant,       // `target`, a Hold, is granted
        Drain,       // all work submitted so far has finished
        Quiet,       // the same, or else nothing is left that can run
        Room,        // the unfinished work weighs `weight` at most
        Batch,       // no serial task is ready or running
        Collection,  // a whole collection has run
    };
    enum class Status { Done, NotYet, Deadlock };

    Wait(Executor& executor, For what, Task* target = nullptr, uint64_t weight = 0);
    ~Wait();
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

    bool is_done();
    // Call it without the interpreter's lock.
    Status sleep(Seconds longest);
    // How long this wait has gone on with nothing finishing.
    Seconds stalled_for();

  private:
    friend class Executor;
    friend class StandIn;

    // All under the executor's mutex.
    void count_finished(const Work& work) { remaining_ -= work.sequence < limit_; }
    void update(const Task* settled);
    bool can_never_end() const;
    bool needs(const Task& task) const;
    bool occupies_last_worker() const;

    // Constant.
    Executor& executor_;
    const For what_;
    const Task* const target_;  // may be freed once `done_`
    const std::thread::id thread_ = std::this_thread::get_id();
    const Clock::time_point began_ = Clock::now();

    // Guarded by the executor's mutex.
    uint64_t limit_ = 0;  // a sequence number, weight or collection number
    uint64_t remaining_ = 0;
    bool done_ = false;
    bool gave_up_ = false;
    std::condition_variable wakeup_;
};

}  // namespace starloom
