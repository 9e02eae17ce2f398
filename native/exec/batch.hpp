// The serial tasks that the program has submitted since it last let them run.
#pragma once

#include <atomic>
#include <cstdint>

namespace starloom {

// A submitting program needs the interpreter's lock too, and would fight with serial tasks as they
// would with each other. So they take turns: the serial queue is paused while the program submits,
// and the program waits once it has filled a batch. The executor's mutex guards all but `is_full_`.
class Batch {
  public:
    // Returns whether to pause the queue. `is_behind` says that an earlier task has yet to finish.
    bool add(double seconds, bool is_behind, bool for_caller, bool is_trial) {
        ++events_;
        seconds_ += seconds;
        for_caller_ &= for_caller && !is_trial;
        if (++tasks_ >= (for_caller_ ? kMostForCaller : kMostForWorker) ||
            seconds_ >= (is_trial ? kLongestInTrialS : kLongestS))
            set_full(true);
        return pauses_ |= is_behind;
    }
    bool is_full() const { return is_full_.load(std::memory_order_relaxed); }

    // The program waits for tasks, or runs one itself.
    void end() {
        ++events_;
        seconds_ = tasks_ = ticks_ = 0;
        pauses_ = for_caller_ = true;
        set_full(false);
    }

    // Called every millisecond while the queue is paused. Returns whether to resume it.
    bool tick() {
        if (events_ == events_seen_) {
            // The program does something else, such as waiting for an event that a task sets. It
            // may do so after each call, so later ones start at once, until they pile up again.
            end();
            pauses_ = false;
            return true;
        }
        events_seen_ = events_;
        if (++ticks_ >= kMostTicks) set_full(true);
        return ticks_ >= 2 * kMostTicks;  // if it has not waited by now, it may be unable to
    }

  private:
    // Few enough to stay in the cache. A worker needs more of them than the caller, to pay for
    // two switches of threads.
    static constexpr int kMostForWorker = 512;
    static constexpr int kMostForCaller = 32;
    static constexpr double kLongestS = 20e-3;
    static constexpr double kLongestInTrialS = 3e-3;
    static constexpr int kMostTicks = 8;

    void set_full(bool is_full) { is_full_.store(is_full, std::memory_order_relaxed); }

    std::atomic<bool> is_full_ = false;
    bool pauses_ = true;
    bool for_caller_ = true;
    int tasks_ = 0;
    int ticks_ = 0;
    double seconds_ = 0;
    uint64_t events_ = 0;
    uint64_t events_seen_ = 0;
};

}  // namespace starloom
