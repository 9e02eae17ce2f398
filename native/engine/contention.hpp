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
    // Whether its calls in effect take turns, be it in the queue or at the interpreter's lock.
    bool takes_turns() const {
        if (verdict_ == Verdict::Exempt) return shares_one_core();
        return is_serial() || gains_little_;
    }
    // For a simulation, which measures nothing.
    void set(Verdict verdict) { verdict_ = verdict; }
    // Whether it should take part in a serial trial.
    bool is_candidate() const { return verdict_ == Verdict::Parallel && ways_[false].latest_s; }
    // Of one call that runs alone, roughly.
    double expected_s() const { return ways_[is_serial()].latest_s; }
    // Whether the next call can be trusted to be short, because the last one was too.
    bool stays_short() const { return expected_s() < kLongS && last_s_ < 4 * kLongS; }
    bool has_verdict() const { return ways_[true].latest_s || verdict_ != Verdict::Parallel; }

    // For a call that ran in parallel and whose CPU time was read. `running` calls were under way.
    // With `blocks`, another worker had long been waiting for the interpreter's lock at its end.
    void add_usage(double seconds, double cpu_s, int sleeps, int running, bool blocks);
    // For a call that has turned out too short for `add_usage`.
    void reconsider() { verdict_ = Verdict::Parallel; }
    // For every call, whether or not it is a sample.
    void note_duration(double seconds) { last_s_ = seconds, has_become_long_ &= seconds > kLongS; }
    // The models may not know that yet.
    bool has_become_long() const { return has_become_long_; }
    // Returns whether this has completed a trial of the way that it does not normally run.
    bool add(double share_s, bool was_serial);
    // The same for a serial call, as long as `needs_no_decision`.
    void add_to_measurement(double share_s, bool was_serial = true) {
        Way& way = ways_[was_serial];
        // A call that the system has interrupted must not decide.
        const bool is_outlier = was_serial && way.latest_s && share_s > kLargestStep * way.latest_s;
        outliers_ = is_outlier && share_s > kLongS ? outliers_ + 1 : 0;
        if (is_outlier) share_s = kLargestStep * way.latest_s;
        way.sum_s += share_s;
        credit_s_ += share_s;
        ++way.count;
    }
    // Whether `add` would end a measurement with this parallel call.
    bool is_last_sample(double share_s) const {
        return ways_[false].count + 1 >= kFewestCalls &&
               ways_[false].sum_s + share_s >= kShortestMeasurementS;
    }
    bool needs_no_decision() const {
        return is_serial() && stays_short() && !outliers_ &&
               ways_[true].sum_s < kShortestMeasurementS;
    }

    bool wants_trial() const;
    // There is nothing to try, but short calls still gain from taking turns with the program.
    void decide_for_one_worker();
    // Returns the total share after which the trial is given up.
    double begin_trial();
    // No calls were there to run beside each other.
    void abandon_trial();

  private:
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

    static constexpr double kShortestMeasurementS = 1e-3;
    static constexpr int kFewestCalls = 3;
    static constexpr double kLargestStep = 16;

    bool shares_one_core() const;
    bool start_serially_if_tiny(double share_s);
    void notice_change(double now_s);
    bool may_still_warm_up() const;
    void decide();

    Verdict verdict_ = Verdict::Parallel;
    bool gains_little_ = false;  // in parallel, at the last trial
    int tiny_calls_ = 0;         // in a row
    int outliers_ = 0;           // likewise
    bool has_become_long_ = false;
    double last_s_ = 0;
    Way ways_[2];  // parallel, serial
    double measurement_s_ = kShortestMeasurementS;
    double reference_s_ = 0;   // the winner's share when it won
    double credit_s_ = 0;      // the total share since the last trial began or ended
    double trial_loss_s_ = 0;  // against the usual way
    double interval_ = 0;      // between trials, in measurements
    struct {
        double calls = 0, seconds = 0, cpu_s = 0, share_s = 0, sleeps = 0;
    } usage_;  // sums in which older calls fade
    struct {
        double cpu_s = 0, share_s = 0, sleeps = 0;
    } beside_;  // of the calls that had others beside them; these fade slowly
};

}  // namespace starloom
