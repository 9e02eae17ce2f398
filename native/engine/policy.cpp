#include "engine/policy.hpp"

#include <stdexcept>
#include <string>
#include <vector>

#include "engine/region.hpp"

namespace starloom {
namespace {

// One queue that all workers share.
class Eager final : public Policy {
  public:
    void push(Task& task, int) override { queue_.push(task); }
    Task& pop(int) override { return queue_.pop(); }

  private:
    ReadyQueue queue_;
};

// One queue per worker. A task goes where its data was last written. A worker steals when its own
// queue is empty, or when another holds a task of higher priority.
class WorkStealing final : public Policy {
  public:
    explicit WorkStealing(int workers) : queues_(workers + 1) {}

    void push(Task& task, int worker) override {
        int home = last_writer(task);
        if (home == kNoWorker || home >= workers()) home = worker;
        (home == kNoWorker ? unplaced() : queues_[home]).push(task);
        prioritised_ += task.priority != 0;
    }

    Task& pop(int worker) override {
        ReadyQueue* own = &queues_[worker];
        ReadyQueue* best = earlier(own, &unplaced());
        if (best->empty() || prioritised_) {
            ReadyQueue* victim = best;
            for (ReadyQueue& queue : queues_) victim = earlier(victim, &queue);
            if (best->empty() || victim->top().priority > best->top().priority) best = victim;
        }
        Task& task = best->pop();
        prioritised_ -= task.priority != 0;
        return task;
    }

  private:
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
    size_t prioritised_ = 0;  // queued tasks with a priority; with none, no need to look around
};

}  // namespace

std::unique_ptr<Policy> make_policy(std::string_view name, int workers) {
    if (name == "eager") return std::make_unique<Eager>();
    if (name == "ws") return std::make_unique<WorkStealing>(workers);
    throw std::invalid_argument("unknown scheduler: " + std::string(name));
}

}  // namespace starloom
