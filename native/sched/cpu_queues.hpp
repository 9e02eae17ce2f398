// Ready tasks for the CPU workers alone. `pop` needs a task to be there.
#pragma once

#include <vector>

#include "engine/platform.hpp"
#include "engine/region.hpp"
#include "sched/tournament.hpp"

namespace starloom {

// One queue that all workers share.
class SharedQueue {
  public:
    explicit SharedQueue(const Platform&) {}
    size_t size() const { return size_; }
    void push(Task& task, int) { queue_.push(task), ++size_; }
    Task& pop(int) { return --size_, queue_.pop(); }
    int distance_to_work(int) const { return 0; }
    void before_lock(int) {}
    void before_unlock(int) {}
    void after_unlock(int) {}

  private:
    ReadyQueue queue_;
    size_t size_ = 0;
};

// One queue per worker, or per core if there is a topology. A task goes to its home, or else where
// its data was last written. A worker steals when its own queue is empty, or when another holds a
// task of higher priority or clearly higher urgency. It looks in its cache first, and then on its
// NUMA node.
class StealingQueues {
  public:
    explicit StealingQueues(const Platform& platform)
        : topology_(platform.topology),
          workers_(platform.cpus),
          unplaced_(topology_.size() ? topology_.size() : workers_),
          queues_(unplaced_ + 2),
          heads_(unplaced_) {}
    size_t size() const { return size_; }

    void push(Task& task, int worker) { push_at(task, home_of(task, worker)); }
    Task& pop(int worker) { return *pop_near(topology_.position_of(worker)).task; }

    // The same in steps, for ConcurrentQueues.
    struct Placed {
        Task* task;
        int queue;
    };
    int home_of(const Task& task, int worker) const {
        int home = task.home >= 0 ? task.home : last_writer(task);
        if (home == kNoWorker || home >= workers_) home = worker;
        return home == kNoWorker || home >= workers_ ? unplaced_ : topology_.position_of(home);
    }
    void push_at(Task& task, int queue) { push_to(queue, task), ++size_; }
    Placed pop_near(int position) {
        const int queue = choose(position);
        Task& task = queues_[queue].pop();
        note_change(queue);
        --size_;
        return {&task, queue > unplaced_ ? reordering_ : queue};
    }
    // Whether a worker at that position takes the first of the two before the second.
    bool prefers(int position, const Placed& one, const Placed& other) const {
        auto head = [](const Placed& placed) {
            const Task& task = *placed.task;
            return Head{task.priority, task.urgency, int16_t(placed.queue), task.slack,
                        task.sequence};
        };
        auto is_own = [&](const Head& it) { return it.queue == position || it.queue == unplaced_; };
        const Head a = head(one), b = head(other);
        const bool is_earlier = &Tournament::earlier(a, b) == &a;
        if (is_own(a) == is_own(b)) return is_earlier;
        return is_own(a) ? will_do(a, b) : !will_do(b, a);
    }

    // Some queue must have a task.
    int64_t top_priority() const { return std::max(heads_.first().priority, shared().priority); }

    // See Policy. Tasks with no home are near every worker.
    int distance_to_work(int worker) const {
        if (!topology_.size() || heads_.first().empty()) return 0;
        const int position = topology_.position_of(worker);
        if (!heads_.first_among(topology_.cache_at(position)).empty()) return 0;
        return heads_.first_among(topology_.node_at(position)).empty() ? 2 : 1;
    }

    // Gives each task a new urgency, over several calls of `reorder_some`.
    void begin_reordering() { reordering_ = unplaced_ + 1; }
    bool is_reordering() const { return reordering_ || !queues_.back().empty(); }
    // Empties one queue after another into a spare one, and moves the tasks back one by one.
    // Returns how many of `steps` are left.
    template <class UrgencyOf>
    int64_t reorder_some(int64_t steps, UrgencyOf&& urgency_of) {
        for (ReadyQueue& spare = queues_.back(); steps > 0 && is_reordering();) {
            if (!spare.empty()) {
                Task& task = spare.pop();
                task.urgency = urgency_of(task);
                push_to(reordering_, task);
                --steps;
            } else if (!queues_[--reordering_].empty()) {
                spare.swap(queues_[reordering_]);
                note_change(reordering_);
            }
        }
        return steps;
    }

  private:
    using Head = Tournament::Head;
    static constexpr float kClearlyMoreUrgent = 1.02f;

    // Whether a task that is near may go before a rival.
    static bool will_do(const Head& near, const Head& rival) {
        if (near.slack && rival.slack) return near.priority + near.slack >= rival.priority;
        if (near.empty() || near.priority != rival.priority)
            return !near.empty() && near.priority > rival.priority;
        return near.urgency * kClearlyMoreUrgent >= rival.urgency;
    }

    int choose(int position) const {
        const Head anyones = shared();
        const Head& first = Tournament::earlier(heads_.first(), anyones);
        const Head& own = Tournament::earlier(heads_.first_of(position), anyones);
        if (will_do(own, first)) return own.queue;
        if (!topology_.size()) return first.queue;
        for (Topology::Range range : {topology_.cache_at(position), topology_.node_at(position)}) {
            if (const Head near = heads_.first_among(range); will_do(near, first))
                return near.queue;
        }
        return first.queue;
    }

    Head shared() const {
        return Tournament::earlier(Head::of(queues_[unplaced_], unplaced_),
                                   Head::of(queues_.back(), unplaced_ + 1));
    }
    void push_to(int queue, Task& task) {
        queues_[queue].push(task);
        note_change(queue);
    }
    void note_change(int queue) {
        if (queue < unplaced_) heads_.update(queue, Head::of(queues_[queue], queue));
    }

    static int last_writer(const Task& task) {
        for (const Group* group : task.groups) {
            if (writes(group->mode) && group->mode != Mode::Reduce) {
                return group->region->last_worker;
            }
        }
        return kNoWorker;
    }

    const Topology& topology_;
    const int workers_;
    const int unplaced_;              // the queue of tasks with no home
    std::vector<ReadyQueue> queues_;  // by position; then the unplaced one, and the spare
    Tournament heads_;                // of those with a position
    size_t size_ = 0;
    int reordering_ = 0;  // the queue that the spare one belongs to; those below are still to do
};

}  // namespace starloom
