#include <doctest/doctest.h>

#include <deque>
#include <functional>
#include <random>

#include "engine/profile.hpp"
#include "sched/prices.hpp"

using namespace starloom;
using doctest::Approx;

namespace {

void add(Estimator& estimator, int count, double seconds) {
    for (int i = 0; i < count; ++i) estimator.add(seconds);
}

// One option for each of some hardware, and a scheduler that always takes the fastest.
struct Calls {
    explicit Calls(std::initializer_list<int> hardware) {
        for (int number : hardware) {
            profile.options.push_back(&options.emplace_back());
            options.back().hardware = number;
            options.back().implementation = static_cast<int>(options.size()) - 1;
        }
    }

    // Returns the implementation that ran.
    int run(const std::function<double(int implementation)>& seconds) {
        int hardware = 0;
        for (const Option& option : options) {
            if (profile.planning_seconds(option.hardware) < profile.planning_seconds(hardware)) {
                hardware = option.hardware;
            }
        }
        for (const Option& option : options) {
            if (profile.trial_within_s(option.hardware) >= 0) hardware = option.hardware;
        }
        Option& chosen = *profile.choose(hardware);
        profile.record(chosen, seconds(chosen.implementation), false);
        return chosen.implementation;
    }

    std::deque<Option> options;
    Profile profile;
};

}  // namespace

TEST_CASE("the mean and deviation are exact where sums of squares would cancel") {
    Estimator estimator;
    estimator.add(1e9);
    for (int i = 0; i < 1000; ++i) estimator.add(1e9 + (i % 2 ? 1 : -1));
    const Moments all = estimator.take_updates(true).samples;
    CHECK(all.count == 1000);
    CHECK(all.mean - 1e9 == Approx(0).epsilon(1e-3));
    CHECK(all.variance() == Approx(1).epsilon(1e-3));
}

TEST_CASE("a first call is believed only until a second") {
    Estimator estimator;
    estimator.add(5);
    CHECK((estimator.provisional() && estimator.recent().mean == 5));
    estimator.add(1);
    CHECK((!estimator.provisional() && estimator.recent().mean == 1));

    Estimator next_run;
    next_run.seed({10, 1, 0});
    next_run.add(5);
    next_run.add(1);
    CHECK(next_run.take_updates(true).samples.mean == 1);
}

TEST_CASE("isolated spikes barely count") {
    Estimator estimator;
    for (int i = 1; i <= 1000; ++i) {
        estimator.add(i % 20 == 0 ? 400 : 1);
        CHECK(estimator.recent().mean < 1.05);
    }
}

TEST_CASE("a duration that really varies is learned in full") {
    Estimator estimator;
    std::mt19937 random(1);
    double total = 0;
    for (int i = 0; i < 2000; ++i) {
        estimator.add(std::uniform_real_distribution(1.0, 9.0)(random));
        if (i >= 1000) total += estimator.recent().mean;
    }
    CHECK(total / 1000 == Approx(5).epsilon(0.1));
}

TEST_CASE("a lasting change is followed, however small, and replaces what was stored if large") {
    for (double after : {0.1, 0.6, 0.9, 1.2, 1.5, 10.0}) {
        Estimator estimator;
        estimator.seed({200, 1, 0});
        const bool large = std::abs(after - 1) > 0.3;
        add(estimator, large ? 10 : 200, after);
        CHECK(estimator.recent().mean == Approx(after).epsilon(0.02));
        CHECK(estimator.take_updates(true).replaces == large);
    }
}

TEST_CASE("zero durations stay zero") {
    Estimator estimator;
    add(estimator, 100, 0);
    CHECK((estimator.recent().mean == 0 && estimator.recent().variance() == 0));
}

TEST_CASE("a far slower implementation takes a small share of a long run") {
    Calls calls{0, 0};
    double wasted = 0;
    for (int i = 0; i < 1'000'000; ++i)
        wasted += 100 * calls.run([](int slow) { return slow ? 100 : 1; });
    CHECK(wasted < 0.025 * 1'000'000);
}

TEST_CASE("a device whose first 12 samples were 400 times too slow is found out, even by a chain") {
    Calls calls{0, 1};
    int on_device = 0, total = 0;
    auto seconds = [&](int device) { return !device ? 10 : ++on_device <= 12 ? 400 : 1; };
    while (on_device < 100 && ++total < 10'000) calls.run(seconds);
    CHECK(total < 1'000);
    CHECK(calls.profile.planning_seconds(1) == 1);
}

TEST_CASE("workers that share one kind of task are worth as much as they are fast") {
    const Platform platform = Platform::of(20, 2);
    const PendingCalls calls{0b111, 100, {100, 1, 1}, {0, 0, 0}};
    Prices prices = Prices::initial(platform);
    for (int i = 0; i < 2; ++i) prices.update(platform, {calls}, 0);
    CHECK(prices.of_worker[1] / prices.of_worker[kHost] == doctest::Approx(100).epsilon(0.1));
}
