// When each worker of a node will be free, and where the data will be, if predictions hold.
#pragma once

#include <deque>

#include "sched/outlook.hpp"

namespace starloom {

class Forecast : public Outlook {
  public:
    Forecast(const Platform& platform, int node);

    double free_at(int worker, double now) const;
    // The part of a device's work that has not begun.
    double queued_s(int place) const;
    size_t in_flight(int place) const {
        return flights_[place].launched - flights_[place].completed;
    }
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

  private:
    struct Worker {
        Task* task = nullptr;
        double seconds = 0;
        double end = 0;
        bool stalled = false;
    };

    std::vector<Worker> workers_;
    std::vector<std::deque<double>> queues_;  // by place: the duration of each launch
    std::vector<double> claimed_s_;           // by place: copies for tasks that have yet to start
    double shared_link_s_per_task_ = 0;
    int running_cpus_ = 0;
};

}  // namespace starloom
