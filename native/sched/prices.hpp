// What a second of each worker is worth, for a given mix of pending calls.
#pragma once

#include "engine/platform.hpp"

namespace starloom {

// Pending calls that cost the same.
struct PendingCalls {
    Places places;
    double count;                 // for each node
    std::vector<double> seconds;  // by place
    std::vector<double> joules;

    double cost(int place, double price, double time_watts) const {
        return price * seconds[place] + joules[place] / time_watts;
    }
    int best_place(auto&& cost_at) const {
        int best = std::countr_zero(places);
        for_each_place(places,
                       [&](int place) { best = cost_at(place) < cost_at(best) ? place : best; });
        return best;
    }
    // Where one would go if it alone were holding up the program.
    int fastest_place(double time_watts) const {
        return best_place([&](int place) { return cost(place, 1, time_watts); });
    }
};

struct Prices {
    // By place: the share of a node's throughput that one of its workers provides. These are the
    // dual variables of the linear program that bounds the makespan.
    std::vector<double> of_worker;
    // The joules that a second of makespan is worth; infinite if only time counts.
    double time_watts = kNever;

    static Prices initial(const Platform& platform);
    // `serial_share` is the part of the tasks' time that lies on the longest path.
    void update(const Platform& platform, const std::vector<PendingCalls>& calls,
                double serial_share);
};

}  // namespace starloom
