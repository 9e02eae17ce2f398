// `eager` and `ws`, which place tasks without knowing what they cost.
#pragma once

#include "engine/policy.hpp"
#include "sched/concurrent_queues.hpp"
#include "sched/device_queues.hpp"

namespace starloom {

template <class CpuQueues>
class Modelless final : public Policy {
  public:
    explicit Modelless(const Platform& platform) : cpus_(platform), devices_(platform.cpus) {}

    void push(Task& task, int worker) override {
        task.places == place_bit(kHost) ? cpus_.push(task, worker) : devices_.push(task);
    }

    Task* pop(int worker) override {
        const int place = devices_.place_of(worker);
        Task* task = place == kHost && cpus_.size() ? &cpus_.pop(worker) : nullptr;
        Task* better = devices_.empty() ? nullptr : devices_.pop(place, task);
        if (better && task) cpus_.push(*task, worker);
        return better ? better : task;
    }

    size_t available(int place) override {
        return (place == kHost ? cpus_.size() : 0) + devices_.available(place);
    }

    int distance_to_work(int worker) override { return cpus_.distance_to_work(worker); }

    void before_lock(int worker) override { cpus_.before_lock(worker); }
    void before_unlock(int worker) override { cpus_.before_unlock(worker); }
    void after_unlock(int worker) override { cpus_.after_unlock(worker); }

    void started(Task&, int worker) override { devices_.set_busy(devices_.place_of(worker), true); }
    void finished(Task&, int worker, bool) override {
        devices_.set_busy(devices_.place_of(worker), false);
    }

  private:
    CpuQueues cpus_;
    DeviceQueues devices_;
};

}  // namespace starloom
