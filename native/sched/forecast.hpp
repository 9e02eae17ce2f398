// When each worker of a node will be free, and where the data will be, if predictions hold.
#pragma once

#include <deque>

#include "engine/platform.hpp"
#include "engine/region.hpp"

namespace starloom {

class Forecast {
  public:
    // What it takes to have a task's data at a place.
    struct Fetch {
        double ready_at = 0;   // when the launches elsewhere that write it end
        double seconds = 0;    // of copying, on idle links
        double shared_s = 0;   // the same, with each copy split among the data's pending users
        bool blocked = false;  // some of it is written by a launch elsewhere that has not completed
        bool in_flight = false;  // the same, or by one at this place
    };

    Forecast(const Platform& platform, int node);

    // Only `ready_at` depends on the time.
    Fetch fetch(const Task& task, int place, double now = 0) const;
    // A device that has the data which the task writes, or else the host.
    int home_of(const Task& task) const;
    // When the task could start there, if the place were free.
    double data_at(const Fetch& fetch, int place, double now) const;
    // A task that has overrun its prediction is taken to need as long again.
    double free_at(int worker, double now) const;
    // The part of a device's work that has not begun.
    double queued_s(int place) const;
    size_t in_flight(int place) const { return flights_[place].queue.size(); }
    bool is_running(int worker) const { return workers_[worker].task; }
    bool is_stalled(int worker) const { return workers_[worker].stalled; }
    // How long recent tasks have kept the link that all devices share busy.
    double shared_link_s_per_task() const { return shared_link_s_per_task_; }
    int running_cpus() const { return running_cpus_; }

    // From now on, counts on the task's data being at that place.
    void claim(const Task& task, int place);
    void started(Task& task, int worker, double now);
    // Its last step, which is all that is needed until a task can use a device.
    void occupy(Task& task, int worker, double data_at, double now);
    void finished(Task& task, int worker, bool in_flight);
    void completed(int worker, double now);
    void stalled(int worker) { workers_[worker].stalled = workers_[worker].task; }

    template <class Visit>
    void for_each_running(Visit&& visit) const {
        for (const Worker& worker : workers_) {
            if (worker.task) visit(*worker.task);
        }
    }

  private:
    struct Worker {
        Task* task = nullptr;
        double seconds = 0;
        double end = 0;
        bool stalled = false;
    };
    struct Flights {
        std::deque<double> queue;  // the duration of each launch
        double first_end = 0;
        double rest_s = 0;
        uint64_t launched = 0;
        uint64_t completed = 0;
        double launched_s = 0;  // all durations so far

        double end_of(double its_launched_s, double now) const;
    };

    bool is_placed(const Region& region) const {
        return region.copies.era == platform_.era && region.copies.node == node_;
    }
    double copy_seconds(const Region& region, Places from, int to) const;

    const Platform& platform_;
    const int node_;
    std::vector<Worker> workers_;
    std::vector<Flights> flights_;
    std::vector<double> link_free_at_;  // by place; the host's is the link that all share
    std::vector<double> claimed_s_;     // by place: copies for tasks that have yet to start
    double shared_link_s_per_task_ = 0;
    int running_cpus_ = 0;
};

}  // namespace starloom
