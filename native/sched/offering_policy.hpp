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

    virtual size_t kept() const = 0;
    // Calls `offer` for one of the `open` places and returns true, or finds nothing for them.
    virtual bool offer_one(Places open, double now) = 0;
    // How many CPU workers have other work to take.
    virtual size_t cpus_spoken_for() const { return 0; }
    virtual bool has_room(int place) const = 0;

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

    Places open_places() const {
        const size_t busy = forecast_.running_cpus() + offers_[kHost].size() + cpus_spoken_for();
        Places open = busy < static_cast<size_t>(platform_.cpus) ? place_bit(kHost) : 0;
        for (int place = 1; place <= platform_.devices(); ++place) {
            if (offers_[place].empty() && !forecast_.is_running(platform_.worker_at(place)) &&
                has_room(place)) {
                open |= place_bit(place);
            }
        }
        return open;
    }

    void update() {
        if (!std::exchange(stale_, false)) return;
        Places open = kept() ? open_places() : 0;
        const double now = open ? platform_.now() : 0;
        while (open && offer_one(open, now)) open = kept() ? open_places() : 0;
        declined_ = open;
    }

    std::vector<std::deque<Task*>> offers_;
    bool stale_ = false;
    bool declined_ = false;
    int reviews_ = 0;
};

}  // namespace starloom
