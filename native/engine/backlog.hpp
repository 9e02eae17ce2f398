#pragma once

#include <cmath>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "engine/region.hpp"
#include "engine/unfinished.hpp"

namespace starloom {

// How much memory a run may hold beyond what the sequential program would.
struct MemoryAllowance {
    static constexpr int64_t kBytes = 64 << 20;
    static constexpr int64_t kSmallestCounted = 16 << 10;

    int workers;

    // However large the buffers are, there must be enough of them to keep every worker busy.
    // The allowance in bytes is doubled so many times.
    bool exceeded_by(int64_t bytes, int64_t buffers, int doublings) const {
        return (bytes >> doublings) > kBytes && buffers > workers + 1;
    }

    // How long nothing may finish before the next doubling. Growing it faster than the bytes keeps
    // one long task from using up memory, yet no finite need waits for ever.
    static double patience_s(int doublings) { return std::ldexp(0.25, 2 * doublings); }
};

// Keeps producers of large results from running far ahead of their consumers.
//
// Each task has a *turn*: its place in an order in which the tasks could run one by one. A producer
// is held back while too many results wait for consumers whose turn comes before its own, since a
// run in that order would have freed those by then. The task whose turn is first has no such
// consumers, so it is never kept waiting.
//
// Turns follow the program. But a program may submit all producers before any consumer, so once
// results pile up, turns follow a FrugalOrder if that needs much less memory. Producers then also
// start by their turns, whatever the policy would choose.
class Backlog {
  public:
    explicit Backlog(int workers) : running_(workers), allowance_{workers} {}

    void note_submission(Task& task) {
        task.turn = task.sequence;
        weight_ += task.weight;
        stale_ = true;
    }
    void set_last_user(Region& region, uint64_t turn) {
        if (region.result_bytes) {
            results_.erase({region.last_user, &region});
            results_.emplace(turn, &region);
        }
        region.last_user = turn;
    }
    // A worker has taken it.
    void note_start(Task& task) {
        running_[task.worker] = &task;
        if (std::exchange(task.requeued, false)) --held_[task.places].released;
        count_producer(task);
    }
    // Its worker has come back from the body.
    void note_stop(Task& task) {
        if (task.worker != kNoWorker && running_[task.worker] == &task) {
            running_[task.worker] = nullptr;
        }
        producing_ -= std::exchange(task.produces, false);
    }
    void note_end(const Task& task) { weight_ -= task.weight; }

    // `region` is the result's identity, or null if no task waits for it.
    void add_result(TaskKind& kind, Region* region, int64_t bytes);
    void remove_result(Region& region);

    // While this is false, no task needs to pass through `hold_back`.
    bool is_active() const { return held_count_ || is_full(); }
    // Looks for better turns, if the graph has changed and enough results have paid for the walk.
    void review_turns(const Unfinished& unfinished);
    // The engine calls this if nothing can run. The consumers wait for the program or for another
    // process, which may in turn wait for a producer, and only program order is sure to suit them.
    // Returns whether any turn has changed.
    bool restore_program_order(const Unfinished& unfinished);

    // Returns false if the task may run now.
    bool hold_back(Task& task);
    bool holds_tasks() const { return held_count_; }
    bool can_release(Places places = ~Places{0}) const { return held_count_ && next_for(places); }
    // The next task that may go to the policy, if its turn comes before that one, or null.
    Task* release(Places places, uint64_t before);
    // Never holds this task back from now on. True if it was held, and must go to the policy.
    bool exempt(Task& task);

    // An idle worker calls this once nothing has finished for `patience_s`, since the consumers may
    // be waiting for something that needs the producers.
    void double_allowance() { ++doublings_; }
    double patience_s() const { return MemoryAllowance::patience_s(doublings_); }

  private:
    // Held tasks that can run in the same places, so that a busy device keeps none from a CPU.
    struct Held {
        std::map<uint64_t, Task*> by_turn;
        int released = 0;  // and not yet started
    };

    void count_producer(Task& task) {
        if (!task.produces) producing_ += task.produces = task.expected_bytes();
    }
    bool is_full() const {
        const int64_t count = std::ssize(results_);
        return count &&
               allowance_.exceeded_by(bytes_ + bytes_ / count * producing_, count + producing_, 0);
    }
    bool has_room_for(const Task& task) const;
    Task* next_for(Places places) const;
    void assign_turns(const std::vector<Task*>& tasks, const std::vector<Task*>& order);

    // What every task touches comes first, to share a cache line.
    int64_t weight_ = 0;  // of the unfinished tasks, and so the cost of a review
    size_t held_count_ = 0;
    int producing_ = 0;           // running or released tasks that will probably add a result
    bool stale_ = false;          // a review could give other turns
    std::vector<Task*> running_;  // by worker

    std::set<std::pair<uint64_t, Region*>> results_;  // by the turn of the last user
    int64_t bytes_ = 0;
    std::map<Places, Held> held_;
    MemoryAllowance allowance_;
    int doublings_ = 0;

    bool reordered_ = false;
    int64_t needed_ = 0;  // if so, the most results that are alive in that order
    bool stuck_ = false;  // no result has been freed since program order was restored
    int64_t credit_ = 0;  // towards the next review
};

}  // namespace starloom
