#include "engine/profile.hpp"

namespace starloom {
namespace {

constexpr double kNothingKnownS = 1e-3;
constexpr double kSimilarSize = 1.3;
// An option that looks worse is tried again once the others have run this many calls, and for so
// many times what the trial would cost. An estimate made of few samples is doubted more, above all
// if it keeps a whole device idle.
constexpr uint64_t kCallsBetweenRetries = 64;
constexpr double kFewSamples = 16;
constexpr double kPatienceWithDevice = 2;
constexpr double kPatienceWithImplementation = 8;
constexpr double kPatienceWhenSure = 100;

double ratio(int64_t a, int64_t b) { return (a + 1.0) / (b + 1.0); }

}  // namespace

double Profile::guess(const Option& option) const {
    if (option.fixed || !option.family || option.family->empty()) return option.prior_s;
    auto nearest = option.family->lower_bound(bytes);
    if (nearest == option.family->end() ||
        (nearest != option.family->begin() &&
         ratio(bytes, std::prev(nearest)->first) < ratio(nearest->first, bytes))) {
        --nearest;
    }
    const double scale = ratio(bytes, nearest->first);
    const bool similar = scale < kSimilarSize && scale * kSimilarSize > 1;
    if (!similar && !std::isnan(option.prior_s)) return option.prior_s;
    return nearest->second->time.recent().mean * scale;
}

// No call is taken to be faster than a smaller one. Two are asked, since one may have compiled.
double Profile::least_seconds(const Option& option) const {
    if (!option.family) return option.least_s;
    auto smaller = option.family->upper_bound(bytes);
    double least = kNever;
    for (int asked = 0; asked < 2 && smaller != option.family->begin(); ++asked) {
        const Estimator& time = (--smaller)->second->time;
        least = std::min(least, time.recent().mean);
        if (!time.provisional() || asked == 1) return std::max(least, option.least_s);
    }
    return option.least_s;
}

Option* Profile::best(int hardware) const {
    if (options.size() == 1) return options[0]->hardware == hardware ? options[0] : nullptr;
    Option* best = nullptr;
    double best_cost = kNever;
    for (Option* option : options) {
        if (option->hardware != hardware) continue;
        double cost = seconds(*option);
        if (option->joules >= 0) cost += option->joules / worker_watts;
        if (std::isnan(cost)) cost = kNever;
        if (!best || cost < best_cost) best = option, best_cost = cost;
    }
    return best;
}

double Profile::planning_seconds(int hardware) const {
    const Option* option = best(hardware);
    if (const double known = option ? seconds(*option) : kUnknown; known >= 0) return known;
    double slowest = kUnknown;
    for (const Option* other : options) slowest = std::fmax(slowest, seconds(*other));
    return slowest >= 0 ? 4 * slowest : kNothingKnownS;
}

bool Profile::calibrating() const {
    return std::ranges::any_of(options, [](const Option* option) {
        return option->trial != Option::Trial::None && !option->time.known();
    });
}

Quote Profile::quote(int hardware) const {
    const Option* option = best(hardware);
    return {planning_seconds(hardware), option && option->joules > 0 ? option->joules : 0,
            trial_within_s(hardware)};
}

double Profile::trial_within_s(const Option& option) const {
    if (option.fixed || option.trial != Option::Trial::None) return -kNever;
    if (option.time.seems_too_high()) return kNever;
    const bool is_new = !option.stored && !option.failed && option.samples < 2;
    const bool is_recent = calls_ - option.profile_calls < kCallsBetweenRetries;
    if (!is_new && is_recent) return -kNever;

    double best_other = kUnknown;
    bool has_sibling = false;
    for (const Option* other : options) {
        if (other == &option) continue;
        best_other = std::fmin(best_other, seconds(*other));
        has_sibling |= other->hardware == option.hardware;
    }
    if (is_new && !(least_seconds(option) > best_other)) return kNever;
    if (is_recent) return -kNever;

    const double patience = option.failed || option.time.recent().count >= kFewSamples
                                ? kPatienceWhenSure
                            : has_sibling ? kPatienceWithImplementation
                                          : kPatienceWithDevice;
    return (spent_s_ - option.profile_spent_s) / patience - std::fmax(seconds(option), best_other);
}

double Profile::trial_within_s(int hardware) const {
    double most = -kNever;
    if (!learns || options.size() < 2) return most;
    for (const Option* option : options) {
        if (option->hardware == hardware) most = std::max(most, trial_within_s(*option));
    }
    return most;
}

Option* Profile::due(int hardware) const {
    if (!learns || options.size() < 2) return nullptr;
    for (Option* option : options) {
        if (option->hardware == hardware && trial_within_s(*option) >= 0) return option;
    }
    return nullptr;
}

void Profile::reserve_trial(int hardware) {
    if (Option* option = due(hardware)) option->trial = Option::Trial::Reserved;
}

Option* Profile::choose(int hardware) {
    if (options.size() == 1) return best(hardware);
    auto reserved = std::ranges::find_if(options, [&](const Option* option) {
        return option->hardware == hardware && option->trial == Option::Trial::Reserved;
    });
    Option* trial = reserved != options.end() ? *reserved : due(hardware);
    if (!trial) return best(hardware);
    trial->trial = Option::Trial::Running;
    return trial;
}

bool Profile::record(Option& option, double seconds, bool failed) {
    option.withdraw();
    option.failed |= failed;
    const bool timed = seconds >= 0;
    if (options.size() > 1) {
        if (const double spent = timed ? seconds : this->seconds(option); spent > 0) {
            spent_s_ += spent;
        }
        option.profile_spent_s = spent_s_;
        option.profile_calls = ++calls_;
    }
    if (!timed) return false;
    option.samples += option.samples < std::numeric_limits<int>::max();
    if (!learns || option.fixed) return false;
    const bool jumped = option.time.add(seconds);
    if (option.samples == 1 && option.family) (*option.family)[bytes] = &option;
    return jumped;
}

}  // namespace starloom
