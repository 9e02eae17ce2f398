#pragma once

#include "sched/forecasting_policy.hpp"

namespace starloom {

// A policy that keeps the ready tasks, and offers one to a place only when that can take it.
// Deciding late means deciding on fresh facts, and leaves no queue behind a wrong prediction.
class OfferingPolicy : public ForecastingPolicy {
  public:
    Task* pop(int worker) override {
        std::deque<Task*>& offers = offers_[platform_.place_of(worker)];
        update();
        if (offers.empty()) return nullptr;
        Task* task = offers.front();
        offers.pop_front();
        changed();
        return task;
    }
    size_t available(int place) override { return update(), offers_[place].size(); }

    Places awaits_plan() override {
        if (!stale_) return 0;
        const Places open = open_places();
        if (open && !is_resting()) return open;
        stale_ = false;
        declined_ = open;
        return 0;
    }
    void plan(Unlocker& unlocked) override { plan_for(open_places(), unlocked); }

    void finished(Task& task, int worker, bool in_flight) override {
        ForecastingPolicy::finished(task, worker, in_flight);
        changed();
    }
    void completed(Task& task, int worker) override {
        ForecastingPolicy::completed(task, worker);
        changed();
    }
    void stalled(int worker) override {
        ForecastingPolicy::stalled(worker);
        changed();
    }
    double review_after() override {
        update();
        return declined_ ? kFirstReviewS * (1 << std::min(reviews_, 10)) : kNever;
    }
    void review() override {
        ++reviews_;
        stale_ = true;
    }

  protected:
    OfferingPolicy(const Platform& platform, int node)
        : ForecastingPolicy(platform, node), offers_(platform.places.size()) {}

    // The places that could run one of the tasks that it keeps.
    virtual Places kept_for() const = 0;
    // Asked only of a place that has a free worker.
    virtual bool has_room(int place) = 0;
    // Whether too little has changed since the last plan.
    virtual bool is_resting() const { return false; }
    // Calls `offer` for one of the `open` places and returns true, or finds nothing for them.
    virtual bool offer_one(Places open, Unlocker& unlocked) = 0;

    size_t busy_cpus() const { return forecast_.running_cpus() + offers_[kHost].size(); }
    bool has_free_worker(int place) const {
        return place == kHost
                   ? busy_cpus() < static_cast<size_t>(platform_.cpus)
                   : offers_[place].empty() && !forecast_.is_running(platform_.worker_at(place));
    }
    void changed() {
        stale_ = true;
        reviews_ = 0;
    }
    void offer(Task& task, int place) {
        offers_[place].push_back(&task);
        forecast_.claim(task, place);
    }
    const std::deque<Task*>& offers(int place) const { return offers_[place]; }

  private:
    static constexpr double kFirstReviewS = 1e-3;

    Places open_places() {
        Places open = 0;
        for_each_place(kept_for(), [&](int place) {
            if (has_free_worker(place) && has_room(place)) open |= place_bit(place);
        });
        return open;
    }

    void plan_for(Places open, Unlocker& unlocked) {
        stale_ = false;
        declined_ = !offer_one(open, unlocked);
        stale_ |= !declined_;
    }

    void update() {
        if (!stale_ || plans_unlocked()) return;
        Unlocker locked;
        while (const Places open = OfferingPolicy::awaits_plan()) plan_for(open, locked);
    }

    std::vector<std::deque<Task*>> offers_;
    bool stale_ = false;
    bool declined_ = false;
    int reviews_ = 0;
};

}  // namespace starloom
