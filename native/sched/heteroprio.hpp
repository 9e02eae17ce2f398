// HeteroPrio: ready tasks are kept by how much a device speeds them up. Devices take from the top
// and CPUs from the bottom. A worker leaves alone a bucket that the other kind would empty before
// it had finished one task.
#pragma once

#include "engine/ready_queue.hpp"
#include "sched/offering_policy.hpp"

namespace starloom {

class HeteroPrio final : public OfferingPolicy {
  public:
    HeteroPrio(const Platform& platform, int node) : OfferingPolicy(platform, node) {}

    void push(Task& task, int) override {
        if (forecast_.fetch(task, kHost).in_flight) return early_.push_back(&task);
        Bucket& bucket = buckets_[{step_of(task), task.places}];
        bucket.tasks.push(task);
        ++bucket.size;
        changed();
    }

    void completed(Task& task, int worker) override {
        OfferingPolicy::completed(task, worker);
        for (Task* early : std::exchange(early_, {})) push(*early, kNoWorker);
    }

  private:
    struct Bucket {
        ReadyQueue tasks;
        size_t size = 0;
    };
    using Buckets = std::map<std::pair<int, Places>, Bucket>;
    static constexpr int kStepsPerDoubling = 4;
    static constexpr int kOnlyOneKind = 1000;

    Places kept_for() const override { return buckets_.empty() ? 0 : platform_.all_places(); }
    bool has_room(int place) override { return forecast_.in_flight(place) < 2; }

    // The logarithm of the acceleration factor.
    int step_of(const Task& task) const {
        if (task.places == place_bit(kHost)) return -kOnlyOneKind;
        if (!(task.places & place_bit(kHost))) return kOnlyOneKind;
        double on_device = kNever;
        for_each_place(task.places & ~place_bit(kHost), [&](int place) {
            on_device = std::min(on_device, platform_.seconds(task, place));
        });
        const double factor = (platform_.seconds(task, kHost) + 1e-9) / (on_device + 1e-9);
        return static_cast<int>(std::lround(std::log2(factor) * kStepsPerDoubling));
    }

    bool may_take(const Bucket& bucket, int place, double now) const {
        const Task& task = *bucket.tasks.top().task;
        const double own_s = platform_.seconds(task, place);
        const Places others = task.places & (place == kHost ? ~place_bit(kHost) : place_bit(kHost));
        double done_meanwhile = 0;
        for_each_place(others, [&](int other) {
            const double seconds = platform_.seconds(task, other);
            const int first = other == kHost ? 0 : platform_.worker_at(other);
            for (int worker = first;
                 seconds < own_s && worker < first + platform_.workers_at(other); ++worker) {
                const double left_s = now + own_s - forecast_.free_at(worker, now);
                done_meanwhile += std::floor(std::max(left_s, 0.0) / std::max(seconds, 1e-12));
            }
        });
        return bucket.size > done_meanwhile;
    }

    bool offer_from(Buckets::iterator entry, int place, double now) {
        Bucket& bucket = entry->second;
        if (!(entry->first.second & place_bit(place))) return false;
        if (!may_take(bucket, place, now)) return false;
        offer_top(entry, place);
        return true;
    }

    void offer_top(Buckets::iterator entry, int place) {
        offer(entry->second.tasks.pop(), place);
        if (--entry->second.size == 0) buckets_.erase(entry);
    }

    bool offer_one(Places open, Unlocker&) override {
        const double now = platform_.now();
        for (auto entry = buckets_.begin(); entry != buckets_.end(); ++entry) {
            Task& task = *entry->second.tasks.top().task;
            if (const Places trials = trial_places(task, open)) {
                reserve_trial(task, std::countr_zero(trials));
                offer_top(entry, std::countr_zero(trials));
                return true;
            }
        }
        for (size_t depth : {0, 1}) {
            for (int place = 1; place <= platform_.devices(); ++place) {
                if (!(open & place_bit(place)) || forecast_.in_flight(place) != depth) continue;
                for (auto entry = buckets_.end(); entry != buckets_.begin();) {
                    if (offer_from(--entry, place, now)) return true;
                }
            }
        }
        for (auto entry = buckets_.begin(); (open & place_bit(kHost)) && entry != buckets_.end();
             ++entry) {
            if (offer_from(entry, kHost, now)) return true;
        }
        return false;
    }

    Buckets buckets_;
    std::vector<Task*> early_;  // their predecessors have not completed
};

}  // namespace starloom
