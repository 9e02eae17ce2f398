// Policies that give each task to one worker as soon as it is ready: `dmda`, `dmdas`, and those
// that are decided outside the engine.
#pragma once

#include "sched/forecasting_policy.hpp"

namespace starloom {

class WorkerQueues : public ForecastingPolicy {
  public:
    void push(Task& task, int worker) override;
    Task* pop(int worker) override;
    size_t available(int) override { return 0; }
    size_t assigned(int worker) override { return queues_[worker].tasks.size(); }
    bool assigns_to_workers() const override { return true; }
    void started(Task& task, int worker) override;
    void finished(Task& task, int worker, bool in_flight) override;
    void completed(Task& task, int worker) override;
    void stalled(int worker) override;

    // When the worker will have run all that it has been given.
    double free_at(int worker, double now) const;
    const Forecast& forecast() const { return forecast_; }
    // Each queue is served by falling `priority`, and then in order of arrival.
    void assign(Task& task, int worker, double priority);

  protected:
    WorkerQueues(const Platform& platform, int node)
        : ForecastingPolicy(platform, node), queues_(platform.node_workers()) {}
    // Returns false to be asked again after the next task ends.
    virtual bool place(Task& task) = 0;

  private:
    struct Queued {
        Task* task;
        double seconds;
    };
    struct Queue {
        std::multimap<double, Queued, std::greater<>> tasks;
        double seconds = 0;
        std::deque<double> begun;  // the durations of tasks that are running or in flight
        double begun_s = 0;
        double since = 0;  // when the first of those could start
    };

    void place_waiting();

    std::vector<Queue> queues_;
    std::vector<Task*> waiting_;
};

// The deque model, data aware: a task goes to the worker that would finish it first, counting the
// time to move its data there. With `sorted`, each worker takes higher priorities first.
class Dmda final : public WorkerQueues {
  public:
    Dmda(const Platform& platform, int node, bool sorted)
        : WorkerQueues(platform, node), sorted_(sorted) {}

  private:
    bool place(Task& task) override;

    const bool sorted_;
};

// Collects the ready tasks for a driver, which calls `assign` for each when it can.
class DecidedOutside final : public WorkerQueues {
  public:
    DecidedOutside(const Platform& platform, int node) : WorkerQueues(platform, node) {}
    bool awaits_decision() const override { return !undecided.empty(); }
    std::deque<Task*> undecided;

  private:
    bool place(Task& task) override { return undecided.push_back(&task), true; }
};

}  // namespace starloom
