#pragma once

#include <atomic>
#include <chrono>

#include "engine/profile.hpp"
#include "engine/task.hpp"
#include "pool/spill.hpp"

namespace starloom {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline int64_t nanoseconds(Clock::time_point time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
}
inline Clock::time_point time_point(int64_t nanoseconds) {
    return Clock::time_point(std::chrono::nanoseconds(nanoseconds));
}

// When a thread of the program may run a task itself. A body that could wait for the program must
// not hold that up, unless the program is waiting for it anyway.
enum class CallerRuns : uint8_t { Never, IfAwaited, Always };

// A task that a worker runs. The submitter owns its fields until it is submitted, and its worker
// while it is Running. At all other times, and always for `state`, `cancelled` and `has_callbacks`,
// the executor's mutex guards them.
struct Work : Task {
    std::atomic<bool> finished{false};  // says without the mutex that its state is Finished
    mutable std::atomic<bool> is_recalled{
        false};                  // it should stop using the cores that it borrowed
    bool has_callbacks = false;  // so retire it without delay
    bool skipped = false;        // set by the host if it did not run the body
    bool joins_batch = false;    // the program submitted it, and can wait once the batch is full
    CallerRuns caller_runs = CallerRuns::Never;
    bool runs_at_call = false;    // the submitter offers to run it at once; see Executor::submit
    bool suits_stand_in = false;  // its body can't fail or block, and needs no worker's thread
    bool reads_usage = false;     // so `cpu_s` and `sleeps` are filled in
    bool blocks_others = false;   // it kept a worker waiting for the interpreter's lock
    bool is_cancellable = true;   // false if nothing could tell the program that it did not run
    bool counted = true;          // the user's own, not the runtime's bookkeeping
    bool touches_data = true;     // false if its accesses only order it
    std::unique_ptr<Spill::Claim> pages;

    int64_t start_ns = 0;  // of its body; zero if unknown
    int64_t end_ns = 0;

    // For a simulation.
    bool needs_futures = false;  // so the host must check that none of them was cancelled
    bool on_every_node = false;
    Places replayed_on = 0;  // the places where it is known to take `replayed_s`
    float replayed_s = kUnknown;

    // Filled in only while it is being recorded.
    bool estimated = false;  // `start_ns` and `end_ns` were not measured
    uint32_t site_number = 0;
    uint32_t sleeps = 0;
    float predicted_s = kUnknown;
    float cpu_s = kUnknown;
    int64_t submitted_ns = 0;
    int64_t ready_ns = 0;
    int64_t taken_ns = 0;
};

}  // namespace starloom
