// `auto` on CPUs and accelerators. docs/reference/scheduling.md describes the rules.
#pragma once

#include <memory>

#include "sched/auto_cpus.hpp"
#include "sched/offering_policy.hpp"
#include "sched/ranking.hpp"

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

    void started(Task& task, int worker) override;
    void finished(Task& task, int worker, bool in_flight) override;
    void completed(Task& task, int worker) override {
        ends_until_plan_ = 0, OfferingPolicy::completed(task, worker);
    }
    void stalled(int worker) override { ends_until_plan_ = 0, OfferingPolicy::stalled(worker); }
    void review() override { ends_until_plan_ = 0, OfferingPolicy::review(); }

  private:
    // The ready calls of one function whose outputs were at one place, from the last to run to the
    // first.
    struct Lane {
        const TaskKind* kind;
        Places places;
        int home;
        std::vector<Task*> tasks{};
        double cpus_ask_at = 0;  // they have declined its tasks, and ask again then
    };
    struct Choice {
        Lane* lane = nullptr;
        size_t index = 0;
        int place = kHost;
        int64_t priority = std::numeric_limits<int64_t>::min();
        double score = kNever;  // lower is better
        bool trial = false;
    };

    // What running one task at one place would mean. Costs are in seconds of makespan.
    struct Prospect {
        double seconds;  // to run
        double fetch_s;
        double return_s;
        double shared_fetch_s;
        double wait_s;    // for data, once the place is free
        double end_s;     // from now
        bool blocked;     // by a launch elsewhere
        double work_s;    // the cost of the worker's time and the energy
        double energy_s;  // that of the energy alone
        double link_s;
        double late_s;

        double total_s() const { return work_s + link_s + late_s; }
    };
    // The part of the prospects that all calls of one profile share.
    struct Priced {
        const Profile* profile = nullptr;
        Places places = 0;
        double least_s = kNever;
        double least_work_s = kNever;
    };

    size_t kept() const override { return kept_ + has_stealable_; }
    size_t cpus_spoken_for() const override { return cpus_.size(); }
    bool has_room(int place) const override;
    bool offer_one(Places open, double now) override;

    // Until a ready task can use a device there is nothing to plan, and `cpus_` gets them all.
    bool plans() const { return sweep_->is_stopped(); }
    double worth_a_plan_s() const;
    bool has_crowd_of_short_tasks() const { return cpus_.size() && worth_a_plan_s(); }
    bool is_short_on_cpus(const Task& task) const;
    bool suits_host(const Task& task) const;
    bool is_stealable(const Task& task) const;
    bool keep_if_short(Task& task, int worker);
    void add_to_lane(Task& task);
    void sort_if_stale();
    void survey(double now);
    void price(const Task& task);
    double due_in_s(const Task& task);
    double return_trip_s(const Task& task) const;
    int cheapest_place(Places places, double due_s);
    int best_place(Places places, double due_s);
    Task& remove(Lane& lane, size_t index);
    bool plan(Places open, double now);
    size_t release_neighbours(Lane& lane, size_t index);
    bool steal_from_cpus(Places open, double now);
    void consider_lane(Lane& lane, Places open, double now, Choice& best);
    void foresee(const Task& task, int place, double now);
    bool consider(Lane& lane, size_t index, Places open, double now, Choice& best);

    std::shared_ptr<Ranking> ranking_;
    std::shared_ptr<RankSweep> sweep_;
    uint32_t epoch_ = 0;
    std::vector<Lane> lanes_;
    size_t kept_ = 0;

    // Too short to be worth a plan.
    AutoOnCpus cpus_;
    bool has_stealable_ = false;  // some of those may be for a device too
    // Of short tasks, after a plan that found nothing. Each alone changes little.
    int ends_until_plan_ = 0;
    std::vector<ReadyQueue> short_launches_;  // by place
    std::vector<size_t> short_count_;

    // As of the last survey.
    std::vector<double> free_at_;  // by place
    double path_s_ = 0;            // the longest that is left
    // The path's and the work's length, relative to the longer of the two.
    double path_share_ = 1;
    double work_share_ = 1;
    double link_weight_ = 0;
    double ready_s_ = 0;        // the work in the lanes, in seconds of the whole node
    double cpu_pressure_ = 0;   // nears 1 as idle CPUs run out
    double link_pressure_ = 0;  // nears 1 as the shared link becomes the bottleneck

    std::vector<Prospect> prospects_;  // by place
    Priced priced_;
};

}  // namespace starloom
