// Ready tasks for the CPU workers alone. `pop` needs a task to be there.
#pragma once

#include <vector>

#include "engine/region.hpp"

namespace starloom {

// One queue that all workers share.
class SharedQueue {
  public:
    explicit SharedQueue(int /*workers*/) {}
    size_t size() const { return size_; }
    void push(Task& task, int) { queue_.push(task), ++size_; }
    Task& pop(int) { return --size_, queue_.pop(); }

  private:
    ReadyQueue queue_;
    size_t size_ = 0;
};

// One queue per worker. A task goes where its data was last written. A worker steals when its own
// queue is empty, or when another holds a task of higher priority or clearly higher urgency.
class StealingQueues {
  public:
    explicit StealingQueues(int workers) : queues_(workers + 1) {}
    size_t size() const { return size_; }

    void push(Task& task, int worker) {
        int home = last_writer(task);
        if (home == kNoWorker || home >= workers()) home = worker;
        (home == kNoWorker || home >= workers() ? unplaced() : queues_[home]).push(task);
        ordered_ += task.priority != 0 || task.urgency != 0;
        ++size_;
    }

    Task& pop(int worker) {
        ReadyQueue* best = earlier(&queues_[worker], &unplaced());
        if (best->empty() || ordered_) {
            ReadyQueue* victim = best;
            for (ReadyQueue& queue : queues_) victim = earlier(victim, &queue);
            if (best->empty() || worth_stealing(victim->top(), best->top())) best = victim;
        }
        Task& task = best->pop();
        ordered_ -= task.priority != 0 || task.urgency != 0;
        --size_;
        return task;
    }

    // Some queue must have a task.
    int64_t top_priority() const {
        if (!ordered_) return 0;
        int64_t top = std::numeric_limits<int64_t>::min();
        for (const ReadyQueue& queue : queues_) {
            if (!queue.empty()) top = std::max(top, queue.top().priority);
        }
        return top;
    }

    template <class Visit>
    void for_each(Visit&& visit) const {
        for (const ReadyQueue& queue : queues_) queue.for_each(visit);
    }

    // `urgency_of` gives each task a new one.
    template <class UrgencyOf>
    void reorder(UrgencyOf&& urgency_of) {
        ordered_ = 0;
        std::vector<Task*> tasks;
        for (ReadyQueue& queue : queues_) {
            tasks.clear();
            queue.for_each([&](Task& task) { tasks.push_back(&task); });
            queue = {};
            for (Task* task : tasks) {
                task->urgency = urgency_of(*task);
                ordered_ += task->priority != 0 || task->urgency != 0;
                queue.push(*task);
            }
        }
    }

  private:
    static constexpr float kClearlyMoreUrgent = 1.02f;

    static bool worth_stealing(const ReadyQueue::Entry& other, const ReadyQueue::Entry& own) {
        return other.priority > own.priority || other.urgency > own.urgency * kClearlyMoreUrgent;
    }

    static int last_writer(const Task& task) {
        for (const Group* group : task.groups) {
            if (writes(group->mode) && group->mode != Mode::Reduce) {
                return group->region->last_worker;
            }
        }
        return kNoWorker;
    }

    static ReadyQueue* earlier(ReadyQueue* a, ReadyQueue* b) {
        return a->empty() || (!b->empty() && a->top() < b->top()) ? b : a;
    }

    int workers() const { return static_cast<int>(queues_.size()) - 1; }
    ReadyQueue& unplaced() { return queues_.back(); }

    std::vector<ReadyQueue> queues_;
    size_t size_ = 0;
    size_t ordered_ = 0;  // tasks with a priority or urgency; with none, no need to look around
};

}  // namespace starloom
