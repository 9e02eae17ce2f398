// What calls cost, and which ways of running them are worth trying.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "engine/contention.hpp"
#include "engine/core_use.hpp"
#include "engine/estimator.hpp"

namespace starloom {

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();
constexpr double kNever = std::numeric_limits<double>::infinity();

struct Option;

// One implementation on one kind of hardware: its measured options, by the size of their arrays.
// It lets a size that was submitted before anything was known learn from its neighbours.
using Family = std::map<int64_t, const Option*>;

// One way to run the calls of a profile.
struct Option {
    enum class Trial : uint8_t { None, Reserved, Running };

    // Set by the driver before the profile is used.
    uint32_t id = 0;
    int hardware = 0;
    int implementation = 0;
    Family* family = nullptr;
    bool fixed = false;         // `prior_s` is the truth: it is neither tried nor learned
    double prior_s = kUnknown;  // predicted from other sizes
    double least_s = 0;         // what it takes at the least, going by other sizes
    double joules = kUnknown;   // beyond what the machine draws when idle
    Estimator time;

    Trial trial = Trial::None;
    int samples = 0;  // in this run; saturates
    bool stored = false;
    bool failed = false;
    double profile_spent_s = 0;  // as of its last use
    uint64_t profile_calls = 0;

    // The expected time, or unknown. It leaves out the rough guesses that scheduling falls back on.
    double predicted_s() const { return time.known() && !fixed ? time.recent().mean : prior_s; }
    // The engine calls this if it chose this option for a call that then runs another way.
    void withdraw() {
        if (trial == Trial::Running) trial = Trial::None;
    }
};

// The calls of one task with one footprint.
class Profile {
  public:
    int64_t bytes = 0;
    bool learns = true;
    // How many joules a second of one worker is worth. Infinite when only time counts.
    double worker_watts = kNever;
    std::vector<Option*> options;
    // For calls whose arrays are not known yet: what the last such call turned out to be.
    Profile* likely = nullptr;

    Contention contention;
    CoreUse core_use;

    // A recent `planning_seconds` on the CPUs, for threads that lack the driver's lock.
    std::atomic<float> published_s = 0;
    void publish(float seconds) {
        const float old = published_s.load(std::memory_order_relaxed);
        if (std::abs(seconds - old) > 0.02f * old)
            published_s.store(seconds, std::memory_order_relaxed);
    }

    // Scratch space for whoever counts pending calls.
    uint32_t tally = 0;

    Profile& resolved() { return likely ? *likely : *this; }

    // The option's expected time, or unknown if there is nothing to go by.
    double seconds(const Option& option) const {
        return option.time.known() && !option.fixed ? option.time.recent().mean : guess(option);
    }
    // The best option on that hardware, ignoring trials. Null if it has none there.
    Option* best(int hardware) const;
    // The time of the best option there, with a cautious guess if that is unknown.
    double planning_seconds(int hardware) const;
    // Whether some option's first measurement is under way.
    bool calibrating() const;

    // Whether the next call should run there to be measured. `extra_s` is what getting there costs.
    bool wants_trial(int hardware, double extra_s) const { return due(hardware, extra_s); }
    void reserve_trial(int hardware, double extra_s);
    // The engine calls this as a task starts, and `record` as it ends.
    Option* choose(int hardware);
    // `seconds` is unknown if the call was not timed. Returns whether an estimate has jumped.
    bool record(Option& option, double seconds, bool failed);

  private:
    double guess(const Option& option) const;
    double least_seconds(const Option& option) const;
    Option* due(int hardware, double extra_s) const;
    bool is_due(const Option& option, double extra_s) const;

    double spent_s_ = 0;
    uint64_t calls_ = 0;
};

}  // namespace starloom
