// `auto` on CPUs and accelerators. It gives short tasks to queues, and the others to a planner.
#pragma once

#include <memory>

#include "sched/auto_cpus.hpp"
#include "sched/offering_policy.hpp"
#include "sched/planner.hpp"

namespace starloom {

class AutoMixed final : public OfferingPolicy {
  public:
    AutoMixed(const Platform& platform, int node, std::shared_ptr<Ranking> ranking,
              std::shared_ptr<RankSweep> sweep);

    void push(Task& task, int worker) override;
    Task* pop(int worker) override;
    size_t available(int place) override;
    int distance_to_work(int worker) override { return cpus_.distance_to_work(worker); }

    void before_lock(int worker) override { cpus_.before_lock(worker); }
    void before_unlock(int worker) override { cpus_.before_unlock(worker); }
    void after_unlock(int worker) override { cpus_.after_unlock(worker); }
    bool plans_unlocked() const override { return platform_.is_crowded(); }

    void started(Task& task, int worker) override;
    void finished(Task& task, int worker, bool in_flight) override;
    void completed(Task& task, int worker) override {
        ends_until_plan_ = 0, OfferingPolicy::completed(task, worker);
    }
    void stalled(int worker) override { ends_until_plan_ = 0, OfferingPolicy::stalled(worker); }
    void review() override { ends_until_plan_ = 0, OfferingPolicy::review(); }

  private:
    // What the rest of the policy knows of the tasks that await a plan.
    struct Kept {
        size_t count = 0;
        Places places = 0;
        bool has_choice = false;  // of places, for some task
        // By place, of the tasks that can run only there.
        std::vector<int64_t> top_priority;

        void clear();
        void add(const Task& task, size_t alike = 1);
    };

    Places kept_for() const override { return kept_.places | stealable_for_; }
    bool has_room(int place) override;
    bool is_resting() const override { return ends_until_plan_; }
    bool offer_one(Places open, Unlocker& unlocked) override;

    // Until a ready task can use a device there is nothing to plan, and `cpus_` gets them all.
    bool plans() const { return sweep_->is_stopped(); }
    double worth_a_plan_s() const;
    bool has_crowd_of_short_tasks() const { return cpus_.size() && worth_a_plan_s(); }
    bool is_short_on_cpus(const Task& task) const;
    bool suits_host(const Task& task) const;
    bool is_stealable(const Task& task) const;
    bool keep_if_short(Task& task, int worker);
    void push_to_cpus(Task& task, int worker);
    void await_plan(Task& task);
    size_t short_tasks(int place) const { return place ? short_count_[place] : cpus_.size(); }
    bool outranks_short_tasks(int place);

    void describe(Places open);
    bool offer_planned(Places open, Unlocker& unlocked);
    bool accept(const MixedPlanner::Choice& choice);
    bool steal_from_cpus(Places open, Unlocker& unlocked);
    void recount();

    std::shared_ptr<Ranking> ranking_;
    std::shared_ptr<RankSweep> sweep_;
    std::vector<Task*> arrivals_;  // since the last plan began
    uint64_t newest_arrival_ = 0;
    Kept kept_;
    bool is_link_full_ = false;

    // Too short to be worth a plan.
    AutoOnCpus cpus_;
    Places stealable_for_ = 0;  // the devices that may be able to run some of those
    // Of short tasks, after a plan that found nothing. Each alone changes little.
    int ends_until_plan_ = 0;
    std::vector<ReadyQueue> short_launches_;  // by place
    std::vector<size_t> short_count_;
    int64_t lowest_short_priority_ = 0;  // ever

    // These belong to the thread that is planning.
    alignas(64) Situation situation_;
    std::vector<Task*> admitted_;
    MixedPlanner planner_;
};

}  // namespace starloom
