#include "engine/contention.hpp"

namespace starloom {
namespace {

constexpr double kTinyCallS = 20e-6;
constexpr double kWakingS = 3e-6;  // for each parallel call, and in no share
constexpr double kMargin = 1.05;
constexpr double kLittleGain = 1.5;
constexpr double kShortestWarmedUpS = 30e-6;
constexpr double kLongestTrialS = 16e-3;
constexpr double kLargestLossS = 0.75e-3;
// Handing a call to a worker and back takes the interpreter's lock for about this long.
constexpr double kTooShortForWorkersS = 8e-6;

bool serial_wins(double alone_s, double parallel_s) {
    // At a tie, short calls gain from the caller's help, and long ones from overlapping waits.
    return alone_s < Contention::kLongS ? alone_s < kMargin * (parallel_s + kWakingS)
                                        : kMargin * alone_s < parallel_s;
}

}  // namespace

void Contention::add_usage(double seconds, double cpu_s, int sleeps, int running, bool blocks) {
    auto blend = [](double& sum, double value) { sum = 0.75 * sum + value; };
    blend(usage_.seconds, seconds), blend(usage_.cpu_s, cpu_s), blend(usage_.calls, 1);
    blend(usage_.share_s, seconds / running), blend(usage_.sleeps, sleeps);
    if (running > 1 || blocks) {
        constexpr double kKept = 0.98;
        beside_ = {kKept * beside_.cpu_s + cpu_s, kKept * beside_.share_s + seconds / running,
                   kKept * beside_.sleeps + sleeps};
    }
    if (is_serial()) return;
    // Calls that fight for the lock often sleep, yet between them they keep a core busy.
    const bool waits = usage_.sleeps > std::max(4 * usage_.calls, usage_.seconds / 1e-3);
    const bool computes = usage_.cpu_s > 0.4 * usage_.share_s;
    const bool is_long = usage_.cpu_s > kLongS * usage_.calls || !computes;
    verdict_ = is_long && !(waits && computes) ? Verdict::Exempt : Verdict::Parallel;
}

// Pure Python gives up the lock only every 5 ms, so it seldom sleeps, but uses no second core.
bool Contention::shares_one_core() const {
    return beside_.cpu_s > 0.7 * beside_.share_s && beside_.cpu_s < 1.3 * beside_.share_s &&
           beside_.sleeps < beside_.cpu_s / 1.2e-3;
}

bool Contention::add(double share_s, bool was_serial) {
    Way& way = ways_[was_serial];
    if (!ways_[true].latest_s && !was_serial && start_serially_if_tiny(share_s)) return false;
    add_to_measurement(share_s, was_serial);
    // Nothing that was measured says anything about what the calls have become.
    if (outliers_ >= kFewestCalls) return *this = {}, has_become_long_ = true;
    if (way.count < kFewestCalls || way.sum_s < kShortestMeasurementS) return false;
    if (was_serial != is_serial())
        trial_loss_s_ += way.sum_s - way.count * ways_[is_serial()].best_s();
    measurement_s_ = way.sum_s;
    way.close();
    if (was_serial == is_serial()) return notice_change(way.best_s()), false;
    if (may_still_warm_up()) return false;
    if (is_serial() || is_candidate()) decide();
    return true;
}

// Workers that have slept start with cold caches and heaps, and often on one core between them.
// So a trial that is losing goes on for as long as it loses little.
bool Contention::may_still_warm_up() const {
    const double usual_s = ways_[is_serial()].best_s(), tried_s = ways_[!is_serial()].latest_s;
    const bool loses = is_serial() ? serial_wins(usual_s, tried_s) : !serial_wins(tried_s, usual_s);
    const bool is_first = credit_s_ < 1.5 * measurement_s_;
    return loses && usual_s > kShortestWarmedUpS && credit_s_ < kLongestTrialS &&
           (trial_loss_s_ < kLargestLossS || (is_first && usual_s < kLongS));
}

bool Contention::wants_trial() const {
    const bool may_lose =
        is_serial() ? ways_[true].best_s() > kTooShortForWorkersS : is_candidate();
    return may_lose && credit_s_ >= interval_ * measurement_s_;
}

void Contention::decide_for_one_worker() {
    ways_[!is_serial()] = ways_[is_serial()];
    verdict_ = expected_s() < kLongS ? Verdict::Serial : Verdict::Parallel;
    credit_s_ = 0;
}

double Contention::begin_trial() {
    credit_s_ = trial_loss_s_ = 0;
    return 8 * measurement_s_ + kLongestTrialS;
}

void Contention::abandon_trial() {
    ways_[false].sum_s = ways_[false].count = 0;
    interval_ = std::max(interval_, 32.0);
    credit_s_ = 0;
}

bool Contention::start_serially_if_tiny(double share_s) {
    tiny_calls_ = share_s < kTinyCallS ? tiny_calls_ + 1 : 0;
    if (tiny_calls_ < kFewestCalls) return false;
    verdict_ = Verdict::Serial;
    ways_[true].latest_s = reference_s_ = share_s;
    interval_ = 32;
    ways_[false] = {};
    return true;
}

void Contention::notice_change(double now_s) {
    if (now_s < 2 * reference_s_ && reference_s_ < 2 * now_s) return;
    reference_s_ = now_s;
    // Serial calls that are still faster than they were in parallel give no cause for a trial.
    if (now_s > kTinyCallS && (!is_serial() || now_s > ways_[false].latest_s)) interval_ = 0;
}

void Contention::decide() {
    const double usual_s = ways_[is_serial()].best_s(), tried_s = ways_[!is_serial()].latest_s;
    const double alone_s = is_serial() ? usual_s : tried_s;
    const double parallel_s = is_serial() ? tried_s : usual_s;
    const bool serial = serial_wins(alone_s, parallel_s);
    // A close or a new verdict is checked soon. In the end, trials lose about 1% of the time.
    const double lead = serial ? parallel_s / alone_s : alone_s / parallel_s;
    const bool is_new = serial != is_serial();
    const bool may_be_noise = is_new && alone_s > kShortestWarmedUpS && alone_s < kLongS;
    // A trial of long calls can't be cut short, so it loses more the clearer the verdict is.
    const double if_clear = serial && alone_s >= kLongS ? std::min(40 * lead, 128.0) : 32;
    const double soonest = lead > 1.5 && !may_be_noise ? if_clear : 4;
    // A trial of very short calls also loses what they save by running where they stand.
    const double dearness = serial && alone_s < kShortestWarmedUpS ? 3 : 1;
    interval_ = std::clamp(is_new ? 0 : 4 * dearness * interval_, soonest,
                           dearness * std::max(128.0, 100 * lead));
    gains_little_ = alone_s < kLittleGain * parallel_s;
    verdict_ = serial ? Verdict::Serial : Verdict::Parallel;
    ways_[serial].earlier_s = 0;
    reference_s_ = serial ? alone_s : parallel_s;
    credit_s_ = 0;
}

}  // namespace starloom
