#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "engine/task.hpp"

namespace starloom {

// By priority, urgency, and then program order, which keeps memory use near the sequential run's.
// Tasks mostly arrive already in order; those skip the heap.
class ReadyQueue {
  public:
    struct Entry {
        int64_t priority;
        float urgency;
        uint16_t slack;
        uint64_t sequence;
        Task* task;
        // "Runs later than", as the heap wants it.
        bool operator<(const Entry& other) const {
            if (priority != other.priority) return priority < other.priority;
            return urgency != other.urgency ? urgency < other.urgency : sequence > other.sequence;
        }
    };

    bool empty() const { return in_order_.empty() && heap_.empty(); }

    void push(Task& task) {
        Entry entry{task.priority, task.urgency, task.slack, task.sequence, &task};
        if (in_order_.empty() || entry < in_order_.back()) {
            in_order_.push_back(entry);
        } else {
            heap_.push_back(entry);
            std::push_heap(heap_.begin(), heap_.end());
        }
    }

    const Entry& top() const { return heap_is_first() ? heap_.front() : in_order_.front(); }

    Task& pop() {
        Task& task = *top().task;
        if (heap_is_first()) {
            std::pop_heap(heap_.begin(), heap_.end());
            heap_.pop_back();
        } else {
            in_order_.pop_front();
        }
        return task;
    }

    void swap(ReadyQueue& other) { in_order_.swap(other.in_order_), heap_.swap(other.heap_); }

    template <class Visit>
    void for_each(Visit&& visit) const {
        for (const Entry& entry : in_order_) visit(*entry.task);
        for (const Entry& entry : heap_) visit(*entry.task);
    }

  private:
    bool heap_is_first() const {
        return !heap_.empty() && (in_order_.empty() || in_order_.front() < heap_.front());
    }

    std::deque<Entry> in_order_;
    std::vector<Entry> heap_;
};

}  // namespace starloom
