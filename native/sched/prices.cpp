#include "sched/prices.hpp"

#include "sched/forecasting_policy.hpp"

namespace starloom {
namespace {

constexpr size_t kMostKinds = 32;
constexpr int kRounds = 60;
constexpr double kLeastWatts = 1e-6;

// Pending calls that cost the same.
struct Kind {
    const Task* example;
    double count;
    std::vector<double> seconds{};  // by place
    std::vector<double> joules{};
};

struct Totals {
    double seconds = 0;
    double joules = 0;
};

std::vector<Kind> kinds_of(const Platform& platform, std::span<Task* const> tasks) {
    std::vector<Kind> kinds;
    for (const Task* task : tasks) {
        if (!task->profile) continue;
        uint32_t& index = task->profile->resolved().tally;
        if (index >= kinds.size() || kinds[index].example->places != task->places ||
            &kinds[index].example->profile->resolved() != &task->profile->resolved()) {
            index = kinds.size();
            kinds.push_back({task, 0});
        }
        kinds[index].count += 1.0 / platform.nodes;
    }
    if (kinds.size() > kMostKinds) {  // each run of neighbours is merged into its commonest
        std::vector<Kind> merged;
        for (size_t i = 0; i < kMostKinds; ++i) {
            const std::span run(kinds.begin() + i * kinds.size() / kMostKinds,
                                kinds.begin() + (i + 1) * kinds.size() / kMostKinds);
            merged.push_back({std::ranges::max_element(run, {}, &Kind::count)->example, 0});
            for (const Kind& kind : run) merged.back().count += kind.count;
        }
        kinds = std::move(merged);
    }
    for (Kind& kind : kinds) {
        kind.seconds = kind.joules = std::vector<double>(platform.places.size());
        for_each_place(kind.example->places, [&](int place) {
            kind.seconds[place] = platform.seconds(*kind.example, place) + 1e-12;
            const Option* option =
                kind.example->profile->resolved().best(platform.places[place].hardware);
            if (option && option->joules > 0) kind.joules[place] = option->joules;
        });
    }
    return kinds;
}

// Gives each kind to the places where it is cheapest, and lowers the price of those that then end
// early, until all end together.
Totals balance(const Platform& platform, const std::vector<Kind>& kinds, Prices& prices) {
    std::vector<double>& price = prices.of_worker;
    std::vector<double> load(price.size()), share(price.size());
    Totals totals;
    for (int round = 0; round < kRounds; ++round) {
        std::ranges::fill(load, 0);
        totals = {};
        for (const Kind& kind : kinds) {
            double least = kNever, sum = 0;
            for_each_place(kind.example->places, [&](int place) {
                share[place] =
                    price[place] * kind.seconds[place] + kind.joules[place] / prices.time_watts;
                least = std::min(least, share[place]);
            });
            // Nearly all goes to the cheapest place, but smoothly, or the prices would oscillate.
            // Places that are equally cheap share by their speed, so that they end together.
            for_each_place(kind.example->places, [&](int place) {
                double part = least / share[place];
                for (int i = 0; i < 3; ++i) part *= part;
                sum += share[place] = part * platform.workers_at(place) / kind.seconds[place];
            });
            for_each_place(kind.example->places, [&](int place) {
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

// With each call where it would go if it alone were holding up the program.
Totals one_at_a_time(const std::vector<Kind>& kinds, double time_watts) {
    Totals totals;
    for (const Kind& kind : kinds) {
        auto cost = [&](int place) {
            return kind.seconds[place] + kind.joules[place] / time_watts;
        };
        int best = std::countr_zero(kind.example->places);
        for_each_place(kind.example->places,
                       [&](int place) { best = cost(place) < cost(best) ? place : best; });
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

void Prices::update(const Platform& platform, std::span<Task* const> tasks, double serial_share) {
    const std::vector<Kind> kinds = kinds_of(platform, tasks);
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
