// Chooses the next task and its place, for `auto` on CPUs and accelerators.
// docs/reference/scheduling.md describes the rules.
//
// It belongs to the thread that is planning, and needs no lock. Its tasks are ready, so their data
// stays in the graph. All else that it reads is a copy, or is Relaxed.
#pragma once

#include "sched/outlook.hpp"
#include "sched/ranking.hpp"

namespace starloom {

// The node as a plan begins.
struct Situation {
    Outlook outlook;
    double now = 0;
    Places open = 0;
    std::vector<double> free_at{};  // by place
    double offered_path_s = 0;      // the highest rank of the tasks that are on offer
    size_t busy_cpus = 0;
    double shared_link_s_per_task = 0;
    double worth_a_plan_s = 0;
};

class MixedPlanner {
  public:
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
        Lane* lane = nullptr;  // null if no task should go to an open place
        size_t index = 0;
        int place = kHost;
        int64_t priority = std::numeric_limits<int64_t>::min();
        double score = kNever;  // lower is better
        bool trial = false;
    };

    MixedPlanner(const Platform& platform, Ranking& ranking, const Situation& situation)
        : platform_(platform),
          ranking_(ranking),
          situation_(situation),
          prospects_(platform.places.size()) {}

    // Takes these ranked tasks in beside those that it has.
    Choice choose(std::span<Task* const> arrivals);
    void remove(Lane& lane, size_t begin, size_t end);
    // False if it does not have the task.
    bool remove(const Task& task);

    const std::vector<Lane>& lanes() const { return lanes_; }
    // The profiles that the last choice went by.
    const std::vector<Profile*>& consulted() const { return consulted_; }
    bool is_link_full() const;

  private:
    // What running one task at one place would mean. Costs are in seconds of makespan.
    struct Prospect {
        double seconds;  // to run
        double trial_within_s;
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
        Places trials = 0;  // if getting there were free
        double least_s = kNever;
        double least_work_s = kNever;
    };

    void add(Task& task);
    void survey();
    void price(const Task& task);
    double due_in_s(const Task& task);
    double return_trip_s(const Task& task) const;
    int cheapest_place(Places places, double due_s);
    int best_place(Places places, double due_s);
    void foresee(const Task& task, Places places);
    void consider_lane(Lane& lane, Choice& best);
    enum class Verdict { Outranked, SuitsCpus, Other };
    Verdict consider(Lane& lane, size_t index, Places open, Choice& best);

    const Platform& platform_;
    Ranking& ranking_;
    const Situation& situation_;
    uint32_t epoch_ = 0;
    std::vector<Lane> lanes_;

    // As of the last survey.
    double path_s_ = 0;  // the longest that is left
    // The path's and the work's length, relative to the longer of the two.
    double path_share_ = 1;
    double work_share_ = 1;
    double link_weight_ = 0;
    double ready_s_ = 0;        // the work in the lanes, in seconds of the whole node
    double cpu_pressure_ = 0;   // nears 1 as idle CPUs run out
    double link_pressure_ = 0;  // nears 1 as the shared link becomes the bottleneck

    std::vector<Prospect> prospects_;  // by place
    Priced priced_;
    Outlook::Needs needs_;
    std::vector<Profile*> consulted_;
};

}  // namespace starloom
