#pragma once

#include <bit>

#include "engine/ready_queue.hpp"
#include "engine/topology.hpp"

namespace starloom {

// Knows which of many queues has the task that should run first, in logarithmic time.
class Tournament {
  public:
    // The first task of a queue. That of an empty one runs later than any other.
    struct Head {
        int64_t priority = std::numeric_limits<int64_t>::min();
        float urgency = -1;
        int16_t queue = -1;
        uint16_t slack = 0;
        uint64_t sequence = 0;

        static Head of(const ReadyQueue& tasks, int queue) {
            if (tasks.empty()) return {};
            const ReadyQueue::Entry& top = tasks.top();
            return {top.priority, top.urgency, int16_t(queue), top.slack, top.sequence};
        }
        bool empty() const { return queue < 0; }
    };

    static const Head& earlier(const Head& a, const Head& b) {
        if (a.priority != b.priority) return a.priority > b.priority ? a : b;
        if (a.urgency != b.urgency) return a.urgency > b.urgency ? a : b;
        return a.sequence < b.sequence ? a : b;
    }

    explicit Tournament(size_t queues) : leaves_(std::bit_ceil(queues)), tree_(2 * leaves_) {}

    const Head& first() const { return tree_[1]; }
    const Head& first_of(int queue) const { return tree_[leaves_ + queue]; }
    Head first_among(Topology::Range queues) const {
        Head best;
        for (size_t low = leaves_ + queues.begin, high = leaves_ + queues.end; low < high;
             low /= 2, high /= 2) {
            if (low % 2) best = earlier(best, tree_[low++]);
            if (high % 2) best = earlier(best, tree_[--high]);
        }
        return best;
    }

    // It writes no more nodes than change, since other cores have the upper ones in their caches.
    void update(int queue, Head head) {
        for (size_t node = leaves_ + queue; node; node /= 2) {
            Head& old = tree_[node];
            if (old.sequence == head.sequence && old.urgency == head.urgency) return;
            old = head;
            head = earlier(head, tree_[node ^ 1]);
        }
    }

  private:
    size_t leaves_;
    std::vector<Head> tree_;  // the children of node n are 2n and 2n + 1
};

}  // namespace starloom
