// Where a node's data is, and when launches and copies will end, if predictions hold. It is the
// part of a Forecast that a plan copies.
#pragma once

#include "engine/platform.hpp"
#include "engine/region.hpp"

namespace starloom {

// A task that has overrun its prediction is taken to need as long again.
inline double overrun(double end, double now) { return end >= now ? end : now + (now - end); }

class Outlook {
  public:
    // What it takes to have a task's data at a place.
    struct Fetch {
        double ready_at = 0;   // when the launches elsewhere that write it end
        double seconds = 0;    // of copying, on idle links
        double shared_s = 0;   // the same, with each copy split among the data's pending users
        bool blocked = false;  // some of it is written by a launch elsewhere that has not completed
        bool in_flight = false;  // the same, or by one at this place
    };

    // A copy from one place to another, by way of the host if they have no link.
    struct Route {
        double latency_s = 0, s_per_byte = 0;

        double seconds(double bytes) const { return latency_s + bytes * s_per_byte; }
    };
    // Where a task's data is, which serves for all the places that it may go to.
    struct Needs {
        struct Input {
            Places places;
            const Route* routes;  // to each place
            double bytes;
            double share;  // of a copy's cost, if its pending users split that
        };
        struct Launch {
            int place;
            double end;
        };
        SmallVector<Input, 8> inputs;
        SmallVector<Launch, 8> launches;  // that write it, and have not completed

        Fetch at(int place) const {
            Fetch fetch{.in_flight = !launches.empty()};
            for (const Launch& launch : launches) {
                fetch.blocked |= launch.place != place;
                fetch.ready_at = std::max(fetch.ready_at, (launch.place != place) * launch.end);
            }
            for (const Input& input : inputs) {  // a branch here would be wrong half the time
                const int is_missing = ~input.places >> place & 1;
                const double seconds = is_missing * input.routes[place].seconds(input.bytes);
                fetch.seconds += seconds;
                fetch.shared_s += seconds * input.share;
            }
            return fetch;
        }
    };

    Outlook(const Platform& platform, int node);

    // Only `ready_at` depends on the time.
    void look_up(const Task& task, double now, Needs& needs) const;
    Fetch fetch(const Task& task, int place, double now = 0) const {
        Needs needs;
        return look_up(task, now, needs), needs.at(place);
    }
    // A device that has the data which the task writes, or else the host.
    int home_of(const Task& task) const;
    // When the task could start there, if the place were free.
    double data_at(const Fetch& fetch, int place, double now) const {
        const double link_at = std::max(flights_[place].link_free_at, flights_[kHost].link_free_at);
        return std::max({now, fetch.ready_at, (fetch.seconds > 0) * link_at}) + fetch.seconds;
    }
    // What running it there adds to its own time. The data has to go there, and probably back.
    double detour_s(const Task& task, int place) const {
        return 2 * fetch(task, place).seconds + platform_->places[place].launch_s;
    }

  protected:
    struct Flights {
        double first_end = 0;
        double rest_s = 0;
        uint64_t launched = 0;
        uint64_t completed = 0;
        double launched_s = 0;    // all durations so far
        double link_free_at = 0;  // the host's link is the one that all share

        double end_of(double its_launched_s, double now) const {
            return overrun(first_end, now) + rest_s - (launched_s - its_launched_s);
        }
    };

    bool is_placed(const Region& region) const {
        return region.copies.era == platform_->era && region.copies.node == node_;
    }
    // For data that these places have. The host's copy is used if there is one.
    const Route* routes_from(Places places) const {
        return &(*routes_)[std::countr_zero(places) * flights_.size()];
    }

    const Platform* platform_;
    int node_;
    std::vector<Flights> flights_;  // by place
    std::shared_ptr<const std::vector<Route>> routes_;
};

}  // namespace starloom
