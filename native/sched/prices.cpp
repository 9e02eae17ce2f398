#include "sched/prices.hpp"

#include <span>

namespace starloom {
namespace {

constexpr size_t kMostKinds = 32;
constexpr int kRounds = 60;
constexpr double kLeastWatts = 1e-6;

struct Totals {
    double seconds = 0;
    double joules = 0;
};

// Of too many kinds, each run of neighbours is merged into its commonest.
std::vector<PendingCalls> merged(const std::vector<PendingCalls>& calls) {
    std::vector<PendingCalls> kinds;
    const size_t runs = std::min(calls.size(), kMostKinds);
    for (size_t i = 0; i < runs; ++i) {
        const std::span run(calls.begin() + i * calls.size() / runs,
                            calls.begin() + (i + 1) * calls.size() / runs);
        kinds.emplace_back(*std::ranges::max_element(run, {}, &PendingCalls::count)).count = 0;
        for (const PendingCalls& kind : run) kinds.back().count += kind.count;
    }
    return kinds;
}

// Gives each kind to the places where it is cheapest, and lowers the price of those that then end
// early, until all end together.
Totals balance(const Platform& platform, const std::vector<PendingCalls>& kinds, Prices& prices) {
    std::vector<double>& price = prices.of_worker;
    std::vector<double> load(price.size()), share(price.size());
    Totals totals;
    for (int round = 0; round < kRounds; ++round) {
        std::ranges::fill(load, 0);
        totals = {};
        for (const PendingCalls& kind : kinds) {
            double least = kNever, sum = 0;
            for_each_place(kind.places, [&](int place) {
                share[place] = kind.cost(place, price[place], prices.time_watts);
                least = std::min(least, share[place]);
            });
            // Nearly all goes to the cheapest place, but smoothly, or the prices would oscillate.
            // Places that are equally cheap share by their speed, so that they end together.
            for_each_place(kind.places, [&](int place) {
                double part = least / share[place];
                for (int i = 0; i < 3; ++i) part *= part;
                sum += share[place] = part * platform.workers_at(place) / kind.seconds[place];
            });
            for_each_place(kind.places, [&](int place) {
                const double calls = kind.count * share[place] / sum;
                load[place] += calls * kind.seconds[place] / platform.workers_at(place);
                totals.joules += calls * kind.joules[place];
            });
        }
        totals.seconds = *std::ranges::max_element(load);
        const double step = round < kRounds / 2 ? 0.5 : 0.1;
        double sum = 0;
        for (size_t place = 0; place < price.size(); ++place) {
            price[place] =
                std::max(price[place] * (1 - step * (1 - load[place] / totals.seconds)), 1e-9);
            sum += price[place] * platform.workers_at(place);
        }
        for (double& each : price) each /= sum;
    }
    return totals;
}

Totals one_at_a_time(const std::vector<PendingCalls>& kinds, double time_watts) {
    Totals totals;
    for (const PendingCalls& kind : kinds) {
        const int best = kind.fastest_place(time_watts);
        totals.seconds += kind.count * kind.seconds[best];
        totals.joules += kind.count * kind.joules[best];
    }
    return totals;
}

}  // namespace

Prices Prices::initial(const Platform& platform) {
    return {std::vector(platform.places.size(), 1.0 / platform.node_workers()),
            platform.objective == Objective::Time ? kNever
                                                  : std::max(platform.idle_watts, kLeastWatts)};
}

void Prices::update(const Platform& platform, const std::vector<PendingCalls>& calls,
                    double serial_share) {
    const std::vector<PendingCalls> kinds = merged(calls);
    if (kinds.empty()) return;
    if (platform.objective != Objective::EnergyDelay) {
        balance(platform, kinds, *this);
        return;
    }
    // The product of energy and delay has a local minimum at each trade-off, so several are tried.
    const Totals fastest = one_at_a_time(kinds, kNever);
    const double typical_watts = platform.idle_watts + fastest.joules / fastest.seconds;
    double least = kNever;
    for (double factor : {0.03, 0.1, 0.3, 1.0, 3.0, 30.0}) {
        Prices trial = initial(platform);
        trial.time_watts = std::max(trial.time_watts, factor * typical_watts);
        Totals totals = balance(platform, kinds, trial);
        const Totals serial = one_at_a_time(kinds, trial.time_watts);
        const double path_s = serial_share * serial.seconds * platform.nodes;
        if (path_s > totals.seconds) totals = {path_s, serial.joules};
        const double product =
            (totals.joules + platform.idle_watts * totals.seconds) * totals.seconds;
        if (product < least) least = product, *this = trial;
    }
}

}  // namespace starloom
