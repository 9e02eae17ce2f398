// NumPy's side of the host memory pool.
#pragma once

#include <forward_list>
#include <memory>

#include "pool/host_pool.hpp"
#include "python/arguments/description.hpp"

namespace starloom {

// The reserved blocks that one call overwrites. Nearly every call has none.
class FirstWrites {
  public:
    // When the call is submitted.
    void find(const Description& call);
    bool empty() const { return writes_.empty(); }
    // When its body is about to run on the host. Needs no GIL.
    void start() {
        for (const auto& write : writes_) write->start();
        writes_.clear();
    }

  private:
    // It belongs to the submitter, and then to the worker. A list keeps each job small.
    std::forward_list<std::unique_ptr<HostPool::FirstWrite>> writes_;
};

// While it lives, the arrays that NumPy makes on this thread come from the pool.
class PoolForNumpy {
  public:
    PoolForNumpy();
    PoolForNumpy(const PoolForNumpy&) = delete;
    ~PoolForNumpy();

  private:
    const bool is_set_;
};

void bind_pool(nb::module_& module);

}  // namespace starloom
