// What the pending graph says about each task, for `auto` with accelerators: how long a path still
// follows it, and what a second of each worker is worth.
#pragma once

#include <array>

#include "engine/platform.hpp"
#include "engine/region.hpp"
#include "sched/prices.hpp"

namespace starloom {

class Ranking {
  public:
    using Visit = std::function<void(Task&)>;

    explicit Ranking(const Platform& platform);
    // `roots` visits ready and running tasks; all other pending ones follow from those.
    void add_roots(std::function<void(const Visit&)> roots) { roots_.push_back(std::move(roots)); }

    // Walks the graph again if enough has changed to pay for that. With `is_hurried`, workers need
    // the driver's lock so often that all must have changed.
    void refresh_if_stale(bool is_hurried);
    // Changes whenever the ranks do.
    uint32_t epoch() const { return epoch_; }

    // The seconds from the task's start to the end of the graph, with unlimited workers.
    float rank(Task& task);
    void note_start(const Task& task);

    double price(int place) const { return prices_.of_worker[place]; }
    // What running the task there costs, in seconds of the whole node.
    double priced_s(const Profile& profile, int place, double seconds) const {
        return price(place) * seconds + energy_s(profile, place);
    }
    // The time that the task's joules are worth; zero if only time counts.
    double energy_s(const Profile& profile, int place) const;
    // How long all pending work takes if every worker is kept busy.
    double work_s() const { return work_s_; }
    double tasks_per_node() const { return static_cast<double>(pending_) / platform_.nodes; }
    // The same for the tasks of higher rank.
    double work_above(float rank);

  private:
    static constexpr int kBins = 128;

    void walk(Task& root);
    double path_seconds(const Task& task) const;
    double least_priced_s(const Task& task) const;
    void count_work(Task& task);
    int bin_of(float rank) const;

    const Platform& platform_;
    std::vector<std::function<void(const Visit&)>> roots_;
    uint32_t epoch_ = 1u << 31;  // a RankSweep may have marked the tasks before, from 1 on
    std::vector<Task*> stack_;
    std::vector<Task*> visited_;  // since they were last counted

    double walked_s_ = 0;

    Prices prices_;
    int64_t pending_ = 0;
    double work_s_ = 0;
    float bin_width_ = 1;
    std::array<double, kBins> work_by_rank_{};
    std::array<double, kBins + 1> work_from_bin_{};
    bool sums_stale_ = true;

    // As of the last walk.
    size_t size_ = 0;
    uint64_t submissions_ = 0;
    uint64_t cost_jumps_ = 0;
    double time_ = -kNever;
    size_t starts_since_ = 0;
};

}  // namespace starloom
