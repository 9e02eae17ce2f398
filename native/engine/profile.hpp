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
#include "engine/relaxed.hpp"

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

// What a plan needs to know of a profile on one kind of hardware.
struct Quote {
    double seconds = 0;
    double joules = 0;
    // The next call should run there to be measured, if getting there costs at most this.
    double trial_within_s = -kNever;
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
    std::atomic<Profile*> likely = nullptr;

    Contention contention;
    CoreUse core_use;

    // By place: recent quotes, for threads that lack the driver's lock; see Platform::publish.
    struct Published {
        Relaxed<double> seconds, joules, trial_within_s;
    };
    std::vector<Published> published;

    // Scratch space for whoever counts pending calls.
    uint32_t tally = 0;

    Profile& resolved() {
        Profile* other = likely.load(std::memory_order_acquire);
        return other ? *other : *this;
    }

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

    Quote quote(int hardware) const;
    double trial_within_s(int hardware) const;  // see Quote
    void reserve_trial(int hardware);
    // The engine calls this as a task starts, and `record` as it ends.
    Option* choose(int hardware);
    // `seconds` is unknown if the call was not timed. Returns whether an estimate has jumped.
    bool record(Option& option, double seconds, bool failed);

  private:
    double guess(const Option& option) const;
    double least_seconds(const Option& option) const;
    Option* due(int hardware) const;
    double trial_within_s(const Option& option) const;

    double spent_s_ = 0;
    uint64_t calls_ = 0;
};

}  // namespace starloom
