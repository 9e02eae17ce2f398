// Gives each node of a simulated cluster its own policy, as each rank has in a real run.
#pragma once

#include <set>

#include "engine/policy.hpp"

namespace starloom {

class NodePolicies final : public Policy {
  public:
    // `hold` may keep a ready task until its inputs have arrived, and then calls `deliver`.
    NodePolicies(const Platform& platform, std::vector<std::unique_ptr<Policy>> policies,
                 std::function<bool(Task&)> hold)
        : workers_(platform.node_workers()),
          policies_(std::move(policies)),
          hold_(std::move(hold)) {}

    void push(Task& task, int) override {
        if (!hold_(task)) deliver(task);
    }
    void deliver(Task& task) { changing(task.node).push(task, kNoWorker); }

    Task* pop(int worker) override { return policies_[worker / workers_]->pop(worker % workers_); }
    // The simulator asks each worker of a changed node instead.
    size_t available(int) override { return 0; }
    bool assigns_to_workers() const override { return policies_[0]->assigns_to_workers(); }

    void started(Task& task, int worker) override {
        policies_[task.node]->started(task, worker % workers_);
    }
    void finished(Task& task, int worker, bool in_flight) override {
        changing(task.node).finished(task, worker % workers_, in_flight);
    }
    void completed(Task& task, int worker) override {
        changing(task.node).completed(task, worker % workers_);
    }

    // The nodes where a worker may have become able to start something.
    std::set<int> changed;

  private:
    Policy& changing(int node) { return changed.insert(node), *policies_[node]; }

    const int workers_;
    std::vector<std::unique_ptr<Policy>> policies_;
    std::function<bool(Task&)> hold_;
};

}  // namespace starloom
