#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

namespace starloom {

// Welford's sums, which subtract no large numbers from each other.
struct Moments {
    double count = 0;
    double mean = 0;
    double m2 = 0;

    void add(double value) {
        const double step = value - mean;
        mean += step / ++count;
        m2 += step * (value - mean);
    }
    double variance() const { return count > 0 ? m2 / count : 0; }
};

// Follows the duration of one kind of call.
//
// A sample far from the mean is held back. If more follow on the same side, the speed has changed,
// and they replace all that was known. If not, it counts as if it had been just inside the margin.
// So a rare spike changes little, while frequent ones widen the margin until they count in full.
class Estimator {
  public:
    // What has been learned since `take_updates` was last called.
    struct Update {
        Moments samples;
        bool replaces = false;
    };

    void seed(Moments stored) {
        if (stored.count > kMemory) stored = {kMemory, stored.mean, stored.variance() * kMemory};
        recent_ = stored;
    }

    bool known() const { return recent_.count > 0; }
    // Only the first call has been seen, which may have compiled something.
    bool provisional() const { return provisional_; }
    // The latest samples were faster than the mean allows.
    bool seems_too_high() const { return run_side_ < 0; }
    const Moments& recent() const { return recent_; }

    // Returns whether the estimate has jumped.
    bool add(double seconds) {
        const bool first = std::exchange(first_, false);
        if (!known() || provisional_) {
            // A first call can only overstate, so it still bounds the second.
            restart({1, provisional_ ? std::min(seconds, recent_.mean) : seconds, 0});
            provisional_ = first;
            return true;
        }
        const int side = side_of(seconds);
        cold_start_ = first && side > 0;
        if (cold_start_) return false;
        if (side != run_side_) end_run();
        if (side == 0) return accept(seconds), false;

        run_side_ = side;
        run_.add(seconds);
        // Noise only ever slows a task down, so much faster samples are believed sooner.
        const bool much_faster = run_.mean * 2 < recent_.mean;
        if (run_.count < (much_faster ? std::min(recent_.count, 3.0) : kLongestRun)) return false;
        restart(run_);
        update_.replaces = true;
        return true;
    }

    // With `last`, samples that are still held back are settled first.
    Update take_updates(bool last) {
        if (last) {
            if (std::exchange(cold_start_, false)) accept(recent_.mean + margin());
            end_run();
        }
        if (provisional_ && !last) return {};
        return std::exchange(update_, {});
    }

  private:
    static constexpr double kMemory = 64;  // samples; older ones fade, so slow drift is followed
    static constexpr double kLongestRun = 8;
    static constexpr double kRelativeMargin = 0.3;
    static constexpr double kClockJitterS = 100e-9;

    double margin() const {
        return std::max(kRelativeMargin * recent_.mean + kClockJitterS,
                        3 * std::sqrt(recent_.variance()));
    }

    int side_of(double seconds) const {
        const double step = seconds - recent_.mean;
        if (std::abs(step) <= kRelativeMargin * recent_.mean + kClockJitterS) return 0;
        if (seconds * 4 < recent_.mean) return -1;
        return std::abs(step) <= margin() ? 0 : step > 0 ? 1 : -1;
    }

    void accept(double seconds) {
        if (recent_.count >= kMemory) {
            recent_.m2 *= (kMemory - 1) / kMemory;
            recent_.count = kMemory - 1;
        }
        recent_.add(seconds);
        update_.samples.add(seconds);
    }

    void end_run() {
        const double reach = margin();
        const double clipped = std::clamp(run_.mean, recent_.mean - reach, recent_.mean + reach);
        for (int i = 0; i < run_.count; ++i) accept(clipped);
        run_ = {};
        run_side_ = 0;
    }

    void restart(Moments from) {
        update_.samples = recent_ = from;
        run_ = {};
        run_side_ = 0;
    }

    Moments recent_;
    Moments run_;
    Update update_;
    int run_side_ = 0;
    bool first_ = true;
    bool provisional_ = false;
    bool cold_start_ = false;
};

}  // namespace starloom
