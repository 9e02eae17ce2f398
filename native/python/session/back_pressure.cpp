#include "python/session/back_pressure.hpp"

#include <cmath>

namespace starloom {
namespace {

constexpr size_t kRetirementBatch = 64;
// If several copies of this size were pending, each would need fresh pages.
constexpr int64_t kLargeCopy = 1 << 20;
// The program waits for a batch of serial tasks only while they make progress, and not for ever.
constexpr Seconds kBatchTurn{0.02};
constexpr int kMostBatchTurns = 4;

// It grows faster than the window, so that one long task can't let the window grow unchecked.
double window_patience_s(int doublings) { return std::max(0.1, std::ldexp(0.004, 2 * doublings)); }

}  // namespace

void BackPressure::after_submission(uint64_t pending, bool needs_gil, int64_t copied_bytes) {
    Executor& executor = core_.executor();
    if (pending <= window_ / 2) window_doublings_ = 0;
    // Large copies of lists are dropped at once, so that the next ones reuse their memory.
    const size_t batch = copied_bytes < MemoryAllowance::kSmallestCounted ? kRetirementBatch : 1;
    if (executor.unretired_count() >= batch) retirement_.retire_finished();

    if ((pending >> window_doublings_) > window_ || buffers_.due_for_check()) {
        make_room();
    } else if (executor.has_full_batch()) {
        wait_for_batch();
    } else if (needs_gil && copied_bytes >= kLargeCopy && !core_.simulator() &&
               gil_sharing_.is_turn_for_large_copy()) {
        Wait turn(executor, Wait::For::Room, nullptr, 0);
        gil_sharing_.note_turn(waiter_.may_block() &&
                               waiter_.wait_at_most(turn, GilSharing::kLongestTurn));
    } else if (needs_gil && gil_sharing_.is_workers_turn(executor, pending)) {
        Wait turn(executor, Wait::For::Room, nullptr, GilSharing::kLeftOver);
        gil_sharing_.note_turn(waiter_.may_block() &&
                               waiter_.wait_at_most(turn, GilSharing::kLongestTurn));
    } else if (!core_.simulator()) {
        gil_sharing_.after_submission(executor);
    }
}

void BackPressure::wait_for_batch() {
    Executor& executor = core_.executor();
    if (Activation::on_runtime_thread()) return;
    const bool may_block = waiter_.may_block();
    Wait batch(executor, Wait::For::Batch);  // this alone lets them start
    const Clock::time_point start = executor.now();
    for (int turn = 0; may_block && turn < kMostBatchTurns; ++turn) {
        if (waiter_.wait_at_most(batch, kBatchTurn) || batch.stalled_for() >= kBatchTurn) break;
    }
    executor.record_pause(Recorder::kProgram, Recorder::Pause::HeldBack, start, executor.now());
}

bool BackPressure::wait_for_weight(uint64_t weight, double patience_s) {
    Executor& executor = core_.executor();
    Wait room(executor, Wait::For::Room, nullptr, weight);
    const Clock::time_point start = executor.now();
    bool has_room;
    do {
        has_room = waiter_.wait_at_most(room, Waiter::kSignalInterval);
    } while (!has_room && room.stalled_for().count() <= patience_s);
    executor.record_pause(Recorder::kProgram, Recorder::Pause::HeldBack, start, executor.now());
    return has_room;
}

void BackPressure::make_room() {
    if (!waiter_.may_block()) return;
    Executor& executor = core_.executor();
    const uint64_t limit = window_ << window_doublings_;
    if (executor.pending_weight() > limit &&
        !wait_for_weight(limit / 2, window_patience_s(window_doublings_))) {
        ++window_doublings_;
    }

    retirement_.retire_finished();
    if (!buffers_.due_for_check()) return;
    if (!buffers_.exceed_allowance(0)) memory_doublings_ = 0;
    while (uint64_t pending = executor.pending_weight()) {
        if (!buffers_.exceed_allowance(memory_doublings_)) break;
        if (!wait_for_weight(pending * 3 / 4, MemoryAllowance::patience_s(memory_doublings_)))
            ++memory_doublings_;
        retirement_.retire_finished();
    }
}

}  // namespace starloom
