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

    Outlook(const Platform& platform, int node)
        : platform_(&platform), node_(node), flights_(platform.places.size()) {}

    // Only `ready_at` depends on the time.
    Fetch fetch(const Task& task, int place, double now = 0) const;
    // A device that has the data which the task writes, or else the host.
    int home_of(const Task& task) const;
    // When the task could start there, if the place were free.
    double data_at(const Fetch& fetch, int place, double now) const;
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
    double copy_seconds(const Region& region, Places from, int to) const;

    const Platform* platform_;
    int node_;
    std::vector<Flights> flights_;  // by place
};

}  // namespace starloom
