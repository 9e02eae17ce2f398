// Learns whether the calls of one profile gain from running beside each other.
#pragma once

#include <algorithm>
#include <cstdint>

namespace starloom {

// Short NumPy calls release the interpreter's lock too briefly for another thread to gain, and each
// hand-over costs more than the call. No rule tells such bodies from others, so both ways are
// measured. A call's *share* is its duration, with each moment divided among the calls that were
// running. The way with the smaller mean share wins, and the other is tried again now and then.
class Contention {
  public:
    enum class Verdict : uint8_t {
        Parallel,
        Serial,
        Exempt,  // long calls that seldom wait, or seldom compute: a trial could only lose
    };

    // Reading a thread's CPU time takes system calls, which only a body this long can hide.
    static constexpr double kLongS = 200e-6;

    Verdict verdict() const { return verdict_; }
    bool is_serial() const { return verdict_ == Verdict::Serial; }
    // For a simulation, which measures nothing.
    void set(Verdict verdict) { verdict_ = verdict; }
    // Whether it should take part in a serial trial.
    bool is_candidate() const { return verdict_ == Verdict::Parallel && ways_[false].latest_s; }
    // Of one call that runs alone, roughly.
    double expected_s() const { return ways_[is_serial()].latest_s; }

    // For a call that ran in parallel and whose CPU time was read. `running` calls were under way.
    void add_usage(double seconds, double cpu_s, int sleeps, int running) {
        auto blend = [](double& sum, double value) { sum = 0.75 * sum + value; };
        blend(usage_.seconds, seconds), blend(usage_.cpu_s, cpu_s), blend(usage_.calls, 1);
        blend(usage_.share_s, seconds / running), blend(usage_.sleeps, sleeps);
        if (is_serial()) return;
        // Calls that fight for the lock often sleep, yet between them they keep a core busy.
        const bool waits = usage_.sleeps > std::max(4 * usage_.calls, usage_.seconds / 1e-3);
        const bool computes = usage_.cpu_s > 0.4 * usage_.share_s;
        const bool is_long = usage_.cpu_s > kLongS * usage_.calls || !computes;
        verdict_ = is_long && !(waits && computes) ? Verdict::Exempt : Verdict::Parallel;
    }
    // For a call that has turned out too short for `add_usage`.
    void reconsider() { verdict_ = Verdict::Parallel; }

    // Returns whether this has completed a measurement of the way that it does not normally run.
    bool add(double share_s, bool was_serial) {
        Way& way = ways_[was_serial];
        if (!ways_[true].latest_s && !was_serial && start_serially_if_tiny(share_s)) return false;
        // A call that the system has interrupted must not decide. A real change still gets through.
        if (was_serial && way.latest_s) share_s = std::min(share_s, kLargestStep * way.latest_s);
        way.sum_s += share_s;
        credit_s_ += share_s;
        if (++way.count < kFewestCalls || way.sum_s < kShortestMeasurementS) return false;
        measurement_s_ = way.sum_s;
        way.close();
        if (was_serial == is_serial()) return notice_change(way.best_s()), false;
        if (is_serial() || is_candidate()) decide();
        return true;
    }

    bool wants_trial() const {
        return (is_serial() || is_candidate()) && credit_s_ >= interval_ * measurement_s_;
    }
    // There is nothing to try, but short calls still gain from taking turns with the program.
    void decide_for_one_worker() {
        ways_[!is_serial()] = ways_[is_serial()];
        verdict_ = expected_s() < kLongS ? Verdict::Serial : Verdict::Parallel;
        credit_s_ = 0;
    }
    // Returns the total share after which the trial is given up.
    double begin_trial() {
        credit_s_ = 0;
        return 8 * measurement_s_;
    }

  private:
    static constexpr int kFewestCalls = 3;
    static constexpr double kShortestMeasurementS = 1e-3;
    static constexpr double kTinyS = 20e-6;
    static constexpr double kWakingS = 3e-6;  // for each parallel call, and in no share
    static constexpr double kLargestStep = 16;
    static constexpr double kMargin = 1.05;

    struct Way {
        double sum_s = 0;
        int count = 0;
        double latest_s = 0;  // the mean share in the last measurement; zero if there was none
        double earlier_s = 0;

        void close() {
            earlier_s = latest_s;
            latest_s = sum_s / count;
            sum_s = count = 0;
        }
        // Noise only ever slows a call down.
        double best_s() const { return earlier_s ? std::min(latest_s, earlier_s) : latest_s; }
    };

    bool start_serially_if_tiny(double share_s) {
        tiny_calls_ = share_s < kTinyS ? tiny_calls_ + 1 : 0;
        if (tiny_calls_ < kFewestCalls) return false;
        verdict_ = Verdict::Serial;
        ways_[true].latest_s = reference_s_ = share_s;
        interval_ = 32;
        ways_[false] = {};
        return true;
    }

    void notice_change(double now_s) {
        if (now_s < 2 * reference_s_ && reference_s_ < 2 * now_s) return;
        reference_s_ = now_s;
        if (now_s > kTinyS) interval_ = 0;
    }

    void decide() {
        const double usual_s = ways_[is_serial()].best_s(), tried_s = ways_[!is_serial()].latest_s;
        const double alone_s = is_serial() ? usual_s : tried_s;
        const double parallel_s = is_serial() ? tried_s : usual_s;
        // At a tie, short calls gain from the caller's help, and long ones from overlapping waits.
        const bool serial = alone_s < kLongS ? alone_s < kMargin * (parallel_s + kWakingS)
                                             : kMargin * alone_s < parallel_s;
        // A close or a new verdict is checked soon. In the end, trials lose about 1% of the time.
        const double lead = serial ? parallel_s / alone_s : alone_s / parallel_s;
        const double later = serial == is_serial() ? 4 * interval_ : 0;
        interval_ = std::clamp(later, lead > 1.5 ? 32.0 : 4.0, std::max(128.0, 100 * lead));
        verdict_ = serial ? Verdict::Serial : Verdict::Parallel;
        ways_[serial].earlier_s = 0;
        reference_s_ = serial ? alone_s : parallel_s;
        credit_s_ = 0;
    }

    Verdict verdict_ = Verdict::Parallel;
    int tiny_calls_ = 0;  // in a row
    Way ways_[2];         // parallel, serial
    double measurement_s_ = kShortestMeasurementS;
    double reference_s_ = 0;  // the winner's share when it won
    double credit_s_ = 0;     // the total share since the last trial
    double interval_ = 0;     // between trials, in measurements
    struct {
        double calls = 0, seconds = 0, cpu_s = 0, share_s = 0, sleeps = 0;
    } usage_;  // sums in which older calls fade
};

}  // namespace starloom
