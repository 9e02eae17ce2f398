#pragma once

#include <bit>

#include "engine/policy.hpp"
#include "sched/forecast.hpp"

namespace starloom {

// What the policies that go by predicted times have in common.
class ForecastingPolicy : public Policy {
  public:
    void started(Task& task, int worker) override {
        forecast_.started(task, worker, platform_.now());
    }
    void finished(Task& task, int worker, bool in_flight) override {
        forecast_.finished(task, worker, in_flight);
    }
    void completed(Task&, int worker) override { forecast_.completed(worker, platform_.now()); }
    void stalled(int worker) override { forecast_.stalled(worker); }

  protected:
    ForecastingPolicy(const Platform& platform, int node)
        : platform_(platform), forecast_(platform, node) {}

    // The places among `open` where the task should run to be measured.
    Places trial_places(const Task& task, Places open) const {
        if (!task.profile || std::has_single_bit(task.places)) return 0;
        const Profile& profile = task.profile->resolved();
        if (!profile.learns) return 0;
        Places wanted = 0;
        for_each_place(task.places & open, [&](int place) {
            const double within_s = profile.trial_within_s(platform_.places[place].hardware);
            if (within_s >= 0 && within_s >= forecast_.detour_s(task, place))
                wanted |= place_bit(place);
        });
        return wanted;
    }
    void reserve_trial(Task& task, int place) const {
        task.profile->resolved().reserve_trial(platform_.places[place].hardware);
    }

    const Platform& platform_;
    Forecast forecast_;
};

}  // namespace starloom
