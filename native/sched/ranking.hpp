// What the pending graph says about each task, for `auto` with accelerators: how long a path still
// follows it, and what a second of each worker is worth. It belongs to the thread that is planning.
#pragma once

#include <array>

#include "engine/policy.hpp"
#include "sched/prices.hpp"
#include "sched/sweep.hpp"

namespace starloom {

class Ranking {
  public:
    explicit Ranking(const Platform& platform);

    // Gives each task up to that sequence number a `rank`: the seconds from its start to the end of
    // the graph, with unlimited workers. Those that have one keep it, unless enough has changed to
    // pay for sweeping the whole graph. With `is_hurried`, that must be all of it.
    // Only this needs the driver's lock.
    void refresh(uint64_t newest, bool is_hurried, Unlocker& unlocked);
    // Changes whenever the ranks do.
    uint32_t epoch() const { return epoch_; }
    void note_start(Task& task);

    double price(int place) const { return prices_.of_worker[place]; }
    // The time that these joules are worth; zero if only time counts.
    double energy_s(double joules) const { return joules / prices_.time_watts; }
    // How long all pending work takes if every worker is kept busy, and one task's part of that.
    double work_s() const { return work_s_; }
    double work_s(const Task& task) const { return kinds_[task.ranked_as].work_s; }
    // The same for the tasks of higher rank.
    double work_above(float rank);
    double tasks_per_node() const { return static_cast<double>(pending_) / platform_.nodes; }

  private:
    static constexpr int kBins = 128;

    struct Kind {
        Profile* profile = nullptr;
        double path_s = 0;  // where it would run if it alone were holding up the program
        float work_s = 0;
    };
    struct Visit {
        float rank;
        uint32_t kind;
    };

    bool is_stale(bool is_hurried) const;
    void sweep(uint64_t first, Unlocker& unlocked);
    void visit(Task& task);
    uint32_t kind_of(const Task& task);
    void update_prices();
    void count_work();
    void add_work(float rank, uint32_t kind, int tasks);
    int bin_of(float rank) const;

    const Platform& platform_;
    Sweep sweep_;
    uint32_t epoch_ = 0;
    uint64_t ranked_until_ = 0;

    // Of this epoch. Kind 0 is for tasks that cost nothing, or have started.
    std::vector<Kind> kinds_;
    // Of the latest sweep, which asks for all costs anew.
    size_t first_kind_ = 1;
    std::vector<PendingCalls> calls_;  // for each kind from that on
    std::vector<Visit> visits_;
    float highest_ = 0;
    double swept_s_ = 0;

    Prices prices_;
    int64_t pending_ = 0;
    double work_s_ = 0;
    float bins_per_s_ = 1;
    std::array<double, kBins> work_by_rank_{};
    std::array<double, kBins + 1> work_from_bin_{};
    int summed_from_ = kBins;  // the first bin for which that is right

    // As of the last whole sweep.
    size_t size_ = 0;
    uint64_t submissions_ = 0;
    uint64_t cost_jumps_ = 0;
    double time_ = -kNever;
    size_t starts_since_ = 0;
};

}  // namespace starloom
