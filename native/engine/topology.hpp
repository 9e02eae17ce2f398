// Which cores share a last-level cache or a NUMA node, and which of them each worker is on.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

namespace starloom {

// Workers are not bound to cores: the system moves them, and `locate` notes where it has put one.
// A core's *position* numbers it so that the cores of a cache, and of a node, form a range.
class Topology {
  public:
    using Cores = std::vector<std::vector<std::vector<int>>>;  // by NUMA node, then by cache
    struct Range {
        int begin;
        int end;
    };

    // All workers share one cache, and a worker's position is its number.
    Topology() = default;
    // `current_core` gives the core of the calling thread.
    Topology(const Cores& nodes, int workers, std::function<int()> current_core)
        : current_core_(std::move(current_core)), of_worker_(workers) {
        for (const auto& caches : nodes) {
            const int node_begin = size();
            for (const auto& cores : caches) {
                const Range cache{size(), size() + static_cast<int>(cores.size())};
                for (int core : cores) {
                    of_core_.resize(std::max<size_t>(of_core_.size(), core + 1));
                    of_core_[core] = size();
                    caches_.push_back(cache);
                }
            }
            nodes_.resize(size(), {node_begin, size()});
        }
    }

    // Zero if there is no topology to go by.
    int size() const { return static_cast<int>(caches_.size()); }
    int position_of(int worker) const { return caches_.empty() ? worker : of_worker_[worker]; }
    Range cache_at(int position) const { return caches_[position]; }
    Range node_at(int position) const { return nodes_[position]; }

    // Called on the worker's own thread.
    void locate(int worker) {
        if (caches_.empty() || worker >= std::ssize(of_worker_)) return;
        const size_t core = current_core_();
        if (core < of_core_.size()) of_worker_[worker] = of_core_[core];
    }

  private:
    std::vector<Range> caches_;  // by position
    std::vector<Range> nodes_;
    std::function<int()> current_core_;
    std::vector<int> of_core_;
    std::vector<int> of_worker_;
};

}  // namespace starloom
