// Shares out a node's cores among the tasks on its CPU workers, for the threads of their libraries.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "engine/platform.hpp"

namespace starloom {

// A task holds its worker's core, and may claim those of idle workers in one of two ways.
//
// A *reservation* is for a task that asks for N cores. It is taken like any other, and then waits
// on its worker until they are free. Nothing that would need them starts meanwhile, so it can't
// starve.
//
// A *loan* is for a long task that does not say, and gets its share of the idle cores. If its kind
// is known to use them, later tasks wait until it is overdue. Then, or else at once, the loan is
// *recalled*: new calls into libraries get one thread, and the driver ends the loan once the cores
// are free. A kind that keeps ignoring them seldom gets any.
class CoreBudget {
  public:
    // `Task::cores` from its start until `decide_loan`.
    static constexpr uint16_t kUndecided = UINT16_MAX;

    explicit CoreBudget(const Platform& platform)
        : platform_(platform), cpus_(platform.cpus), ends_s_(cpus_) {}

    // Told of each change while there are claims, with the fewest cores that any running body has.
    std::function<void(int)> on_change;
    // Told of each loan that is recalled, or that ends while its task waits.
    std::function<void(const Task&)> on_recall;

    // How many more tasks may start.
    size_t room() const { return room_; }
    bool has_claims() const { return !claims_.empty(); }

    // The engine calls these two for each task on a CPU worker. `ready` others want one too.
    void start(Task& task, size_t ready) {
        task.cores = 1;
        is_crowded_ |= ++running_ + ready > cpus_ + 1;
        if (task.threads > 1 || !is_plain_ || !is_short(task)) start_slowly(task, ready);
    }
    void stop(Task& task) {
        --running_;
        task.cores = 0;
        if (long_running_) long_running_ -= std::exchange(end_of(task), 0) != 0;
        if (!is_plain_) forget(task);
    }

    // For a task with more than one in `cores`, the driver uses the rest before and after its body.
    bool awaits_reservation(const Task& task) const;
    // How long it is worth waiting to see whether the program submits more; zero if not at all.
    double patience_with_program(const Task& task) const;
    // The same for the other tasks, if they are few and about to end.
    double patience_with_tasks(const Task& task, size_t ready) const;
    void decide_loan(Task& task, size_t ready);
    bool runs_alone() const { return running_ == 1; }
    // Returns whether its duration belongs in a profile for that many cores.
    bool judge_loan(Task& task, bool kept_them_busy);
    // Makes the engine record it there.
    static void move_sample(Task& task, Profile& wide);

    // Whether some task waits for cores, given that others are `ready`.
    bool holds_back(bool ready) const { return waiting_ || (ready && room_ == 0); }
    bool has_overdue_loans() const;
    void recall_overdue_loans();
    void end_recalled_loans(bool were_used);
    // The task is waiting for something, perhaps for those that it keeps from starting.
    void set_aside(const Task& task);

  private:
    // A shorter task would gain little from threads, and a loan costs a few system calls.
    static constexpr double kShortestS = 500e-6;

    struct Claim {
        const Task* task;
        int cores;
        bool has_begun;
        double firm_until_s;  // later tasks wait for it until then; zero if they do not
        bool is_recalled = false;

        int extra() const { return cores - 1; }
    };

    // On one core; unknown if nothing says.
    static double expected_s(const Task& task) {
        return task.option ? task.chosen_from->seconds(*task.option) : task.profile ? kUnknown : 0;
    }
    static bool is_short(const Task& task) { return expected_s(task) < kShortestS; }
    double& end_of(const Task& task) { return ends_s_[platform_.within_node(task.worker)]; }

    void start_slowly(Task& task, size_t ready);
    bool may_borrow(const Task& task, size_t ready) const;
    int share_for(const Task& task, size_t ready);
    bool would_slow_others(const Task& task);
    void forget(const Task& task);
    static void note_ignored(const Task& task);
    const Claim* claim_of(const Task& task) const;
    void recall(Claim& claim);
    void update();

    const Platform& platform_;
    const size_t cpus_;
    size_t running_ = 0;
    size_t room_ = SIZE_MAX;
    bool is_plain_ = true;     // there are no claims, and no task is set aside
    bool is_crowded_ = false;  // tasks have queued for workers since `crowded_at_s_` was set

    int waiting_ = 0;            // reservations that have not begun
    std::vector<Claim> claims_;  // oldest first
    std::vector<const Task*> set_aside_;
    size_t long_running_ = 0;
    std::vector<double> ends_s_;  // as predicted, for each worker that runs a long task; else zero
    double crowded_at_s_ = -kNever;
};

}  // namespace starloom
