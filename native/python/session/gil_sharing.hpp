// Makes a submitting loop share the GIL with the workers.
#pragma once

#include <algorithm>

#include "exec/executor.hpp"
#include "python/python.hpp"

namespace starloom {

// CPython leaves a waiting thread 5 ms without the GIL. Workers whose bodies release it would idle
// that long after every task, so the submitter steps aside for them. For tiny bodies a switch of
// threads costs more than the task, so they take turns in batches that fit in the cache.
class GilSharing {
  public:
    template <class Body>
    auto time_body(Body&& body) {
        struct Timer {
            GilSharing& sharing;
            Clock::time_point start;
            ~Timer() {
                --sharing.bodies_running_;
                if (start != Clock::time_point()) sharing.record(Clock::now() - start);
            }
        };
        ++bodies_running_;
        const bool timed = long_votes_ > 0 || ++untimed_ % 16 == 0;
        Timer timer{*this, timed ? Clock::now() : Clock::time_point()};
        return body();
    }

    void after_submission(const Executor& executor) {
        if (long_votes_ < kMaxVotes / 2 || !holds_gil()) return;
        const bool worker_waits = executor.interpreter_waiters() > 0;
        if (!worker_waits && !bodies_running_) return;
        // A worker that waits inside a body can't be seen, so step aside as often as one may.
        const Seconds interval = worker_waits ? kMinInterval : std::max(typical_ / 4, kMinInterval);
        if (Clock::now() - stepped_aside_ < interval) return;
        {
            WithoutGil unlocked;
            // Letting go is not enough: this thread would have it back before a waiter woke up.
            std::this_thread::sleep_for(std::chrono::microseconds(1));
        }
        stepped_aside_ = Clock::now();
    }

    // Whether the submitter should now wait for the workers. They can't run tiny ones while the
    // submitter keeps going.
    bool is_workers_turn(const Executor& executor, uint64_t pending) {
        return ++since_turn_ >= kBatch << fruitless_turns_ && pending >= kBatch + kLeftOver &&
               long_votes_ < kMaxVotes / 2 && holds_gil() && executor.interpreter_waiters() > 0;
    }
    bool is_turn_for_large_copy() { return ++since_turn_ >= 1u << fruitless_turns_ && holds_gil(); }
    // A turn is fruitless if tasks are held up by something slow, which is no reason to stop.
    void note_turn(bool caught_up) {
        since_turn_ = 0;
        fruitless_turns_ = caught_up ? 0 : std::min(fruitless_turns_ + 1, 7);
    }
    static constexpr uint64_t kLeftOver = 128;  // tasks, at the end of a turn
    static constexpr Seconds kLongestTurn{5e-3};

  private:
    static constexpr uint64_t kBatch = 1024;
    static constexpr Seconds kLongBody{30e-6};
    static constexpr Seconds kMinInterval{100e-6};
    static constexpr int kMaxVotes = 8;

    // Votes rather than a mean, because a tiny body that loses the GIL seems to take 5 ms.
    void record(Seconds duration) {
        const bool is_long = duration > kLongBody;
        long_votes_ = std::clamp(long_votes_ + (is_long ? 4 : -1), 0, kMaxVotes);
        if (is_long) typical_ = std::min(duration, typical_ * 1.25);
    }

    // Guarded by the GIL.
    int bodies_running_ = 0;
    int long_votes_ = kMaxVotes / 2;
    unsigned untimed_ = 0;
    uint64_t since_turn_ = 0;
    int fruitless_turns_ = 0;
    Seconds typical_{1e-3};
    Clock::time_point stepped_aside_;
};

}  // namespace starloom
