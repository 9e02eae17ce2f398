// Longest paths through a task graph.
#pragma once

#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

namespace starloom::analysis {

// Nodes are numbered from 0. Edge `e` leads from `from[e]` to `to[e]`.
class Graph {
  public:
    Graph(size_t nodes, std::span<const int64_t> from, std::span<const int64_t> to)
        : first_(nodes + 1), edges_(from.size()) {
        std::vector<int64_t> waiting(nodes);
        for (size_t e = 0; e < from.size(); ++e) {
            if (size_t(from[e]) >= nodes || size_t(to[e]) >= nodes) {
                throw std::out_of_range("an edge ends outside the graph");
            }
            ++first_[from[e] + 1];
            ++waiting[to[e]];
        }
        std::partial_sum(first_.begin(), first_.end(), first_.begin());
        std::vector<int64_t> next(first_);
        for (size_t e = 0; e < from.size(); ++e) edges_[next[from[e]]++] = to[e];

        order_.reserve(nodes);
        for (size_t node = 0; node < nodes; ++node) {
            if (!waiting[node]) order_.push_back(node);
        }
        for (size_t done = 0; done < order_.size(); ++done) {
            for (int64_t later : successors(order_[done])) {
                if (!--waiting[later]) order_.push_back(later);
            }
        }
    }

    size_t nodes() const { return first_.size() - 1; }
    bool acyclic() const { return order_.size() == nodes(); }

    // The nodes of the path with the greatest total weight, in order.
    std::vector<int64_t> longest_path(std::span<const int64_t> weight) const {
        std::vector<int64_t> before(nodes()), previous(nodes(), -1), path;
        int64_t last = -1, longest = -1;
        for (int64_t node : order_) {
            int64_t length = before[node] + weight[node];
            if (length > longest) longest = length, last = node;
            for (int64_t later : successors(node)) {
                if (length > before[later]) before[later] = length, previous[later] = node;
            }
        }
        for (; last >= 0; last = previous[last]) path.push_back(last);
        return {path.rbegin(), path.rend()};
    }

    // For each node, the latest of its own `floor` and of the times at which its predecessors
    // ended. A node whose `end` is `kPassOn` ends at that same time.
    static constexpr int64_t kPassOn = std::numeric_limits<int64_t>::min();
    std::vector<int64_t> released(std::span<const int64_t> end,
                                  std::span<const int64_t> floor) const {
        std::vector<int64_t> at(floor.begin(), floor.end());
        for (int64_t node : order_) {
            int64_t ended = end[node] == kPassOn ? at[node] : end[node];
            for (int64_t later : successors(node)) at[later] = std::max(at[later], ended);
        }
        return at;
    }

  private:
    std::span<const int64_t> successors(int64_t node) const {
        return {edges_.data() + first_[node], edges_.data() + first_[node + 1]};
    }

    std::vector<int64_t> first_, edges_;
    std::vector<int64_t> order_;  // topological; it lacks what is on or after a cycle
};

}  // namespace starloom::analysis
